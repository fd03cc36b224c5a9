"""The settings of compression. A method is a value of them."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from plmforge.nn.config import Depth, Rows, Width
from plmforge.objectives.matching import Matching, Weight
from plmforge.support.values import Value
from plmforge.training.settings import EpochSettings, Positive

Part = Annotated[float, Field(gt=0, le=1)]


class Shape(Value):
    """The student, beside the model that it starts from. It is never deeper or wider."""

    depth: Part = 1
    layers: Depth | None = None
    """A number, in place of the share `depth`."""
    takes: Literal["first", "spread"] = "first"
    """Which layers it keeps."""
    breadth: Part = 1
    width: Width | None = None
    """A number, in place of the share `breadth`."""
    heads: Width | None = None
    rank: Part | None = None
    """Matrices are factored to this share of the width."""
    survivors: Part | None = None
    """The share of a text's tokens that reach the last layer."""
    vocabulary: Rows | None = None


class Losses(Value):
    labels: Weight = 0
    outputs: Weight = 0
    """The divergence from the teacher's outputs."""
    temperature: Positive = 2
    vectors: Weight = 0
    """The squared error of the normalised vectors that the two heads read."""
    matched: Matching | None = None

    @model_validator(mode="after")
    def _teaches_something(self) -> Self:
        matches = self.matched and any(weight for _, weight in self.matched)
        if not (self.labels or self.outputs or self.vectors or matches):
            raise ValueError("give at least one loss a weight")
        return self


class Sparsity(Value):
    share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """Of the weights in the layers' matrices, which become zero."""
    rounds: Annotated[int, Field(ge=1, le=100)] = 3
    block: Width = 1
    """Weights go in squares of this side."""
    rewind: bool = False
    """After each round, the survivors return to their first values (Frankle and Carbin 2019)."""


class Compression(EpochSettings):
    max_drop: Annotated[float, Field(gt=0, le=100)] = 1.0
    """Points of the metric."""
    metric: str | None = None
    time: Positive = 300
    """Seconds for the whole job."""
    student: Shape = Shape()
    pretrained: bool = False
    """Whether a large model's student starts from a small published model."""
    speedups: tuple[Annotated[float, Field(ge=1, le=1000)], ...] = ()
    """The stages of structured pruning, each as the factor by which it cuts the work."""
    sparsity: Sparsity | None = None
    technique: (
        Literal["replacing", "search", "mixed_vocabulary", "squeezing", "rounding", "exits"] | None
    ) = None
    losses: Losses | None = None
    """Without them, nothing is trained."""
    opening: Losses | None = None
    """They take the place of `losses` for the first half of a stage."""
    copies: Annotated[int, Field(ge=0, le=1000)] = 0
    """The most augmented copies of each text."""
    fallback: bool = False
    """Whether the student may pass its unsure texts to the teacher."""

    epochs: Annotated[float, Field(gt=0, le=1e6)] = 5
    """The most in a stage."""
    batch_tokens: Annotated[int, Field(ge=1)] = 512
    batch_size: Annotated[int, Field(ge=1)] | None = None  # type: ignore[assignment]
    lr: Positive = 4e-4
    """For a student of a million products a token. It falls with the square root of that."""
    keep: Literal["best", "last"] = "last"
    evaluations: Annotated[int, Field(ge=1)] = 1
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.05
    beta2: Annotated[float, Field(ge=0, lt=1)] = 0.98

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        shape, mixed = self.student, self.technique == "mixed_vocabulary"
        if not self.losses and (
            shape != Shape() or self.speedups or self.sparsity or self.technique
        ):
            raise ValueError("a student that differs from its teacher needs losses")
        if (
            sum(
                map(
                    bool,
                    (self.speedups, self.sparsity, self.technique, shape.rank, shape.survivors),
                )
            )
            > 1
        ):
            raise ValueError("choose one of speedups, sparsity, technique, rank and survivors")
        if shape.vocabulary and self.fallback:
            raise ValueError("a student with a fallback must keep the teacher's vocabulary")
        if mixed and (self.copies or not shape.vocabulary):
            raise ValueError("mixed_vocabulary needs a student.vocabulary, and no copies")
        if self.matches and (self.technique or shape.survivors):
            raise ValueError("layers cannot be matched beside a technique or survivors")
        if self.technique == "replacing" and (shape.width or shape.breadth < 1):
            raise ValueError("replacing needs a student of the teacher's width")
        return self

    @property
    def traces(self) -> bool:
        """Whether a loss looks inside a pass. The student then learns from one window of a text."""
        return self.matches or self.technique in ("search", "mixed_vocabulary", "exits")

    @property
    def matches(self) -> bool:
        return any(losses and losses.matched for losses in (self.losses, self.opening))
