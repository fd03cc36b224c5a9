"""What the training loop needs from a task."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from plmforge.nn.layout import Ints


@dataclass(frozen=True)
class Term:
    """One named part of the loss. It adds `weight × loss sum / count` to the step's loss."""

    count: float
    weight: float = 1.0
    joint: bool = False
    """Whether it needs all of a step's rows at once."""


class Objective(Protocol):
    @property
    def sizes(self) -> Ints:
        """Tokens in each example."""

    def terms(self, rows: Ints) -> Mapping[str, Term]:
        """Known before any pass, so that micro-batches are normalised over their whole step."""

    def loss_sums(self, rows: Ints) -> Mapping[str, Tensor]: ...


@dataclass(frozen=True)
class Score:
    """A result on the dev split. The higher metric wins, and the lower loss breaks a near tie."""

    metric: float | None
    """Pre-training has none."""
    loss: float
    noise: float = 0.0
    """A difference in the metric that a few lucky rows could explain. Without a metric, the
    standard error of the loss."""
    terms: dict[str, float] = field(default_factory=dict)

    def beats(self, other: Score) -> bool:
        if (
            self.metric is None
            or other.metric is None
            or abs(self.metric - other.metric) <= self.noise
        ):
            return self.loss < other.loss
        return self.metric > other.metric
