"""The learning rate and the order of examples, as functions of progress alone.

Neither has a state, so a resumed run needs only its step and its clock.
"""

import math
from collections.abc import Callable

import numpy as np

from plmforge.nn.layout import Ints
from plmforge.training.settings import LoopSettings

DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "constant": lambda done: 1.0,
}


def learning_rate(settings: LoopSettings, done: float) -> float:
    """The rate when a share `done` of the run has passed."""
    if done < settings.warmup:
        return settings.lr * done / settings.warmup
    decay = DECAYS[settings.schedule]
    return settings.lr * decay((min(done, 1) - settings.warmup) / (1 - settings.warmup))


class Order:
    """Each epoch shuffles all rows, and deals them into steps that differ by one row at most."""

    def __init__(self, rows: Ints, settings: LoopSettings) -> None:
        self._rows, self._seed = rows, settings.seed
        self.steps_per_epoch = math.ceil(len(rows) / settings.batch_size)
        self.steps = math.ceil(settings.epochs * self.steps_per_epoch)
        self._epoch = -1
        self._batches: list[Ints] = []

    def __getitem__(self, step: int) -> Ints:
        epoch, index = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            shuffled = np.random.default_rng([self._seed, epoch]).permutation(self._rows)
            self._epoch, self._batches = epoch, np.array_split(shuffled, self.steps_per_epoch)
        return self._batches[index]
