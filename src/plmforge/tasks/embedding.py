"""A vector for each text, judged by its cosines: against scores, or in a search."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from plmforge.tasks.metrics import RANKING, correlations, ranking_metrics
from plmforge.tasks.task import (
    Encoded,
    Floats,
    Metrics,
    Prediction,
    Scores,
    Tallies,
    Targets,
    Task,
    first_uses,
)
from plmforge.text.windows import Ints, Text

MOST_COSINES = 2**24
# Cosines times this are logits.
COSINE_SCALE = 20.0


def unit_length(vectors: Floats) -> Scores:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12))


@dataclass(frozen=True)
class Similarity(Task):
    """An input is a pair, and a truth says how alike its texts are."""

    metrics_to_choose = "spearman", "pearson"
    blank: ClassVar[Prediction] = {"score": None}

    def passages(self, inputs: Sequence[Text]) -> tuple[Sequence[Text], Ints, Ints]:
        texts, places = first_uses((side,) for text in inputs for side in text)
        return texts, places, np.array([len(text) for text in inputs])

    def calibrated(self, raw: Floats) -> Scores:
        return unit_length(raw)

    def targets(self, encoded: Encoded, truths: Sequence[Any]) -> Targets:
        """Its own loss compares the rows. This serves those that compare two sets of vectors."""
        return Targets("squared", np.zeros((len(encoded.texts), 1)))

    def _cosines(self, outputs: Scores, encoded: Encoded) -> Scores:
        first, second = (outputs[encoded.members[encoded.starts + side]] for side in (0, 1))
        return np.asarray((first * second).sum(1))

    def predictions(self, outputs: Scores, encoded: Encoded, top_k: int | None) -> list[Prediction]:
        return [{"score": cosine} for cosine in self._cosines(outputs, encoded).tolist()]

    def tallies(self, outputs: Scores, encoded: Encoded, truths: Sequence[Any]) -> Tallies:
        return np.column_stack([self._cosines(outputs, encoded), truths])

    def metrics(self, tallies: Tallies) -> Metrics:
        return correlations(*tallies.T)


@dataclass(frozen=True)
class Retrieval(Similarity):
    """An input is a query, a document and any negatives. A truth is the document's relevance.

    Each query searches among the documents of all the rows.
    """

    metrics_to_choose = RANKING  # type: ignore[assignment]
    compares_rows = True

    def tallies(self, outputs: Scores, encoded: Encoded, truths: Sequence[Any]) -> Tallies:
        queries, found = (encoded.members[encoded.starts + side] for side in (0, 1))
        documents = np.unique(np.delete(encoded.members, encoded.starts))
        ranks, candidates = np.empty(len(queries)), outputs[documents].T
        parts = 1 + len(queries) * len(documents) // MOST_COSINES
        for rows in np.array_split(np.arange(len(queries)), parts):
            cosines = outputs[queries[rows]] @ candidates
            own = cosines[np.arange(len(rows)), np.searchsorted(documents, found[rows])]
            # A query that is also a document would always find itself.
            itself = (documents == queries[rows, None]) & (documents != found[rows, None])
            ranks[rows] = ((cosines >= own[:, None]) & ~itself).sum(1) - 1
        gains = np.zeros(len(queries))
        firsts = np.unique(np.column_stack([queries, found]), return_index=True, axis=0)[1]
        gains[firsts] = np.array(truths)[firsts]
        return np.column_stack([queries, ranks, gains])

    def metrics(self, tallies: Tallies) -> Metrics:
        return ranking_metrics(*tallies.T)
