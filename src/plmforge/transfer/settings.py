"""The settings of each way to transfer. One that is unset is off."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from plmforge.nn.config import Width
from plmforge.objectives.matching import Weight
from plmforge.support.values import Value
from plmforge.training.settings import Positive, Share

Few = Annotated[int, Field(ge=1, le=100)]


class Features(Value):
    layer: Annotated[int, Field(ge=1)] | None = None
    """The depth that the head reads. By default it learns a mix of all."""


class Adapters(Value):
    width: Width = 32


class Lora(Value):
    rank: Width = 8
    alpha: Positive = 16
    matrices: Literal["query_value", "all"] = "query_value"


class Prompt(Value):
    length: Few = 10


class Cloze(Value):
    template: str | None = None
    """What follows the text, with one [MASK]. By default, the best of a few on the dev split."""
    demonstrations: bool = True


class FreeLB(Value):
    """Sizes are the norm of all that is added to a window's token embeddings."""

    steps: Few = 2
    step_size: Positive = 0.1
    bound: Positive = 0.3


class Smoothness(Value):
    """Sizes are shares of the embeddings' root mean square."""

    weight: Weight = 0.5
    noise: Positive = 0.02
    step_size: Positive = 0.2
    normalised: bool = False
    """Whether the embeddings are perturbed after their norm."""


class Average(Value):
    """A running average of the weights, from whose answers the model is kept from straying."""

    weight: Weight = 0.5
    memory: Share = 0.9
    kept: bool = False
    """Whether the average is the result. Logits are then compared, and not probabilities."""


class Teachers(Value):
    count: Few = 1
    annealed: bool = False
    """Whether the target moves from the teachers to the labels. Otherwise it is half of each."""


class PseudoLabels(Value):
    rounds: Few = 2


class Clusters(Value):
    size: Width | None = None
    """Labels in a cluster, on average. By default, the square root of their number."""


class Several(Value):
    """Each file is a task of its own."""

    sampling: Literal["size", "turns"] = "size"
    choose: bool = False
    """Whether to keep only those that help the first."""
    refine: bool = False
    """Whether to end on the first task alone."""


class Transfer(Value):
    pace: Positive = 1
    """A factor on the default rate."""
    new_head: bool = False
    """Whether the base model's head is dropped, even if it suits the task."""
    features: Features | None = None
    adapters: Adapters | None = None
    lora: Lora | None = None
    prompt: Prompt | None = None
    cloze: Cloze | None = None
    freelb: FreeLB | None = None
    smoothness: Smoothness | None = None
    average: Average | None = None
    teachers: Teachers | None = None
    pseudo_labels: PseudoLabels | None = None
    clusters: Clusters | None = None
    several: Several | None = None

    @model_validator(mode="after")
    def _methods_combine(self) -> Self:
        if self.features and (self.freelb or self.smoothness or self.cloze):
            raise ValueError("frozen features leave nothing for that method to train")
        if self.several and (self.features or self.cloze or self.pseudo_labels):
            raise ValueError("several tasks do not combine with features, lm-bff or pseudo-labels")
        if self.prompt and self.cloze:
            raise ValueError("choose one of prompt-tuning and lm-bff")
        return self

    @property
    def freezes(self) -> bool:
        return bool(self.features or self.adapters or self.lora or self.prompt)
