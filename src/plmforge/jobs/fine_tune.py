"""One run of fine-tuning, on one task or several: heads, a warm start, the loop, calibration."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

import plmforge
from plmforge.checkpoints.model import Checkpoint
from plmforge.checkpoints.one_head import joined_tasks
from plmforge.checkpoints.seen_rows import remember_rows
from plmforge.jobs.learner import Learner, objective_for
from plmforge.jobs.new_task import windows_for, with_head
from plmforge.jobs.splits import Splits
from plmforge.nn.network import Network
from plmforge.recipes.fine_tuning import FineTuning, with_defaults
from plmforge.support.console import note
from plmforge.support.hardware import Hardware
from plmforge.tasks.embedding import Retrieval
from plmforge.tasks.objective import Score
from plmforge.training.loop import Loop, Outcome
from plmforge.training.resume import FREE_SETTINGS, RunStore
from plmforge.training.schedule import Interleaved, Order
from plmforge.transfer.cloze import ClozeSearch
from plmforge.transfer.few_weights import with_new_parts
from plmforge.transfer.teaching import Taught
from plmforge.transfer.trainee import Trainee

WARM_SHARE_OF_TIME = 0.8
SECONDS_TO_SAVE, SECONDS_TO_HASH_A_ROW = 1.5, 5e-6
FEWEST_STEPS = 100


class FineTune:
    def __init__(
        self,
        base: Checkpoint,
        tasks: Mapping[str, Splits],
        asked: FineTuning,
        given: Mapping[str, Any],
        hardware: Hardware,
        taught: Mapping[str, Taught] | None = None,
    ) -> None:
        self.names, self.hardware, self.taught = list(tasks), hardware, taught or {}
        parts = list(tasks.values())
        windows = windows_for(base, [splits.task.config for splits in parts], asked)
        starts = [_start(base, splits, asked, windows, hardware) for splits in parts]
        encoded = [p.task.encode(start, p.texts) for p, start in zip(parts, starts, strict=True)]
        self.rows = [np.r_[splits.train, splits.unlabelled] for splits in parts]
        self.tokens, self.dev_tokens = (
            sum(int(each.sizes[own].sum()) for each, own in zip(encoded, rows, strict=True))
            for rows in (self.rows, [splits.dev for splits in parts])
        )
        self.settings = settings = with_defaults(
            asked,
            given,
            starts[0].config.network.encoder,
            "search" if isinstance(parts[0].task, Retrieval) else parts[0].rows.kind,
            sum(map(len, self.rows)),
            self.tokens,
            self.dev_tokens,
            hardware.pass_tokens,
            lacks_classes=not parts[0].counts.all(),
        ).but(metric=parts[0].metric)
        self.fingerprint, self.learners = starts[0].fingerprint(), list[Learner]()
        for name, splits, start, texts in zip(tasks, parts, starts, encoded, strict=True):
            config = start.config.network
            if settings.dropout is not None:
                config = config.but(encoder=config.encoder.with_dropout(settings.dropout))
            network = Network.of(config, start.weights, hardware.device)
            objective = objective_for(network, splits, texts, settings)
            objective = replace(objective, rewrite=self.taught.get(name))
            self.learners.append(Learner(start, splits, objective, settings.seed))
        for checkpoint in base, *starts:
            # The network has its own copy. One tensor left here would keep the whole file mapped.
            checkpoint.weights, checkpoint.spare = {}, {}
        torch.manual_seed(settings.seed)
        self.trainee = Trainee([each.objective.network for each in self.learners], settings).eval()
        self._describe()

    def _describe(self) -> None:
        settings = self.settings
        for learner in self.learners:
            learner.describe(settings)
        if length := self.learners[0].start.config.max_length:
            note(f"Texts are cut to {length:,} tokens, as --max-length asked.")
        plan = (
            f"{settings.epochs:g} epochs, batch size {settings.batch_size}, rate {settings.lr:g}"
            if settings.epochs
            else "the head alone"
        )
        metrics = " and ".join(learner.splits.metric for learner in self.learners)
        note(f"Settings: {plan}; best by {metrics}; on {self.hardware}.")

    def run(
        self, store_at: Path, deadline: float, *, overwrite: bool, keep_state: bool = False
    ) -> Checkpoint:
        settings, trainee, several = self.settings, self.trainee, self.settings.several
        identity = {
            "data": [learner.splits.fingerprint() for learner in self.learners],
            "base model": self.fingerprint,
            **settings.model_dump(exclude=FREE_SETTINGS),
        }
        store = RunStore(store_at, identity, overwrite=overwrite)
        orders = [
            Order(each.objective, rows, settings)
            for each, rows in zip(self.learners, self.rows, strict=True)
        ]
        course = Interleaved(
            orders, settings, in_turns=bool(several and several.sampling == "turns")
        )
        strategy = trainee.strategy(settings.pass_tokens)
        loop = Loop(trainee, strategy, course, self._validate, settings, self.hardware, store)
        loop.adjust = self._adjust
        if store.started:
            loop.resume()
        else:
            self._warm_up(loop, deadline)
        return self._finish(loop.run(keep_state=keep_state))

    def _adjust(self, loop: Loop, done: float) -> None:
        self.trainee.update_average(loop)
        for taught in self.taught.values():
            taught.done = done

    def _validate(self) -> tuple[Score, Tensor]:
        pairs = zip(self.learners, self.trainee.judged, strict=True)
        return _joined(
            [replace(each.objective, network=n).validate(each.splits.dev) for each, n in pairs]
        )

    def _warm_up(self, loop: Loop, deadline: float) -> None:
        settings, learners = self.settings, self.learners
        readings = [learner.read_dev() for learner in learners]
        seconds_per_token = fmean(seconds for *_, seconds in readings)
        score_seconds, rows = seconds_per_token * self.dev_tokens, sum(map(len, self.rows))
        centre_tokens = sum(each.objective.sizes[each.centre_rows].sum() for each in learners)
        deadline -= (
            seconds_per_token * centre_tokens + SECONDS_TO_SAVE + SECONDS_TO_HASH_A_ROW * rows
        )
        # A few steps only unsettle a fitted head. Without time for more, the head gets it all.
        least = self.tokens * min(1, FEWEST_STEPS * settings.batch_size / rows)
        needed = seconds_per_token * (3 * least + self.dev_tokens)
        spare, results = deadline - time.monotonic() - needed, []
        warms = settings.warm_start and any(each.start.config.network.head for each in learners)
        fine_tunes = settings.epochs > 0 and (spare > needed or not warms)
        seconds = WARM_SHARE_OF_TIME * (spare if fine_tunes else spare + needed) / len(learners)
        for learner, (dev, features, _) in zip(learners, readings, strict=True):
            objective = learner.objective
            if warms and objective.network.config.head:
                penalty = learner.fit_head(
                    dev,
                    features,
                    time.monotonic() + seconds,
                    settings.head_penalty,
                    alone=not fine_tunes,
                )
                loop.progress.chosen.setdefault("head_penalty", penalty)
            outputs = objective.network.head.output(features).detach()
            whole = len(dev) == len(learner.splits.dev)
            results.append(
                (objective.score(outputs, dev), outputs)
                if whole
                else objective.validate(learner.splits.dev)
            )
        self.trainee.update_average(loop, memory=0)
        score, outputs = _joined(results)
        note(f"With the encoder frozen: {score.metric:.2%} on dev, loss {score.loss:.3f}.")
        allowance = deadline - time.monotonic() - score_seconds if fine_tunes else 0.0
        loop.start(score, outputs, allowance if math.isfinite(allowance) else None, score_seconds)

    def _finish(self, outcome: Outcome) -> Checkpoint:
        progress, outputs, results = outcome.progress, outcome.outputs, []
        for learner, network in zip(
            self.learners, self.trainee.settled(outcome.weights), strict=True
        ):
            task, dev = learner.splits.task, learner.objective.encoded.select(learner.splits.dev)
            units = len(dev.texts.ids if task.config.per_token else dev.texts)
            size = units * (task.config.outputs or network.config.encoder.width)
            results.append(learner.finished(network, outputs[:size].view(units, -1)))
            outputs = outputs[size:]
        result = (
            joined_tasks(dict(zip(self.names, results, strict=True))) if results[1:] else results[0]
        )
        parts = [learner.splits for learner in self.learners]
        trained, held_out = (
            [splits.texts[row] for splits, own in zip(parts, rows, strict=True) for row in own]
            for rows in (self.rows, [splits.dev for splits in parts])
        )
        result.private |= remember_rows(self.learners[0].start, trained, held_out)
        result.record |= {
            "plmforge": plmforge.__version__,
            "names": self.names,
            "base_model": result.origin and result.origin.model_dump(),
            "settings": self.settings.model_dump() | progress.chosen,
            "hardware": str(self.hardware),
            **progress.record(),
        }
        return result


def _start(
    base: Checkpoint,
    splits: Splits,
    asked: FineTuning,
    windows: dict[str, int | None],
    hardware: Hardware,
) -> Checkpoint:
    start = with_head(base, splits.task.config, asked, windows)
    if asked.cloze:
        search = ClozeSearch(base, splits.texts, splits.classes, hardware.device)
        start = search.classifier(start, asked.cloze, splits.train, splits.dev)
    return with_new_parts(start, asked)


def _joined(results: list[tuple[Score, Tensor]]) -> tuple[Score, Tensor]:
    """Several tasks are judged by their mean."""
    fields = ((score.metric or 0, score.loss, score.noise) for score, _ in results)
    metric, loss, noise = map(fmean, zip(*fields, strict=True))
    return Score(metric, loss, noise), torch.cat([outputs.flatten() for _, outputs in results])


def best_score(model: Checkpoint) -> Score:
    record = model.record
    [best] = [entry for entry in record["history"] if entry["step"] == record["best_step"]]
    return Score(best["metric"], best["loss"])
