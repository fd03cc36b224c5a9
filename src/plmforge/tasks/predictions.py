"""From a classifier's logits to what users see."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from plmforge.checkpoints.model import ClassificationConfig

Prediction = dict[str, Any]
Scores = NDArray[np.float64]


def probabilities(logits: NDArray[np.floating], temperature: float) -> Scores:
    scaled = logits.astype(np.float64) / temperature
    odds = np.exp(scaled - scaled.max(1, keepdims=True))
    return np.asarray(odds / odds.sum(1, keepdims=True))


def decide(scores: Scores, task: ClassificationConfig, top_k: int | None) -> list[Prediction]:
    """A prediction for each row of probabilities `[texts, classes]`."""
    ranked = (
        np.argsort(-scores, 1, kind="stable")[:, :top_k] if top_k else scores.argmax(1)[:, None]
    )
    predictions = []
    for best, chances in zip(
        ranked.tolist(), np.take_along_axis(scores, ranked, 1).tolist(), strict=True
    ):
        top = [{"label": task.labels[i], "score": p} for i, p in zip(best, chances, strict=True)]
        unsure = task.threshold is not None and chances[0] < task.threshold
        predictions.append(
            top[0] | ({"label": None} if unsure else {}) | ({"top_k": top} if top_k else {})
        )
    return predictions
