"""Fits the output layer on the frozen encoder, before anything else is trained.

It is a convex problem that takes seconds. Fine-tuning then starts near a solution, and a random
head's gradients never damage the encoder (Kumar et al. 2022).
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from plmforge.nn.layout import Ints
from plmforge.objectives import links
from plmforge.objectives.supervised import Classifying, Supervised
from plmforge.support.console import progress
from plmforge.tasks.batches import runs
from plmforge.tasks.classification import Classification

# Penalties on the change of weights, for features of unit length. Each fit starts from the last.
PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01)
USUAL_PENALTY = 0.1
MIN_ROWS_TO_CHOOSE = 50
ITERATIONS = 30
CHUNK_TOKENS = 8192
CHUNK_LOGITS = 2**22


def spread_over_classes(classes: Ints, rows: Ints, seed: int) -> Ints:
    """`rows` reordered so that any first part of them covers the classes evenly."""
    shuffled = np.random.default_rng(seed).permutation(rows)
    grouped = shuffled[np.argsort(classes[shuffled], kind="stable")]
    turn = np.arange(len(rows)) - np.searchsorted(classes[grouped], classes[grouped])
    return np.asarray(grouped[np.argsort(turn, kind="stable")])


def read_features(task: Supervised, rows: Ints, deadline: float = math.inf) -> Tensor:
    """Features of as many of the first rows as time allows, and of every class at least."""
    if not task.network.config.head:
        return task.features(rows)  # Its rows share texts, which chunks would repeat.
    chunks, done = [], 0
    least = np.count_nonzero(task.counts) if isinstance(task, Classifying) else 1
    with progress("Reading the texts") as show:
        for run in runs(task.sizes[rows], CHUNK_TOKENS):
            if done >= least and time.monotonic() > deadline:
                break
            chunks.append(task.features(rows[run]))
            done = run.stop
            show(done / len(rows))
    return torch.cat(chunks)


@dataclass
class Probe:
    """A linear model that stays close to the output layer that it starts from."""

    weight: Tensor
    bias: Tensor

    @classmethod
    def of(cls, task: Supervised) -> Probe:
        output = task.network.head.output
        return cls(output.weight.detach().clone(), output.bias.detach().clone())

    def __call__(self, features: Tensor) -> Tensor:
        return functional.linear(features, self.weight, self.bias)

    def install(self, task: Supervised) -> None:
        task.network.head.output.load_state_dict({"weight": self.weight, "bias": self.bias})


def _solve(
    start: Probe,
    guess: Probe | None,
    features: Tensor,
    strength: float,
    data_term: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    trained: Tensor | float = 1.0,
) -> Probe:
    """`data_term(inputs, matrix)` is the mean loss and its gradient."""
    # Centred and scaled features make the problem well conditioned. A constant carries the bias.
    mean = features.mean(0)
    scale = (features - mean).square().sum(1).mean().sqrt().clamp(min=1e-3)
    inputs = functional.pad((features - mean) / scale, (0, 1), value=1.0)
    origin, guessed = (
        torch.column_stack([probe.weight * scale, probe(mean)]) for probe in (start, guess or start)
    )
    change = guessed - origin

    def loss() -> Tensor:
        total, grad = data_term(inputs, origin + change)
        change.grad = (grad + strength * change) * trained
        return total + change.square().sum() * (strength / 2)

    torch.optim.LBFGS(
        [change], max_iter=ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    ).step(loss)
    moved = change[:, :-1] / scale
    return Probe(start.weight + moved, start.bias + change[:, -1] - moved @ mean)


def fit_head(
    task: Supervised, features: Tensor, rows: Ints, penalty: float, guess: Probe | None
) -> Probe:
    targets, count = task.targets(rows), task.terms(rows)["task"].count

    def data_term(inputs: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
        loss = links.loss_sum(inputs @ matrix.requires_grad_().T, targets) / count
        return loss.detach(), torch.autograd.grad(loss, matrix)[0]

    return _solve(Probe.of(task), guess, features, penalty / count, data_term)


def fit_probe(
    task: Classifying,
    features: Tensor,
    classes: Ints,
    penalty: float,
    guess: Probe | None = None,
    centres: Tensor | None = None,
) -> Probe:
    """`centres` are an earlier model's class means. They stand in for classes without rows."""
    absent = np.flatnonzero(task.counts == 0)
    assert isinstance(task.task, Classification)
    # The rows may be an even sample of uneven classes. Weights restore the true proportions.
    mass = task.counts * (1 if task.task.weights is None else task.task.weights)
    weights = mass[classes] / np.bincount(classes)[classes] * (len(classes) / mass.sum())
    if centres is not None and len(absent):
        features = torch.cat([features, centres[absent.tolist()].to(features)])
        weights = np.r_[weights, np.full(len(absent), len(classes) / np.count_nonzero(mass))]
        classes = np.r_[classes, absent]
    targets = torch.as_tensor(classes, device=features.device)
    shares = torch.from_numpy(weights / weights.sum()).to(features)
    trained = torch.from_numpy(task.counts > 0).to(features)[:, None]
    chunk_rows = 1 + CHUNK_LOGITS // len(task.counts)

    def data_term(inputs: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
        total, grad = matrix.new_zeros(()), torch.zeros_like(matrix)
        for x, true, share in zip(
            *(t.split(chunk_rows) for t in (inputs, targets, shares)), strict=True
        ):
            log_scores = (x @ matrix.T).log_softmax(1)
            total += functional.nll_loss(log_scores, true, reduction="none") @ share
            errors = log_scores.exp_()
            errors[torch.arange(len(true)), true] -= 1
            grad += errors.mul_(share[:, None]).T @ x
        return total, grad

    return _solve(Probe.of(task), guess, features, penalty / weights.sum(), data_term, trained)


def warm_start(
    task: Supervised,
    rows: Ints,
    dev: Ints,
    dev_features: Tensor,
    deadline: float,
    centres: Tensor | None,
    penalty: float | None,
) -> float:
    """Fit and install the output layer, and return the penalty that it was fitted with."""
    if penalty is None and len(dev) < MIN_ROWS_TO_CHOOSE:
        penalty = USUAL_PENALTY
    features = read_features(task, rows, deadline)
    rows = rows[task.task.units(task.encoded)[rows].cumsum() <= len(features)]
    best: tuple[Probe, float, float] | None = None
    for tried in (penalty,) if penalty else PENALTIES:
        guess = best[0] if best else None
        if isinstance(task, Classifying):
            probe = fit_probe(task, features, task.classes[rows], tried, guess, centres)
        else:
            probe = fit_head(task, features, rows, tried, guess)
        loss = task.dev_loss(probe(dev_features), dev)
        if best and loss >= best[1]:
            break
        best = probe, loss, tried
        if time.monotonic() > deadline and tried <= USUAL_PENALTY:
            break
    assert best
    best[0].install(task)
    return best[2]


def class_centres(task: Classifying, rows: Ints, earlier: Tensor | None) -> Tensor | None:
    """The mean features of each class, `[classes, width]`, if every class has one."""
    features = task.features(rows).cpu()
    classes = torch.as_tensor(task.classes[rows])
    counts = torch.bincount(classes, minlength=len(task.counts))
    centres = features.new_zeros(len(counts), features.shape[1]).index_add(0, classes, features)
    centres /= counts.clamp(min=1)[:, None]
    if len(absent := np.flatnonzero(task.counts == 0).tolist()):
        if earlier is None:
            return None
        centres[absent] = earlier[absent]
    return centres
