"""Any number of labels for each text. With clusters, it is X-BERT (Chang et al. 2019)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from plmforge.checkpoints.model import TaskConfig
from plmforge.tasks.metrics import best_cut, set_metrics, set_table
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
    sigmoid,
)
from plmforge.text.cells import label_key

Flags = NDArray[np.bool_]

GIVEN, TRUE = 1, 2
# A label's own threshold counts as much as the shared one when it has this many dev rows.
ROWS_TO_TRUST = 20
BEST_CLUSTERS = 10


@dataclass(frozen=True)
class Multilabel(Task):
    """A truth is a list of names. A last column stands for those that the model lacks."""

    metrics_to_choose = "micro_f1", "macro_f1", "exact_match"
    blank: ClassVar[Prediction] = {"labels": [], "scores": []}
    ranks_answers = True

    @cached_property
    def _places(self) -> dict[str, int]:
        return {label_key(name): index for index, name in enumerate(self.config.labels)}

    def flags(self, truths: Sequence[Any]) -> Flags:
        flags = np.zeros((len(truths), len(self.config.labels) + 1), bool)
        for row, names in zip(flags, truths, strict=True):
            row[[self._places.get(label_key(name), -1) for name in names]] = True
        return flags

    def targets(self, encoded: Encoded, truths: Sequence[Any]) -> Targets:
        flags, clusters = self.flags(truths)[:, :-1], np.array(self.config.clusters)
        if not len(clusters):
            return Targets("sigmoid", flags.astype(np.float32))
        matched = np.zeros((len(flags), clusters.max() + 1), np.float32)
        rows, labels = flags.nonzero()
        matched[rows, clusters[labels]] = 1
        # A label learns only to stand out from the others of its cluster.
        weights = np.hstack([matched[:, clusters], np.ones_like(matched)])
        return Targets("sigmoid", np.hstack([flags, matched]), weights)

    def chances(self, outputs: Scores) -> Scores:
        own, matched = np.hsplit(sigmoid(outputs), [len(self.config.labels)])
        if not self.config.clusters:
            return own
        least = np.sort(matched)[:, -min(BEST_CLUSTERS, matched.shape[1]), None]
        return np.asarray(own * (matched * (matched >= least))[:, self.config.clusters])

    def given(self, chances: Scores) -> Flags:
        margins = chances - np.array(self.config.thresholds or 0.5)
        return np.asarray((margins >= 0) | self._forced(margins))

    def _forced(self, margins: Scores) -> Flags:
        best = np.arange(margins.shape[1]) == margins.argmax(1)[:, None]
        return np.asarray(best & bool(self.config.least))

    def predictions(self, outputs: Scores, encoded: Encoded, top_k: int | None) -> list[Prediction]:
        chances, names, found = self.chances(outputs), self.config.labels, []
        for row, given in zip(chances, self.given(chances), strict=True):
            best = sorted(given.nonzero()[0].tolist(), key=lambda index: -row[index])
            found.append(
                {"labels": [names[index] for index in best], "scores": row[best].tolist()}
                | ({"top_k": ranked_labels(names, row, top_k)} if top_k else {})
            )
        return found

    def tallies(self, outputs: Scores, encoded: Encoded, truths: Sequence[Any]) -> Tallies:
        given = np.pad(self.given(self.chances(outputs)), ((0, 0), (0, 1)))
        return given * np.int8(GIVEN) + self.flags(truths) * np.int8(TRUE)

    def _counts(self, tallies: Tallies) -> NDArray[np.int64]:
        right, wrong, missed = ((tallies == code).sum(0) for code in (GIVEN + TRUE, GIVEN, TRUE))
        return np.stack([right, right + wrong, right + missed])

    def metrics(self, tallies: Tallies) -> Metrics:
        found = set_metrics(self._counts(tallies))
        exact = float(((tallies != GIVEN) & (tallies != TRUE)).all(1).mean())
        return {"micro_f1": found.pop("f1"), **found, "exact_match": exact}

    def per_label(self, tallies: Tallies) -> dict[str, dict[str, float]]:
        return set_table([*self.config.labels, "(unknown)"], self._counts(tallies))

    def tuned(
        self, raw: Floats, encoded: Encoded, truths: Sequence[Any], metric: str
    ) -> TaskConfig:
        """One threshold is best for micro F1 (Lipton et al. 2014). Macro F1 needs one a label."""
        chances, true = self.chances(self.calibrated(raw)), self.flags(truths)[:, :-1]
        shared = _f1_threshold(np.maximum(chances, self._forced(chances)).ravel(), true.ravel())
        thresholds = np.full(true.shape[1], shared)
        options = [self.config.but(thresholds=tuple(thresholds.tolist()))]
        if metric == "macro_f1":
            for label in true.any(0).nonzero()[0]:
                own, rows = _f1_threshold(chances[:, label], true[:, label]), true[:, label].sum()
                thresholds[label] += (own - shared) * rows / (rows + ROWS_TO_TRUST)
            options.append(self.config.but(thresholds=tuple(thresholds.tolist())))

        def score(config: TaskConfig) -> float:
            task = replace(self, config=config)
            return task.score(task.tallies(self.calibrated(raw), encoded, truths), metric)

        return max(options, key=score)


def _f1_threshold(chances: Scores, true: Flags) -> float:
    # F1 cannot be best with many times more labels given than are true.
    most = min(len(chances), 20 * int(true.sum()) + 20)
    order = np.argpartition(-chances, most - 1)[:most]
    order = order[np.argsort(-chances[order])]
    worth = np.r_[0, true[order].cumsum()] / (np.arange(most + 1) + max(1, int(true.sum())))
    return float(np.clip(best_cut(chances[order], worth), 0.01, 0.99))
