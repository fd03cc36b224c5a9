"""What compression needs from a task. A task that supplies it gets every method."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from plmforge.checkpoints.model import ClassificationConfig, ModelConfig
from plmforge.nn.layout import Ints
from plmforge.tasks import calibration, metrics
from plmforge.tasks.predictions import Scores


class Subject(Protocol):
    """`outputs` are a head's, and `scores` are what a model answers, a row for each text."""

    @property
    def metric(self) -> str: ...

    def label_loss(self, outputs: Tensor, rows: Ints) -> Tensor:
        """Summed over the rows."""

    def imitation_loss(self, outputs: Tensor, taught: Tensor, temperature: float) -> Tensor: ...

    def score(self, scores: Scores, rows: Ints) -> float: ...

    def differ(self, ours: Scores, theirs: Scores) -> NDArray[np.bool_]:
        """The rows on which two models' answers could score differently."""

    def worst_part(self, ours: Scores, theirs: Scores, rows: Ints) -> dict[str, Any]:
        """`{"name", "drop", "rows"}` of the class, or the like, that loses most."""

    def calibrated(self, config: ModelConfig, outputs: Tensor, rows: Ints) -> ModelConfig: ...

    def concluded(
        self, config: ModelConfig, scores: Scores, rows: Ints
    ) -> tuple[ModelConfig, dict[str, float | None]]:
        """The finished model's config, and its metrics."""


@dataclass(frozen=True)
class Classes:
    task: ClassificationConfig
    classes: Ints
    metric: str
    min_precision: float | None = None

    def label_loss(self, outputs: Tensor, rows: Ints) -> Tensor:
        true = torch.as_tensor(self.classes[rows], device=outputs.device)
        return functional.cross_entropy(outputs, true, reduction="sum")

    def imitation_loss(self, outputs: Tensor, taught: Tensor, temperature: float) -> Tensor:
        """Hinton et al. 2015."""
        ours, theirs = ((x / temperature).log_softmax(1) for x in (outputs, taught))
        return functional.kl_div(ours, theirs, reduction="sum", log_target=True) * temperature**2

    def score(self, scores: Scores, rows: Ints) -> float:
        return metrics.score(self.metric, self.classes[rows], scores.argmax(1))

    def differ(self, ours: Scores, theirs: Scores) -> NDArray[np.bool_]:
        return np.asarray(ours.argmax(1) != theirs.argmax(1))

    def worst_part(self, ours: Scores, theirs: Scores, rows: Ints) -> dict[str, Any]:
        true = self.classes[rows]
        lost = (theirs.argmax(1) == true).astype(int) - (ours.argmax(1) == true)
        counts = np.bincount(true)
        drops = np.where(counts, np.bincount(true, lost) / counts.clip(1), -np.inf)
        worst = int(drops.argmax())
        name = self.task.labels[worst]
        return {"name": name, "drop": 100 * float(drops[worst]), "rows": int(counts[worst])}

    def calibrated(self, config: ModelConfig, outputs: Tensor, rows: Ints) -> ModelConfig:
        temperature, _ = calibration.fit_temperature(outputs, self.classes[rows])
        return config.but(task=self.task.but(temperature=temperature))

    def concluded(
        self, config: ModelConfig, scores: Scores, rows: Ints
    ) -> tuple[ModelConfig, dict[str, float | None]]:
        assert config.task
        true, predicted, confidence = self.classes[rows], scores.argmax(1), scores.max(1)
        threshold = self.task.threshold
        if self.min_precision:
            threshold = calibration.find_threshold(
                confidence, predicted == true, self.min_precision
            )
        config = config.but(task=config.task.but(threshold=threshold))
        return config, metrics.all_scores(true, predicted, confidence, threshold)
