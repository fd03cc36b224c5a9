"""A model in memory, whichever format it came from."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from plmforge.nn.config import NetworkConfig, Rows
from plmforge.support.errors import InputError, listing
from plmforge.support.values import Value
from plmforge.text.columns import Columns
from plmforge.text.tokenizer import Tokenizer
from plmforge.text.windows import Text, Windows, tokenize

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 1


class ClassificationConfig(Value):
    kind: Literal["classification"] = "classification"
    labels: tuple[str, ...]
    temperature: Annotated[float, Field(gt=0)] = 1.0
    threshold: float | None = None
    """A text whose best score is lower gets no label."""
    columns: Columns | None = None
    """The columns that it was trained on."""


class ModelConfig(Value):
    format_version: int = FORMAT_VERSION
    family: str
    """The transformers architecture that it exports to."""
    network: NetworkConfig
    window: Rows
    max_length: Rows | None = None
    sentence_encoder: bool = False
    """Whether its pooling was trained to give sentence vectors."""
    unit_vectors: bool = False
    special_tokens: dict[str, str] = Field(default_factory=dict)
    task: ClassificationConfig | None = None

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.window > self.network.encoder.max_tokens:
            raise ValueError(f"the window can be {self.network.encoder.max_tokens} tokens at most")
        head = self.network.head
        if (head and head.outputs) != (self.task and len(self.task.labels)):
            raise ValueError("the head needs one output for each label")
        return self


class Origin(Value):
    """The published model that the weights descend from."""

    name: str
    commit: str | None = None
    licence: str | None = None


@dataclass
class Checkpoint:
    config: ModelConfig
    weights: dict[str, "Tensor"]
    tokenizer: Tokenizer
    origin: Origin | None
    """A model that was trained from scratch has none."""
    record: dict[str, Any] = field(default_factory=dict)
    """The settings and scores of the run that made it."""
    private: dict[str, "Tensor"] = field(default_factory=dict)
    """What it remembers of its training, for further training. Never exported."""
    spare: dict[str, "Tensor"] = field(default_factory=dict)
    """Tensors of a published model that we do not run, under their published names."""
    published_config: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.origin.name if self.origin else "The model"

    @property
    def mask_id(self) -> int:
        found = self.tokenizer.find(self.config.special_tokens.get("mask_token", "[MASK]"))
        if found is None:
            raise InputError("The vocabulary has no mask token, such as [MASK] or <mask>.")
        return found

    def fingerprint(self) -> str:
        digest = hashlib.sha256((self.config.model_dump_json() + self.tokenizer.to_json()).encode())
        for name in sorted(self.weights):
            digest.update(self.weights[name].float().contiguous().cpu().numpy().data)
        return digest.hexdigest()

    def tokenize(self, texts: Iterable[Text], max_length: int | None = None) -> Windows:
        config = self.config
        windows = tokenize(self.tokenizer, texts, config.window, max_length or config.max_length)
        embedding = config.network.encoder.embedding
        if windows.ids.max(initial=0) >= embedding.vocabulary:
            raise InputError(
                f"{self.name} has {embedding.vocabulary:,} embeddings, but its tokenizer "
                f"gave id {windows.ids.max():,}. The two belong to different models."
            )
        windows.segments.clip(max=embedding.features.get("segment", 1) - 1, out=windows.segments)
        return windows


def check_weights(
    wanted: Mapping[str, tuple[int, ...]], found: Mapping[str, "Tensor"], source: object
) -> None:
    """Refuse tensors that are missing, left over or misshapen."""
    if missing := sorted(wanted.keys() - found.keys()):
        raise InputError(f"{source} lacks tensors that its config needs: {listing(missing, 3)}.")
    if extra := sorted(found.keys() - wanted.keys()):
        raise InputError(f"{source} has tensors that its config cannot place: {listing(extra, 3)}.")
    for name, shape in wanted.items():
        if found[name].shape != shape or not found[name].is_floating_point():
            raise InputError(
                f"{source}: tensor {name!r} is {found[name].dtype} {list(found[name].shape)}, "
                f"but its config needs floats {list(shape)}."
            )
