"""The learning rate and the order of examples, as functions of progress alone.

Neither has a state, so a resumed run needs only its step and its clock.
"""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from plmforge.nn.layout import Ints
from plmforge.tasks.objective import Objective
from plmforge.training.settings import EpochSettings, LoopSettings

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


class Course(Protocol):
    """What a run learns from."""

    @property
    def steps(self) -> int | None:
        """Without a number of steps, the clock ends the run."""

    @property
    def steps_per_epoch(self) -> float: ...

    def lesson(self, step: int, done: float) -> tuple[Objective, Ints]:
        """One step's objective, and the rows of it to train on."""


class Order:
    """Each epoch shuffles all rows, and deals them into steps that differ by one row at most."""

    def __init__(self, objective: Objective, rows: Ints, settings: EpochSettings) -> None:
        self._objective, self._rows, self._seed = objective, rows, settings.seed
        self.steps_per_epoch = math.ceil(len(rows) / settings.batch_size)
        self.steps = math.ceil(settings.epochs * self.steps_per_epoch)
        self._epoch = -1
        self._batches: list[Ints] = []

    def lesson(self, step: int, done: float) -> tuple[Objective, Ints]:
        epoch, index = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            shuffled = np.random.default_rng([self._seed, epoch]).permutation(self._rows)
            self._epoch, self._batches = epoch, np.array_split(shuffled, self.steps_per_epoch)
        return self._objective, self._batches[index]


class Interleaved:
    """Several tasks, with one in each step: as often as its size says, or in turns."""

    def __init__(self, orders: Sequence[Order], settings: EpochSettings, *, in_turns: bool) -> None:
        self._orders, sizes = orders, [order.steps_per_epoch for order in orders]
        self.steps_per_epoch = sum(sizes)
        self.steps = math.ceil(settings.epochs * self.steps_per_epoch)
        chance, tasks = np.random.default_rng(settings.seed), np.arange(len(orders))
        epochs = range(1 + math.ceil(settings.epochs))
        self._turns = np.concatenate([chance.permutation(np.repeat(tasks, sizes)) for _ in epochs])
        self._turns = np.resize(tasks, len(self._turns)) if in_turns else self._turns
        self._earlier = np.empty_like(self._turns)
        for task in tasks:
            self._earlier[self._turns == task] = np.arange(np.count_nonzero(self._turns == task))

    def lesson(self, step: int, done: float) -> tuple[Objective, Ints]:
        return self._orders[int(self._turns[step])].lesson(int(self._earlier[step]), done)
