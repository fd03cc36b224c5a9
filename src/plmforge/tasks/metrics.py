"""Scores for classification. Each runs from 0 to 1, except MCC, and higher is better."""

import warnings

import numpy as np
from numpy.typing import NDArray

from plmforge.nn.layout import Ints
from plmforge.support.errors import unknown
from plmforge.text.columns import name_key

METRICS = {
    "accuracy": ("accuracy_score", {}),
    "macro_f1": ("f1_score", {"average": "macro"}),
    "weighted_f1": ("f1_score", {"average": "weighted"}),
    "balanced_accuracy": ("balanced_accuracy_score", {}),
    "mcc": ("matthews_corrcoef", {}),
}
OTHER_SPELLINGS = {"acc": "accuracy", "f1_macro": "macro_f1", "f1_weighted": "weighted_f1"}
CALIBRATION_BINS = 10


def metric_name(spelling: str) -> str:
    name = OTHER_SPELLINGS.get(name_key(spelling), name_key(spelling))
    if name not in METRICS:
        raise unknown("metric", spelling, METRICS)
    return name


def score(metric: str, true: Ints, predicted: Ints) -> float:
    from sklearn import metrics

    function, options = METRICS[metric]
    # It warns of classes that only one side has, which is usual in a small split.
    with warnings.catch_warnings(action="ignore"):
        return float(getattr(metrics, function)(true, predicted, **options))


def all_scores(
    true: Ints, predicted: Ints, confidence: NDArray[np.floating], threshold: float | None
) -> dict[str, float | None]:
    """The metrics judge every row's best label. Coverage and precision judge the threshold."""
    scores: dict[str, float | None] = {name: score(name, true, predicted) for name in METRICS}
    right = true == predicted
    # Expected calibration error (Naeini et al. 2015).
    bins = (confidence * CALIBRATION_BINS).astype(np.int64).clip(max=CALIBRATION_BINS - 1)
    gaps = np.bincount(bins, weights=confidence - right)
    scores["calibration_error"] = float(np.abs(gaps).sum() / len(true))
    if threshold is not None:
        answered = confidence >= threshold
        scores["coverage"] = float(answered.mean())
        scores["precision"] = float(right[answered].mean()) if answered.any() else None
    return scores


def is_skewed(counts: Ints) -> bool:
    """Whether a few classes hold most rows. For two classes, that is past 75 to 25."""
    shares = counts[counts > 0] / counts.sum()
    effective_classes = 1 / (shares**2).sum()
    return bool(effective_classes < 0.8 * len(shares))
