"""A model in memory, whichever format it came from."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from plmforge.checkpoints.generation import Generation
from plmforge.nn.config import NetworkConfig, Pooling, Rows
from plmforge.support.errors import InputError, listing
from plmforge.support.values import Value
from plmforge.text.columns import Columns
from plmforge.text.task_columns import Kind
from plmforge.text.tokenizer import Tokenizer
from plmforge.text.windows import Text, Windows, tokenize

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 1


class TaskConfig(Value):
    kind: Kind = "classification"
    labels: tuple[str, ...] = ()
    """The classes, the labels or the tags."""
    temperature: Annotated[float, Field(gt=0)] = 1.0
    shifts: tuple[float, ...] = ()
    """The head's outputs are divided by `temperature`, and these are added."""
    threshold: float | None = None
    """A text whose best score is lower gets no label. For `qa` it is the least lead over none."""
    thresholds: tuple[float, ...] = ()
    """The score from which each label of `multilabel` is given."""
    least: Annotated[int, Field(ge=0)] = 0
    """The labels that `multilabel` always gives, or the sentences that `extract` does."""
    clusters: tuple[Annotated[int, Field(ge=0)], ...] = ()
    """Each label's cluster, which has an output of its own after those of the labels."""
    lenient: bool = False
    """Whether any sequence of tags may be decoded. A published head's scheme is not known."""
    columns: Columns | None = None
    """The columns that it was trained on."""

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if {len(self.thresholds), len(self.clusters)} - {0, len(self.labels)}:
            raise ValueError("thresholds and clusters need one value for each label")
        if len(self.shifts) not in (0, self.outputs):
            raise ValueError("the shifts need one value for each output")
        return self

    @property
    def outputs(self) -> int:
        if self.kind in ("classification", "multilabel", "ner"):
            return len(self.labels) + max(self.clusters, default=-1) + 1
        return {"qa": 2, "embedding": 0, "seq2seq": 0, "lm": 0}.get(self.kind, 1)

    @property
    def per_token(self) -> bool:
        return self.kind in ("ner", "qa", "extract")

    @property
    def squash(self) -> Literal["Softmax", "Sigmoid"] | None:
        """What turns a row of outputs into probabilities, if anything does."""
        if self.kind in ("classification", "ner"):
            return "Softmax"
        return "Sigmoid" if self.kind in ("multilabel", "extract") else None


class ModelConfig(Value):
    format_version: int = FORMAT_VERSION
    family: str
    """The transformers architecture that it exports to."""
    network: NetworkConfig
    window: Rows
    overlap: Annotated[int, Field(ge=0)] = 0
    """Tokens that a long text's windows share, so that none is read without its neighbours."""
    max_length: Rows | None = None
    sentence_encoder: bool = False
    """Whether its pooling was trained to give sentence vectors."""
    unit_vectors: bool = False
    special_tokens: dict[str, str] = Field(default_factory=dict)
    task: TaskConfig | None = None
    tasks: dict[str, TaskConfig] = Field(default_factory=dict)
    """In place of `task`, several. Each has the head of its name."""
    generation: Generation | None = None
    published: dict[str, Any] = Field(default_factory=dict)
    """For a generating family, its config in transformers."""

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.window > self.network.encoder.max_tokens:
            raise ValueError(f"the window can be {self.network.encoder.max_tokens} tokens at most")
        network = self.network
        named = [(network.heads.get(name), task) for name, task in self.tasks.items()]
        for head, task in [(network.head, self.task), *named]:
            if (head.outputs if head else 0) != (task.outputs if task else 0):
                raise ValueError("the head needs one output for each label")
        if (network.pooling == "none") != bool(self.tasks or (self.task and self.task.per_token)):
            raise ValueError("the pooling does not suit the task")
        if network.pooling == "none" and not (self.overlap or self.tasks):
            raise ValueError("a task on tokens needs windows that overlap")
        if own := self.generation:
            last = max(own.first or 0, *own.ends, *own.banned, 0)
            if not network.words or last >= network.encoder.embedding.vocabulary:
                raise ValueError("generation needs a head for words, which has all its tokens")
        return self

    @property
    def vector_pooling(self) -> Pooling:
        """That which gives its one vector for a text."""
        return "mean" if self.network.pooling == "none" else self.network.pooling


class Origin(Value):
    """The published model that the weights descend from."""

    name: str
    commit: str | None = None
    licence: str | None = None


@dataclass
class Checkpoint:
    config: ModelConfig
    weights: dict[str, Tensor]
    tokenizer: Tokenizer
    origin: Origin | None
    """A model that was trained from scratch has none."""
    record: dict[str, Any] = field(default_factory=dict)
    """The settings and scores of the run that made it."""
    private: dict[str, Tensor] = field(default_factory=dict)
    """What it remembers of its training, for further training. Never exported."""
    spare: dict[str, Tensor] = field(default_factory=dict)
    """Tensors of a published model that we do not run, under their published names."""
    published_config: dict[str, Any] = field(default_factory=dict)
    judged: dict[str, Any] = field(default_factory=dict)
    """Each task's answers on its held-out rows, for the report. Never saved."""
    cuts_start: bool = False
    """Whether `max_length` keeps the end of a text. Never saved."""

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

    def tokenize(
        self, texts: Iterable[Text], max_length: int | None = None, *, located: bool = False
    ) -> Windows:
        config = self.config
        limits = config.window, max_length or config.max_length, config.overlap
        if config.generation:  # Without special tokens, an empty text would have none at all.
            start = self.tokenizer.name(config.network.start)
            texts = (text if any(text) else (start,) for text in texts)
        windows = tokenize(
            self.tokenizer, texts, *limits, located=located, keep_end=self.cuts_start
        )
        embedding = config.network.encoder.embedding
        if windows.ids.max(initial=0) >= embedding.vocabulary:
            raise InputError(
                f"{self.name} has {embedding.vocabulary:,} embeddings, but its tokenizer "
                f"gave id {windows.ids.max():,}. The two belong to different models."
            )
        if config.task and config.task.kind == "extract" and len(windows):
            # Each sentence opens as the window does, and segments alternate (Liu 2019).
            opened = (windows.ids == windows.ids[0]).cumsum()
            within = opened - opened[windows.token_edges[:-1]].repeat(windows.lengths)
            windows.segments[(within > 0) & (within % 2 == 0)] = 1
        windows.segments.clip(max=embedding.features.get("segment", 1) - 1, out=windows.segments)
        return windows


def usual_overlap(task: TaskConfig, window: int) -> int:
    """An answer is longer than a name, and must lie whole in one window."""
    return max(1, window // (3 if task.kind == "qa" else 6)) if task.per_token else 0


def check_weights(
    wanted: Mapping[str, tuple[int, ...]], found: Mapping[str, Tensor], source: object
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
