"""Runs of the one loop, for the stages that train a model to write."""

import hashlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import plmforge
from plmforge.checkpoints.model import Checkpoint
from plmforge.inference.generation.on_torch import TorchEngine
from plmforge.inference.generation.writer import Writer
from plmforge.jobs.writing.rows import Paired, spread
from plmforge.nn.layout import Ints
from plmforge.nn.network import Network
from plmforge.nn.stand_ins import settle
from plmforge.objectives.writing import Pair, Writing
from plmforge.recipes.fine_tuning import FineTuning
from plmforge.support.console import note
from plmforge.support.hardware import Hardware
from plmforge.tasks.objective import Objective, Score
from plmforge.tasks.prompts import Prompter
from plmforge.training.loop import Loop, Outcome
from plmforge.training.optimizer import fix
from plmforge.training.resume import FREE_SETTINGS, RunStore
from plmforge.training.schedule import Course, Order
from plmforge.training.settings import LoopSettings
from plmforge.training.strategy import Accumulate
from plmforge.transfer.few_weights import freeze

# Each score in the loop reads this share of the tokens that are trained on, within limits.
SCORED_SHARE, FEWEST_SCORED, MOST_SCORED = 0.03, 3000, 50_000


def digest(pairs: Sequence[Pair]) -> str:
    found = hashlib.sha256()
    for pair in pairs:
        found.update(np.r_[pair.source, -1, pair.target, -2].astype(np.int64).tobytes())
    return found.hexdigest()


@dataclass(frozen=True)
class Stages:
    """Where, and for how long, the stages of one job run."""

    hardware: Hardware
    scratch: Path
    deadline: float
    overwrite: bool

    def within(self, share: float) -> Stages:
        now = time.monotonic()
        return replace(self, deadline=now + share * (self.deadline - now))

    def open(self, model: Checkpoint, dropout: float | None = None) -> Network:
        config = model.config.network
        if dropout is not None:
            config = config.with_stacks(lambda stack: stack.with_dropout(dropout))
        return Network.of(config, model.weights, self.hardware.device)

    def run(
        self,
        name: str,
        module: nn.Module,
        course: Course,
        score: Callable[[], Score],
        settings: LoopSettings,
        identity: Mapping[str, Any],
        *,
        keep_state: bool = True,
        adjust: Callable[[Loop, float], None] | None = None,
    ) -> Outcome:
        """Leaves `module` with its best weights, in fp32."""
        identity = {**identity, **settings.model_dump(exclude=FREE_SETTINGS)}
        store = RunStore(self.scratch / f"{name}.safetensors", identity, overwrite=self.overwrite)
        fix(module)
        strategy = Accumulate(module, settings.pass_tokens)
        loop = Loop(
            module,
            strategy,
            course,
            lambda: (score(), torch.empty(0)),
            settings,
            self.hardware,
            store,
        )
        loop.adjust = adjust or loop.adjust
        if store.started:
            loop.resume()
        else:
            began, first = time.monotonic(), score()
            seconds = time.monotonic() - began
            allowance = self.deadline - time.monotonic() - seconds
            loop.start(
                first, torch.empty(0), allowance if math.isfinite(allowance) else None, seconds
            )
        outcome = loop.run(keep_state=keep_state)
        module.float().eval().load_state_dict(loop.optimizer.fixed | outcome.weights, strict=False)
        for network in module.modules():
            if isinstance(network, Network):
                network.compute_in(torch.float32)
        return outcome


def scored_rows(objective: Objective, train: Ints, dev: Ints, epochs: float) -> Ints:
    wanted = np.clip(
        SCORED_SHARE * epochs * objective.sizes[train].sum(), FEWEST_SCORED, MOST_SCORED
    )
    return np.array(spread(dev.tolist(), math.ceil(wanted / objective.sizes[dev].mean())))


def live_writer(model: Checkpoint, network: Network) -> Writer:
    return Writer(Prompter.of(model), TorchEngine(network))


def prepared(network: Network, settings: FineTuning) -> Network:
    """With only those weights left to learn that should."""
    if settings.lora:
        torch.manual_seed(settings.seed)
        freeze(network, settings)
        network.words.requires_grad_(bool(settings.learn_tokens))
    for weight in network.encoder.embedding.tokens.weight, network.words.output[0]:
        weight.requires_grad_(bool(settings.learn_tokens))
    return network.eval()


def fit(
    stages: Stages,
    name: str,
    start: Checkpoint,
    objective: Writing,
    paired: Paired,
    settings: FineTuning,
    metric: Callable[[Writer], float] | None = None,
    *,
    keep_state: bool = False,
) -> Checkpoint:
    """Train `objective.network`, which has the weights of `start`. The best loss on dev is kept."""
    network, dev = (
        objective.network,
        scored_rows(objective, paired.train, paired.dev, settings.epochs),
    )
    note(
        f"Settings: {settings.epochs:g} epochs, batch size {settings.batch_size}, rate "
        f"{settings.lr:g}; best by {settings.metric if metric else 'loss'}; on {stages.hardware}."
    )

    def score() -> Score:
        return Score(
            metric(live_writer(start, network)) if metric else None,
            objective.mean_loss(dev, settings.pass_tokens),
        )

    identity = {"data": digest(paired.pairs), "base model": start.fingerprint()}
    start.weights = {}  # The network has its own copy.
    course = Order(objective, paired.train, settings)
    progress = stages.run(
        name, network, course, score, settings, identity, keep_state=keep_state
    ).progress
    settle(network)
    record = {
        "plmforge": plmforge.__version__,
        "base_model": start.origin and start.origin.model_dump(),
        "settings": settings.model_dump(exclude={"masked_teacher": {"model"}}),
        "hardware": str(stages.hardware),
        "loss_before": progress.history[0]["loss"],
        **progress.record(),
    }
    return replace(
        start, weights={k: t.cpu() for k, t in network.state_dict().items()}, record=record
    )
