"""One label for each text."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from plmforge.support.errors import InputError, listing
from plmforge.tasks.metrics import precision_and_recall
from plmforge.tasks.task import (
    Encoded,
    Floats,
    Metrics,
    Prediction,
    Scores,
    Tallies,
    Targets,
    Task,
    ranked_labels,
    softmax,
)
from plmforge.text.examples import Examples
from plmforge.text.windows import Ints

MAX_CLASSES = 20_000
METRICS = "accuracy", "macro_f1", "weighted_f1", "balanced_accuracy", "mcc"
CALIBRATION_BINS = 10


@dataclass(frozen=True)
class Classification(Task):
    """A truth is the number of a class."""

    weights: Floats | None = None
    """Of each class in the loss. One with none has no rows to defend it, and is left out."""
    smoothing: float = 0.0

    metrics_to_choose = METRICS
    blank: ClassVar[Prediction] = {"label": None, "score": None}
    nothing = 0
    ranks_answers = True

    def targets(self, encoded: Encoded, truths: Sequence[Any]) -> Targets:
        weights = np.ones(self.config.outputs) if self.weights is None else self.weights
        present, classes = weights > 0, np.asarray(truths)
        wanted = np.tile(present * np.float32(self.smoothing / present.sum()), (len(classes), 1))
        wanted[np.arange(len(classes)), classes] += 1 - self.smoothing
        wanted *= weights[classes, None]
        return Targets("softmax", wanted, allowed=None if present.all() else present)

    def predictions(self, outputs: Scores, encoded: Encoded, top_k: int | None) -> list[Prediction]:
        return self.decide(outputs, top_k)

    def decide(self, outputs: Scores, top_k: int | None) -> list[Prediction]:
        scores, labels, least = softmax(outputs), self.config.labels, self.config.threshold or 0
        found = [
            {"label": labels[index] if chance >= least else None, "score": chance}
            for index, chance in zip(scores.argmax(1).tolist(), scores.max(1).tolist(), strict=True)
        ]
        for prediction, row in zip(found, scores if top_k else (), strict=False):
            prediction["top_k"] = ranked_labels(labels, row, top_k or 1)
        return found

    def tallies(self, outputs: Scores, encoded: Encoded, truths: Sequence[Any]) -> Tallies:
        return np.column_stack([truths, outputs.argmax(1), softmax(outputs).max(1)])

    def score(self, tallies: Tallies, metric: str) -> float:
        true, predicted = tallies[:, :2].astype(np.int64).T
        return class_score(metric, true, predicted)

    def metrics(self, tallies: Tallies) -> Metrics:
        """The metrics judge every row's best label. Coverage and precision judge the threshold."""
        scores: Metrics = {name: self.score(tallies, name) for name in METRICS}
        right, confidence = tallies[:, 0] == tallies[:, 1], tallies[:, 2]
        # Expected calibration error (Naeini et al. 2015).
        bins = (confidence * CALIBRATION_BINS).astype(np.int64).clip(max=CALIBRATION_BINS - 1)
        gaps = np.bincount(bins, weights=confidence - right)
        scores["calibration_error"] = float(np.abs(gaps).sum() / len(right))
        if self.config.threshold is not None:
            answered = confidence >= self.config.threshold
            scores["coverage"] = float(answered.mean())
            scores["precision"] = float(right[answered].mean()) if answered.any() else None
        return scores


def class_counts(true: Ints, predicted: Ints, size: int) -> Floats:
    """Each class's right, given and true rows, `[3, classes]`."""
    parts = true[true == predicted], predicted, true
    return np.array([np.bincount(part, minlength=size) for part in parts], float)


def class_score(metric: str, true: Ints, predicted: Ints) -> float:
    """As scikit-learn defines them. Its checks would take most of the time of an interval."""
    counts = class_counts(true, predicted, int(max(true.max(), predicted.max())) + 1)
    right, given, wanted = counts
    each, total = precision_and_recall(*counts), len(true)
    if metric == "mcc":
        spread = (total**2 - given @ given) * (total**2 - wanted @ wanted)
        return float((total * right.sum() - given @ wanted) / spread**0.5) if spread else 0.0
    if metric == "accuracy":
        return float(right.sum() / total)
    weights = {"macro_f1": given + wanted > 0, "weighted_f1": wanted}.get(metric, wanted > 0)
    return float(np.average(each["f1" if "f1" in metric else "recall"], weights=weights))


def class_weights(counts: Ints, *, balanced: bool) -> Floats:
    """They average 1 over the training rows. Balanced, each class has the same total."""
    each = counts.sum() / np.count_nonzero(counts) / counts.clip(1) if balanced else 1.0
    return np.asarray((counts > 0) * each)


def is_skewed(counts: Ints) -> bool:
    """Whether a few classes hold most rows. For two classes, that is past 75 to 25."""
    shares = counts[counts > 0] / counts.sum()
    effective_classes = 1 / (shares**2).sum()
    return bool(effective_classes < 0.8 * len(shares))


def check_classes(examples: Examples, classes: Sequence[str], *, task_given: bool) -> None:
    """Refuse labels that would train without complaint and give a meaningless model."""
    column = f"{examples.name}: column {examples.columns.label!r}"
    if len(classes) < 1 + (examples.kind == "classification"):
        found = f"one class, {listing(classes)}" if classes else "no labels"
        raise InputError(f"{column} has {found}. Add rows of another.")
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"{column} has {len(classes):,} classes, over the limit of {MAX_CLASSES:,}. "
            "Check --label-column."
        )
    counts = Counter(examples.labels if examples.kind == "classification" else ())
    if not task_given and len(counts) > max(10, counts.total() / 2):
        raise InputError(
            f"{column} has a different value in most rows, such as {listing(list(counts)[:3])}. "
            "Check --label-column, or say what it is with --task, such as classification or "
            "regression."
        )
