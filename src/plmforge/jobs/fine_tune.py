"""The stages of `train`: a head, a warm start, the loop, and calibration."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import plmforge
from plmforge.checkpoints.model import Checkpoint, ClassificationConfig, ModelConfig
from plmforge.checkpoints.seen_rows import remember_rows
from plmforge.jobs.splits import Splits
from plmforge.nn.config import HeadConfig
from plmforge.nn.network import Network
from plmforge.recipes.fine_tuning import FineTuning, with_defaults
from plmforge.support.console import note, warn
from plmforge.support.errors import listing
from plmforge.support.hardware import Hardware
from plmforge.tasks import calibration, metrics
from plmforge.tasks.classification import Classification
from plmforge.tasks.predictions import probabilities
from plmforge.training import warm_start
from plmforge.training.loop import Loop, Outcome
from plmforge.training.resume import FREE_SETTINGS, RunStore
from plmforge.training.schedule import Order
from plmforge.training.strategy import Accumulate

# A head that fine-tuning follows needs only a sample of the rows.
WARM_ROWS, WARM_ROWS_PER_CLASS = 1000, 150
MAX_WARM_ROWS = 100_000
WARM_SHARE_OF_TIME = 0.8
CENTRE_ROWS_PER_CLASS = 4
SECONDS_TO_SAVE, SECONDS_TO_HASH_A_ROW = 1.5, 5e-6
FEWEST_STEPS = 100


class FineTune:
    def __init__(
        self,
        base: Checkpoint,
        splits: Splits,
        asked: FineTuning,
        given: Mapping[str, Any],
        hardware: Hardware,
    ) -> None:
        self.splits, self.hardware = splits, hardware
        self.start = start = _with_head(base, splits, asked)
        texts, config = start.tokenize(splits.texts), start.config.network
        self.tokens, self.dev_tokens = (
            int(texts.sizes[r].sum()) for r in (splits.train, splits.dev)
        )
        self.settings = settings = with_defaults(
            asked,
            given,
            config.encoder,
            splits.counts,
            self.tokens,
            self.dev_tokens,
            hardware.pass_tokens,
        )
        if settings.dropout is not None:
            config = config.but(encoder=config.encoder.with_dropout(settings.dropout))
        network = Network.of(config, start.weights, hardware.device)
        self.fingerprint = start.fingerprint()
        for checkpoint in base, start:
            # The network has its own copy. One tensor left here would keep the whole file mapped.
            checkpoint.weights, checkpoint.spare = {}, {}
        self.task = Classification(
            network,
            texts,
            splits.classes,
            splits.counts,
            settings.metric,
            settings.label_smoothing,
            settings.class_weights,
            settings.pass_tokens,
        )
        self.centres = start.private.get("class_centres")
        self.spread = warm_start.spread_over_classes(splits.classes, splits.train, settings.seed)
        self._describe()

    def _describe(self) -> None:
        settings, config, texts = self.settings, self.start.config, self.task.texts
        if long := np.count_nonzero(np.diff(texts.window_edges) > 1):
            note(f"{long:,} texts are longer than {config.window} tokens, and are read in windows.")
        if config.max_length:
            note(f"Texts are cut to {config.max_length:,} tokens, as --max-length asked.")
        if config.task and config.task.threshold is not None and not settings.min_precision:
            note("The model's threshold is kept. --min-precision sets it afresh.")
        if absent := [self.splits.labels[c] for c in np.flatnonzero(self.splits.counts == 0)]:
            warn(
                f"The data has no rows of {listing(absent, 5)}. They are kept, unscored, and "
                + ("fine-tuning may blur them." if settings.epochs else "only the head is trained.")
            )
        plan = (
            f"{settings.epochs:g} epochs, batch size {settings.batch_size}, rate {settings.lr:g}"
            if settings.epochs
            else "the head alone"
        )
        note(f"Settings: {plan}; best by {settings.metric}; on {self.hardware}.")

    def run(
        self, store_at: Path, deadline: float, *, overwrite: bool, keep_state: bool = False
    ) -> Checkpoint:
        task, settings, splits = self.task, self.settings, self.splits
        identity = {
            "data": splits.fingerprint(),
            "base model": self.fingerprint,
            **settings.model_dump(exclude=FREE_SETTINGS),
        }
        store = RunStore(store_at, identity, overwrite=overwrite)
        strategy = Accumulate(task.network, settings.pass_tokens)
        validate = partial(task.validate, splits.dev)
        order = Order(task, splits.train, settings)
        loop = Loop(task.network, strategy, order, validate, settings, self.hardware, store)
        if store.started:
            loop.resume()
        else:
            self._warm_up(loop, deadline)
        return self._finish(loop.run(keep_state=keep_state))

    def _warm_up(self, loop: Loop, deadline: float) -> None:
        task, settings, dev = self.task, self.settings, self.splits.dev
        began = time.monotonic()
        dev_features = warm_start.read_features(task, dev)
        score_seconds = time.monotonic() - began
        seconds_per_token = score_seconds / self.dev_tokens
        centre_tokens = task.sizes[self._centre_rows()].sum()
        deadline -= seconds_per_token * centre_tokens + SECONDS_TO_SAVE
        deadline -= SECONDS_TO_HASH_A_ROW * len(task.sizes)
        rows = self.spread[: max(WARM_ROWS, WARM_ROWS_PER_CLASS * len(task.counts))][:MAX_WARM_ROWS]
        # A few steps only unsettle a fitted head. Without time for more, the head gets it all.
        least = min(self.tokens, FEWEST_STEPS * settings.batch_size * float(task.sizes.mean()))
        needed = seconds_per_token * (3 * least + self.dev_tokens)
        spare = deadline - time.monotonic() - needed
        fine_tunes = settings.epochs > 0 and (spare > needed or not settings.warm_start)
        if settings.warm_start:
            rows = rows if fine_tunes else self.spread[:MAX_WARM_ROWS]
            limit = time.monotonic() + WARM_SHARE_OF_TIME * (
                spare if fine_tunes else spare + needed
            )
            loop.progress.chosen["head_penalty"] = warm_start.warm_start(
                task, rows, dev, dev_features, limit, self.centres, settings.head_penalty
            )
        logits = warm_start.Probe.of(task)(dev_features)
        score = task.score(logits, dev)
        note(f"With the encoder frozen: {score.metric:.2%} on dev, loss {score.loss:.3f}.")
        allowance = deadline - time.monotonic() - score_seconds if fine_tunes else 0.0
        loop.start(score, logits, allowance if math.isfinite(allowance) else None, score_seconds)

    def _centre_rows(self) -> np.ndarray:
        return self.spread[: CENTRE_ROWS_PER_CLASS * np.count_nonzero(self.task.counts)]

    def _finish(self, outcome: Outcome) -> Checkpoint:
        splits, settings, start = self.splits, self.settings, self.start
        true = splits.classes[splits.dev]
        assert start.config.task
        temperature, threshold = start.config.task.temperature, start.config.task.threshold
        # Rows of only some classes cannot calibrate the rest, which are as they were.
        if splits.counts.all() or settings.epochs:
            temperature, _ = calibration.fit_temperature(outcome.outputs, true)
        scores = probabilities(outcome.outputs.numpy(), temperature)
        predicted, confidence = scores.argmax(1), scores.max(1)
        if settings.min_precision:
            threshold = calibration.find_threshold(
                confidence, predicted == true, settings.min_precision
            )
        config = start.config.but(
            task=start.config.task.but(temperature=temperature, threshold=threshold)
        )
        trained, held_out = (
            [splits.texts[row] for row in rows] for rows in (splits.train, splits.dev)
        )
        private = remember_rows(start, trained, held_out)
        self.task.network.eval().load_state_dict(outcome.weights)
        centres = warm_start.class_centres(self.task, self._centre_rows(), self.centres)
        if centres is not None:
            private["class_centres"] = centres
        progress = outcome.progress
        record = {
            "plmforge": plmforge.__version__,
            "base_model": start.origin and start.origin.model_dump(),
            "settings": settings.model_dump() | progress.chosen,
            "hardware": str(self.hardware),
            "rows": {"train": len(splits.train), "dev": len(splits.dev)},
            "metrics": metrics.all_scores(true, predicted, confidence, threshold),
            "threshold": threshold,
            "history": progress.history,
            "best_step": progress.history[progress.best]["step"],
            "stopped": progress.stopped,
            "loop_seconds": round(progress.seconds, 1),
        }
        return Checkpoint(config, outcome.weights, start.tokenizer, start.origin, record, private)


def _with_head(base: Checkpoint, splits: Splits, asked: FineTuning) -> Checkpoint:
    """The base model with an output row for each class. New rows are zero."""
    network, labels = base.config.network, tuple(splits.labels)
    if network.exits:
        note("The model's early exits are removed. Compress the result to get new ones.")
    network = network.but(words=None, heads={}, exits=None)
    known = base.config.task.labels if base.config.task else ()
    weights = {name: t for name, t in base.weights.items() if name.startswith("encoder.")}
    output: dict[str, Tensor] = {
        "head.output.weight": torch.zeros(len(labels), network.encoder.width),
        "head.output.bias": torch.zeros(len(labels)),
    }
    task = ClassificationConfig(labels=labels, columns=splits.columns)
    if network.head and base.config.task and labels[: len(known)] == known:
        task = base.config.task.but(labels=labels, columns=splits.columns)
        for name, tensor in output.items():
            tensor[: len(known)] = base.weights[name]
        weights = {name: t for name, t in base.weights.items() if not name.startswith("exits.")}
        network = network.but(head=network.head.but(outputs=len(labels)))
    else:
        first = base.config.sentence_encoder and network.pooling == "first"
        network = network.but(
            pooling="first" if first else "mean", head=HeadConfig(outputs=len(labels))
        )
    fields = dict(base.config) | {
        "network": network,
        "window": asked.window or base.config.window,
        "max_length": asked.max_length or base.config.max_length,
        "task": task,
    }
    return replace(base, config=ModelConfig.parse(fields, "Settings"), weights=weights | output)
