"""Turns logits into scores that mean what they say, and finds a threshold on them."""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from plmforge.checkpoints.model import TaskConfig
from plmforge.nn.layout import Ints
from plmforge.support.console import warn
from plmforge.tasks.metrics import wilson
from plmforge.tasks.task import Metrics, Tallies, Task

TEMPERATURES = 0.02, 50.0
# A one-sided 80% bound.
Z = 0.8416
NEVER = 1.1
# One number is fitted, so a sample of a very large table will do.
MAX_LOGITS = 2**21


def fit_temperature(logits: Tensor, true: Ints) -> tuple[float, float]:
    """The temperature with the lowest log loss (Guo et al. 2017), and that loss.

    Targets are softened as in Platt (1999). Otherwise a dev split without mistakes would drive
    every score to 1.
    """
    from scipy.optimize import minimize_scalar

    if not logits.isfinite().all():
        return 1.0, math.inf
    classes = logits.shape[1]
    rows = slice(None, None, 1 + logits.numel() // MAX_LOGITS)
    logits, targets = logits[rows].cpu().double(), torch.as_tensor(true[rows])
    smoothing = classes / (classes - 1) / (len(true) + 2)

    def loss(log_temperature: float) -> float:
        scaled = logits / math.exp(log_temperature)
        return float(torch.nn.functional.cross_entropy(scaled, targets, label_smoothing=smoothing))

    found = minimize_scalar(loss, bounds=np.log(TEMPERATURES), options={"xatol": 1e-3})
    return math.exp(found.x), float(found.fun)


def with_threshold(
    task: Task, tallies: Tallies, precision: float | None
) -> tuple[TaskConfig, Metrics]:
    """A classifier's config and metrics, once it has the threshold for `precision`."""
    if precision:
        threshold = find_threshold(tallies[:, 2], tallies[:, 0] == tallies[:, 1], precision)
        task = replace(task, config=task.config.but(threshold=threshold))
    return task.config, task.metrics(tallies)


def find_threshold(
    confidence: NDArray[np.floating], right: NDArray[np.bool_], precision: float
) -> float:
    """The lowest score from which precision holds, or `NEVER`.

    It takes Wilson's lower bound: a threshold that only just reaches the target on the dev split
    would miss it on new text half the time.
    """
    order = np.argsort(-confidence, kind="stable")
    ranked, count = confidence[order], np.arange(1, len(order) + 1)
    bound, _ = wilson(np.cumsum(right[order]) / count, count, Z)
    last_of_ties = np.r_[ranked[1:] < ranked[:-1], True]
    holds = np.flatnonzero((bound >= precision) & last_of_ties)
    if len(holds):
        return float(ranked[holds[-1]])
    warn(
        f"No threshold gives {precision:.1%} precision on {len(right):,} held-out rows, so "
        "coverage is 0: every label will be null. Add rows, or lower --min-precision."
    )
    return NEVER
