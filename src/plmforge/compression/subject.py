"""What compression needs from a task. A task that supplies it gets every method."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from plmforge.checkpoints.model import ModelConfig
from plmforge.inference.model import Model
from plmforge.nn.layout import Ints
from plmforge.objectives import links
from plmforge.tasks import calibration
from plmforge.tasks.classification import class_score
from plmforge.tasks.task import Link, Metrics, Scores, Targets, Task
from plmforge.text.windows import Text

# A text is taught alone, without the others of its question, so the rest match their logits.
LINKS: dict[str, Link] = {
    "classification": "softmax",
    "ner": "softmax",
    "multilabel": "sigmoid",
    "extract": "sigmoid",
    "qa": "listwise",
}
COSINE_WEIGHT = 30.0


@dataclass(frozen=True)
class Subject:
    """`scores` have a row for each example: its tallies, and then the model's sureness.

    The student learns from the teacher's outputs alone, which have learnt the labels.
    """

    task: Task
    truths: Any
    metric: str

    @property
    def is_graded(self) -> bool:
        """Whether any two models differ a little on every row."""
        return self.task.config.kind in ("regression", "embedding", "rerank")

    def imitation_loss(
        self, outputs: Tensor, taught: Tensor, temperature: float, windows: Ints | None = None
    ) -> Tensor:
        """`windows` has that of each token."""
        if not self.task.config.outputs:  # Cosines can be compared whatever the widths.
            ours, theirs = ((unit := functional.normalize(x)) @ unit.T for x in (outputs, taught))
            return COSINE_WEIGHT * (ours - theirs).square().mean(1).sum()
        link = LINKS.get(self.task.config.kind, "squared")
        targets = Targets(link, np.empty(0), groups=windows if link == "listwise" else None)
        return links.imitation(outputs, taught, targets, temperature)

    def answer(self, model: Model, texts: Sequence[Text]) -> Any:
        """The work that is timed."""
        return model.answer(texts)

    def scored(self, answer: Any, rows: Ints) -> Scores:
        outputs, encoded = answer
        tallies = self.task.tallies(outputs, encoded, [self.truths[row] for row in rows])
        if self.task.compares_rows:  # A query's number must hold beside other rows too.
            _, firsts, queries = np.unique(tallies[:, 0], return_index=True, return_inverse=True)
            tallies[:, 0] = rows[firsts][queries]
        sure = self.task.sureness(outputs, encoded.texts) if self.task.config.kind == "ner" else 1
        return np.column_stack([tallies, np.broadcast_to(sure, len(rows))])

    def score(self, scores: Scores, rows: Ints) -> float:
        return self.task.score(scores[:, :-1], self.metric)

    def sureness(self, scores: Scores) -> Scores:
        return scores[:, -1]

    def differ(self, ours: Scores, theirs: Scores) -> NDArray[np.bool_]:
        """The rows on which two models' answers could score differently."""
        return np.asarray((ours != theirs)[:, :-1].any(1))

    def units(self, scores: Scores) -> Ints:
        """Rows that stand or fall together, as a query's do, share a number."""
        return scores[:, 0].astype(np.int64) if self.task.compares_rows else np.arange(len(scores))

    def worst_part(self, ours: Scores, theirs: Scores, rows: Ints) -> dict[str, Any] | None:
        """`{"name", "drop", "rows"}` of the label that loses most."""
        after, before = (self.task.per_label(scores[:, :-1]) for scores in (ours, theirs))
        parts = (
            {"name": name, "drop": 100 * (own["f1"] - after[name]["f1"]), "rows": own["count"]}
            for name, own in before.items()
            if own["count"]
        )
        return max(parts, key=lambda part: part["drop"], default=None)  # type: ignore[arg-type, return-value]

    def calibrated(self, model: Model, texts: Sequence[Text], rows: Ints) -> ModelConfig:
        """A student that imitates its teacher's outputs shares its calibration."""
        return model.config

    def concluded(
        self, config: ModelConfig, scores: Scores, rows: Ints
    ) -> tuple[ModelConfig, Metrics]:
        """The finished model's config, and its metrics."""
        return config, self.task.metrics(scores[:, :-1])


@dataclass(frozen=True)
class Classes(Subject):
    """`scores` are the probabilities, and labels teach too."""

    min_precision: float | None = None

    def label_loss(self, outputs: Tensor, rows: Ints) -> Tensor:
        true = torch.as_tensor(self.truths[rows], device=outputs.device)
        return functional.cross_entropy(outputs, true, reduction="sum")

    def answer(self, model: Model, texts: Sequence[Text]) -> Any:
        return model.scores(texts)

    def scored(self, answer: Any, rows: Ints) -> Scores:
        return np.asarray(answer)

    def score(self, scores: Scores, rows: Ints) -> float:
        return class_score(self.metric, self.truths[rows], scores.argmax(1))

    def sureness(self, scores: Scores) -> Scores:
        return np.asarray(scores.max(1))

    def differ(self, ours: Scores, theirs: Scores) -> NDArray[np.bool_]:
        return np.asarray(ours.argmax(1) != theirs.argmax(1))

    def worst_part(self, ours: Scores, theirs: Scores, rows: Ints) -> dict[str, Any]:
        true = self.truths[rows]
        lost = (theirs.argmax(1) == true).astype(int) - (ours.argmax(1) == true)
        counts = np.bincount(true)
        drops = np.where(counts, np.bincount(true, lost) / counts.clip(1), -np.inf)
        worst = int(drops.argmax())
        name = self.task.config.labels[worst]
        return {"name": name, "drop": 100 * float(drops[worst]), "rows": int(counts[worst])}

    def calibrated(self, model: Model, texts: Sequence[Text], rows: Ints) -> ModelConfig:
        _, outputs = model.outputs(model.bundle.described.tokenize(texts), np.arange(len(texts)))
        temperature, _ = calibration.fit_temperature(torch.from_numpy(outputs), self.truths[rows])
        return model.config.but(task=self.task.config.but(temperature=temperature))

    def concluded(
        self, config: ModelConfig, scores: Scores, rows: Ints
    ) -> tuple[ModelConfig, Metrics]:
        assert config.task
        tallies = np.column_stack([self.truths[rows], scores.argmax(1), scores.max(1)])
        task = replace(self.task, config=config.task)
        finished, metrics = calibration.with_threshold(task, tallies, self.min_precision)
        return config.but(task=finished), metrics
