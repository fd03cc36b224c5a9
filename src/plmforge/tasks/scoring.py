"""One number for a text or a pair: a measurement, a relevance, or a choice's merit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from plmforge.tasks.metrics import RANKING, correlations, ranking_metrics, ranks_within
from plmforge.tasks.task import (
    Encoded,
    Metrics,
    Prediction,
    Scores,
    Tallies,
    Targets,
    Task,
    first_uses,
    ranked_labels,
    softmax,
)
from plmforge.text.windows import Ints, Text


@dataclass(frozen=True)
class Regression(Task):
    """The head learns values of mean 0 and variance 1. Its calibration restores the scale."""

    metrics_to_choose = "spearman", "pearson", "r2"
    blank: ClassVar[Prediction] = {"label": None}
    nothing = 0.0

    def targets(self, encoded: Encoded, truths: Sequence[Any]) -> Targets:
        values = np.array(truths, np.float64)[:, None] - np.array(self.config.shifts or 0)
        return Targets("squared", values * self.config.temperature)

    def predictions(self, outputs: Scores, encoded: Encoded, top_k: int | None) -> list[Prediction]:
        return [{"label": value} for value in outputs[:, 0].tolist()]

    def tallies(self, outputs: Scores, encoded: Encoded, truths: Sequence[Any]) -> Tallies:
        return np.column_stack([outputs, truths])

    def metrics(self, tallies: Tallies) -> Metrics:
        ours, true = tallies.T
        squared = float(np.square(ours - true).mean())
        return correlations(ours, true) | {
            "r2": float(1 - squared / true.var()) if np.ptp(true) else float(not squared),
            "rmse": squared**0.5,
            "mae": float(np.abs(ours - true).mean()),
        }


@dataclass(frozen=True)
class Reranking(Task):
    """A truth is a document's relevance to its query. A score is the logit of any relevance."""

    most_relevant: float = 1.0

    metrics_to_choose = RANKING
    blank: ClassVar[Prediction] = {"score": None}
    nothing = 0.0
    compares_rows = True

    def targets(self, encoded: Encoded, truths: Sequence[Any]) -> Targets:
        return Targets("sigmoid", (np.array(truths)[:, None] / self.most_relevant).clip(0, 1))

    def predictions(self, outputs: Scores, encoded: Encoded, top_k: int | None) -> list[Prediction]:
        return [{"score": value} for value in outputs[:, 0].tolist()]

    def tallies(self, outputs: Scores, encoded: Encoded, truths: Sequence[Any]) -> Tallies:
        queries, gains = first_uses(text[0] for text in encoded.inputs)[1], np.array(truths, float)
        return np.column_stack([queries, ranks_within(queries, outputs[:, 0], gains), gains])

    def metrics(self, tallies: Tallies) -> Metrics:
        return ranking_metrics(*tallies.T)


@dataclass(frozen=True)
class Choice(Task):
    """An input is a context, a question and the choices. A truth counts them from 0."""

    metrics_to_choose = ("accuracy",)
    blank: ClassVar[Prediction] = {"label": None, "choice": None, "score": None}
    nothing = 0
    ranks_answers = True

    def passages(self, inputs: Sequence[Text]) -> tuple[Sequence[Text], Ints, Ints]:
        texts = [
            (context, f"{question} {choice}".strip())
            for context, question, *choices in inputs
            for choice in choices or [""]
        ]
        return texts, np.arange(len(texts)), np.array([max(1, len(text) - 2) for text in inputs])

    def targets(self, encoded: Encoded, truths: Sequence[Any]) -> Targets:
        wanted = np.zeros((len(encoded.members), 1), np.float32)
        wanted[encoded.starts + np.array(truths)] = 1
        return Targets("listwise", wanted, groups=encoded.owners)

    def predictions(self, outputs: Scores, encoded: Encoded, top_k: int | None) -> list[Prediction]:
        found = []
        merits = np.split(outputs[:, 0], encoded.starts[1:])
        for (_, _, *choices), own in zip(encoded.inputs, merits, strict=True):
            top = ranked_labels(range(len(own)), softmax(own), top_k or 1) if choices else []
            top = [{"label": t["label"], "choice": choices[t["label"]], **t} for t in top]
            found.append((top[0] if top else self.blank) | ({"top_k": top} if top_k else {}))
        return found

    def tallies(self, outputs: Scores, encoded: Encoded, truths: Sequence[Any]) -> Tallies:
        chosen = [prediction["label"] for prediction in self.predictions(outputs, encoded, None)]
        return np.equal(chosen, truths)[:, None].astype(float)

    def metrics(self, tallies: Tallies) -> Metrics:
        return {"accuracy": float(tallies.mean())}
