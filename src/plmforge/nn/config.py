"""The shape of a network. Each slot has a `kind`, so a new idea is one more class.

The upper limits are far above any published model, and refuse a damaged config at once.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from plmforge.support.values import Value

MAX_DEPTH = 1000

Width = Annotated[int, Field(ge=1, le=2**18)]
Rows = Annotated[int, Field(ge=1, le=2**24)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Activation = Literal["gelu", "gelu_tanh", "relu", "silu", "tanh"]
Pooling = Literal["first", "mean", "max"]


class LearnedPositionsConfig(Value):
    kind: Literal["learned"] = "learned"
    rows: Rows
    offset: Annotated[int, Field(ge=0)] = 0
    """RoBERTa numbers its first token one past the padding id."""


class EmbeddingConfig(Value):
    kind: Literal["lookup"] = "lookup"
    vocabulary: Rows
    width: Width
    positions: LearnedPositionsConfig
    features: dict[str, Rows] = Field(default_factory=dict)
    """Table sizes of the named per-token inputs, such as `segment`."""
    projected: bool = False
    """Factorised embeddings (Lan et al. 2020) are projected to the layers' width."""


class AttentionConfig(Value):
    kind: Literal["attention"] = "attention"
    heads: Width
    head_width: Width
    dropout: Rate = 0


class FeedForwardConfig(Value):
    kind: Literal["dense"] = "dense"
    width: Width
    activation: Activation = "gelu"


class LayerConfig(Value):
    kind: Literal["post_norm"] = "post_norm"
    mixer: AttentionConfig
    feed_forward: FeedForwardConfig


class NormConfig(Value):
    kind: Literal["layer_norm"] = "layer_norm"
    eps: Annotated[float, Field(gt=0, lt=1)] = 1e-12


class TransformerConfig(Value):
    width: Width
    embedding: EmbeddingConfig
    layers: Annotated[tuple[LayerConfig, ...], Field(min_length=1, max_length=MAX_DEPTH)]
    order: Annotated[tuple[int, ...], Field(min_length=1, max_length=MAX_DEPTH)]
    """The layer that runs at each depth. A repeated index shares its weights."""
    norm: NormConfig = NormConfig()
    dropout: Rate = 0

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if set(self.order) != set(range(len(self.layers))):
            raise ValueError("the order must use each layer, and no others")
        if not self.embedding.projected and self.embedding.width != self.width:
            raise ValueError("embeddings of another width must be projected")
        if self.max_tokens < 1:
            raise ValueError("the position offset leaves no positions")
        return self

    @property
    def max_tokens(self) -> int:
        return self.embedding.positions.rows - self.embedding.positions.offset

    def with_dropout(self, rate: float) -> Self:
        layers = (layer.but(mixer=layer.mixer.but(dropout=rate)) for layer in self.layers)
        return self.but(dropout=rate, layers=tuple(layers))


class HeadConfig(Value):
    outputs: Rows
    hidden: Activation | None = None
    """Published heads have a dense layer with this activation. Ours has a norm in its place."""


class NetworkConfig(Value):
    encoder: TransformerConfig
    pooling: Pooling = "mean"
    head: HeadConfig | None = None
