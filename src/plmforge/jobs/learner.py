"""One task within a run of `train`: its network, its objective, its warm start and its result."""

import time
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from plmforge.checkpoints.model import Checkpoint
from plmforge.jobs.splits import Splits
from plmforge.nn.layout import Ints
from plmforge.nn.network import Network
from plmforge.objectives.supervised import Classifying, Contrasting, Supervised
from plmforge.recipes.fine_tuning import FineTuning
from plmforge.reports.judged import judge
from plmforge.support.console import note, warn
from plmforge.support.errors import listing
from plmforge.tasks.classification import Classification, class_weights
from plmforge.tasks.task import Encoded
from plmforge.training import warm_start

# A head that fine-tuning follows needs only a sample of the rows.
WARM_ROWS, WARM_ROWS_PER_CLASS, WARM_TOKENS = 1000, 150, 30_000
MAX_WARM_ROWS, MAX_WARM_UNITS, MAX_WARM_LOGITS = 100_000, 200_000, 2**25
CENTRE_ROWS_PER_CLASS = 4
SAMPLE_ROWS = 500


def objective_for(
    network: Network, splits: Splits, encoded: Encoded, settings: FineTuning
) -> Supervised:
    task, rest = splits.task, (encoded, splits.truths, splits.metric, settings.pass_tokens)
    if not splits.classifies:
        return (Supervised if task.config.outputs else Contrasting)(network, task, *rest)
    weights = class_weights(splits.counts, balanced=settings.class_weights)
    return Classifying(
        network,
        Classification(task.config, weights, settings.label_smoothing),
        *rest,
        counts=splits.counts,
        # Rows of only some classes cannot calibrate the rest, which are as they were.
        calibrates=bool(splits.counts.all() or settings.epochs),
        min_precision=settings.min_precision,
    )


class Learner:
    def __init__(self, start: Checkpoint, splits: Splits, objective: Supervised, seed: int) -> None:
        self.start, self.splits, self.objective = start, splits, objective
        self.centres = start.private.get("class_centres")
        self.spread = warm_start.spread_over_classes(splits.classes, splits.train, seed)

    def describe(self, settings: FineTuning) -> None:
        config, splits, objective = self.start.config, self.splits, self.objective
        if long := np.count_nonzero(np.diff(objective.encoded.texts.window_edges) > 1):
            note(f"{long:,} texts are longer than {config.window} tokens, and are read in windows.")
        if splits.classifies and splits.task.config.threshold and not settings.min_precision:
            note("The model's threshold is kept. --min-precision sets it afresh.")
        if absent := [splits.task.config.labels[c] for c in np.flatnonzero(splits.counts == 0)]:
            warn(
                f"The data has no rows of {listing(absent, 5)}. They are kept, unscored, and "
                + ("fine-tuning may blur them." if settings.epochs else "only the head is trained.")
            )
        if splits.rows.kind == "ner":
            task, rows = splits.task, self.spread[:SAMPLE_ROWS]
            perfect = task.tallies(
                objective.targets(rows).wanted.astype(np.float64) * 9, *objective.part(rows)
            )
            if 0 < (reach := task.metrics(perfect)["recall"] or 0) < 0.98:
                warn(
                    f"{1 - reach:.0%} of the entities begin or end inside a word, or lie past "
                    "--max-length. The model marks whole words, so it cannot get those right."
                )

    def _within(self, rows: Ints) -> Ints:
        """As many of the first as fit in memory. A classifier's logits are taken in chunks."""
        width = 1 if self.splits.classifies else self.splits.task.config.outputs or 1
        units = min(MAX_WARM_UNITS, MAX_WARM_LOGITS // width)
        taken = self.splits.task.units(self.objective.encoded)[rows].cumsum() <= units
        return rows[: max(1, np.count_nonzero(taken))]

    def read_dev(self) -> tuple[Ints, Tensor, float]:
        """The dev rows whose features fit in memory, those features, and the seconds a token."""
        rows, began = self.splits.dev, time.monotonic()
        rows = self._within(rows) if self.objective.network.config.head else rows
        features = warm_start.read_features(self.objective, rows)
        return rows, features, (time.monotonic() - began) / self.objective.sizes[rows].sum()

    def fit_head(
        self, dev: Ints, features: Tensor, deadline: float, penalty: float | None, *, alone: bool
    ) -> float:
        """If nothing else will be trained, it learns from all the rows that it has time for."""
        rows, splits = self._within(self.spread[:MAX_WARM_ROWS]), self.splits
        if not alone and splits.classifies:
            rows = rows[: max(WARM_ROWS, WARM_ROWS_PER_CLASS * len(splits.counts))]
        elif not alone:
            rows = rows[: 1 + np.searchsorted(self.objective.sizes[rows].cumsum(), WARM_TOKENS)]
        return warm_start.warm_start(
            self.objective, rows, dev, features, deadline, self.centres, penalty
        )

    @property
    def centre_rows(self) -> Ints:
        classes = np.count_nonzero(self.splits.counts) * self.splits.classifies
        return self.spread[: CENTRE_ROWS_PER_CLASS * classes]

    def finished(self, network: Network, outputs: Tensor) -> Checkpoint:
        objective, splits = replace(self.objective, network=network), self.splits
        task, metrics = objective.concluded(outputs, splits.dev)
        private = {}
        if isinstance(objective, Classifying):
            centres = warm_start.class_centres(objective, self.centre_rows, self.centres)
            private = {} if centres is None else {"class_centres": centres}
        record: dict[str, Any] = {
            "task": task.kind,
            "metric": splits.metric,
            "rows": {"train": len(splits.train), "dev": len(splits.dev)},
            "metrics": metrics,
            "threshold": task.threshold,
        }
        start = self.start
        config = start.config.but(
            task=task, network=start.config.network.but(mix=network.config.mix)
        )
        weights = {name: tensor.cpu() for name, tensor in network.state_dict().items()}
        final, (encoded, _) = replace(splits.task, config=task), objective.part(splits.dev)
        answers = slice(None), final.calibrated(outputs.cpu().numpy()), encoded
        judged = {"": judge(final, splits.rows.select(splits.dev), [answers], splits.metric)}
        parts = config, weights, start.tokenizer, start.origin, record, private
        return Checkpoint(*parts, judged=judged)
