"""Targets from other models: an ensemble's answers, or a model's own on unlabelled text."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from plmforge.nn.kernels import sent
from plmforge.nn.layout import Ints
from plmforge.objectives import links
from plmforge.objectives.supervised import Supervised
from plmforge.tasks.task import Floats

# Outputs this many times as far apart leave all the probability on the best.
HARDENING = 1e3


@dataclass
class Taught:
    answers: dict[int, Tensor]
    """For each training row, `[units, outputs]`."""
    shares: Floats
    """The teacher's part in each row's target."""
    annealed: bool = False
    """Whether that part falls to nothing over the run (Clark et al. 2019)."""
    done: float = 0.0

    def __call__(self, rows: Ints, wanted: Tensor) -> Tensor:
        answers = [self.answers[row] for row in rows.tolist()]
        shares = np.repeat(self.shares[rows], [len(each) for each in answers])[:, None]
        shares = shares * (1 - min(1, self.done) if self.annealed else 1)
        return wanted.lerp(torch.cat(answers).to(wanted), sent(shares, wanted))


def answers_of(teacher: Supervised, rows: Ints) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Each row's probabilities or values, and the same as hard labels."""
    outputs, targets = teacher.features(rows, teacher.network.head.output), teacher.targets(rows)
    units = teacher.task.units(teacher.encoded)[rows].tolist()
    soft, hard = (
        links.expected(outputs * factor, targets).cpu().split(units)
        for factor in (1, 1 if targets.link == "squared" else HARDENING)
    )
    return soft, hard


def surest(soft: Sequence[Tensor], hard: Sequence[Tensor], share: float, *, by_class: bool) -> Ints:
    """The places of that share of the rows, by how little hardening changes their answers."""
    doubts = np.array([float((a - b).abs().max()) for a, b in zip(soft, hard, strict=True)])
    classes = np.array([int(answer.argmax()) if by_class else 0 for answer in hard])
    order = np.lexsort((doubts, classes))
    ranks = np.arange(len(order)) - np.searchsorted(classes[order], classes[order])
    return np.asarray(np.sort(order[ranks < share * np.bincount(classes)[classes[order]]]))
