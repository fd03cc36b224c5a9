"""The shape of a network. Each slot has a `kind`, so a new idea is one more class.

The upper limits are far above any published model, and refuse a damaged config at once.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from plmforge.support.values import Value

MAX_DEPTH = 1000

Width = Annotated[int, Field(ge=1, le=2**18)]
Rows = Annotated[int, Field(ge=1, le=2**24)]
Depth = Annotated[int, Field(ge=1, le=MAX_DEPTH)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Activation = Literal["gelu", "gelu_tanh", "relu", "silu", "tanh", "linear"]
Pooling = Literal["first", "mean", "max", "none"]
"""With `none`, each token keeps its own vector."""


class LearnedPositionsConfig(Value):
    kind: Literal["learned"] = "learned"
    rows: Rows
    offset: Annotated[int, Field(ge=0)] = 0
    """RoBERTa numbers its first token one past the padding id."""


class NoPositionsConfig(Value):
    """The embedding carries no position, because the attention does."""

    kind: Literal["none"] = "none"
    rows: Rows
    offset: Literal[0] = 0


class RotaryConfig(Value):
    kind: Literal["rotary"] = "rotary"
    base: Annotated[float, Field(gt=1)]


class EmbeddingConfig(Value):
    kind: Literal["lookup"] = "lookup"
    vocabulary: Rows
    width: Width
    positions: LearnedPositionsConfig | NoPositionsConfig
    features: dict[str, Rows] = Field(default_factory=dict)
    """Table sizes of the named per-token inputs, such as `segment`."""
    projected: bool = False
    """Factorised embeddings (Lan et al. 2020) are projected to the layers' width."""


class AttentionConfig(Value):
    kind: Literal["attention"] = "attention"
    heads: Width
    head_width: Width
    dropout: Rate = 0
    bias: bool = True
    positions: RotaryConfig | None = None
    radius: Annotated[int, Field(ge=0)] | None = None
    """A local layer sees only this many tokens to each side."""
    rank: Width | None = None
    """Each matrix is the product of two thin ones."""

    @model_validator(mode="after")
    def _heads_can_rotate(self) -> Self:
        if self.positions and self.head_width % 2:
            raise ValueError("rotary positions need heads of even width")
        return self


class StencilConfig(Value):
    """Mixes each token with a few fixed neighbours."""

    kind: Literal["convolution", "mean", "max"]
    size: Annotated[int, Field(ge=1, le=63)]
    dilation: Annotated[int, Field(ge=1, le=1024)] = 1
    dropout: Rate = 0


class FeedForwardConfig(Value):
    kind: Literal["dense"] = "dense"
    width: Width
    activation: Activation = "gelu"
    bias: bool = True
    rank: Width | None = None


class GatedFeedForwardConfig(FeedForwardConfig):
    kind: Literal["gated"] = "gated"  # type: ignore[assignment]


class LayerConfig(Value):
    kind: Literal["post_norm"] = "post_norm"
    mixer: AttentionConfig | StencilConfig
    feed_forward: FeedForwardConfig | GatedFeedForwardConfig
    adapter: Width | None = None
    """The width of a bottleneck at the end of each branch (Houlsby et al. 2019)."""

    @property
    def attention(self) -> AttentionConfig:
        """For code that has checked `is_plain`."""
        assert isinstance(self.mixer, AttentionConfig)
        return self.mixer


class PreNormLayerConfig(LayerConfig):
    kind: Literal["pre_norm"] = "pre_norm"  # type: ignore[assignment]
    mixer_norm: bool = True
    """A first layer can do without, since the embedding ends in a norm."""


class NormConfig(Value):
    kind: Literal["layer_norm"] = "layer_norm"
    eps: Annotated[float, Field(gt=0, lt=1)] = 1e-12
    bias: bool = True


class TransformerConfig(Value):
    width: Width
    embedding: EmbeddingConfig
    layers: Annotated[
        tuple[LayerConfig | PreNormLayerConfig, ...], Field(min_length=1, max_length=MAX_DEPTH)
    ]
    order: Annotated[tuple[int, ...], Field(min_length=1, max_length=MAX_DEPTH)]
    """The layer that runs at each depth. A repeated index shares its weights."""
    shared: Literal["mixer", "feed_forward"] | None = None
    """A part that every layer takes from the first."""
    norm: NormConfig = NormConfig()
    final_norm: bool = False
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

    @property
    def is_plain(self) -> bool:
        """Whether each layer has attention, and whole matrices."""
        return all(
            layer.mixer.kind == "attention" and not (layer.mixer.rank or layer.feed_forward.rank)
            for layer in self.layers
        )

    def with_dropout(self, rate: float) -> Self:
        layers = (layer.but(mixer=layer.mixer.but(dropout=rate)) for layer in self.layers)
        return self.but(dropout=rate, layers=tuple(layers))


class HeadConfig(Value):
    outputs: Rows
    hidden: Activation | None = None
    """Published heads have a dense layer with this activation. Ours has a norm in its place."""
    bias: bool = True
    """Of the dense layer."""
    norm: NormConfig | None = None
    """It follows the activation."""
    normed: bool = True
    """Whether a head without a dense layer has our norm. Most heads for tokens have neither."""


class WordHeadConfig(Value):
    """Predicts a token of the vocabulary at any position."""

    activation: Activation = "gelu"
    bias: bool = True
    """Of the dense layer."""
    output_bias: bool = True
    tied: bool = True
    """Whether the output matrix is the embedding table."""


class ExitsConfig(Value):
    """A text leaves at the first of these depths at which the head is sure (Xin et al. 2020)."""

    depths: tuple[Depth, ...]
    sureness: Annotated[float, Field(ge=0, le=1)]


class NetworkConfig(Value):
    encoder: TransformerConfig
    pooling: Pooling = "mean"
    read_at: int = 0
    """The token that `first` reads. A negative place counts from the end."""
    mix: tuple[float, ...] = ()
    """The share of each depth, from the embedding on, in what is pooled (Peters et al. 2018)."""
    head: HeadConfig | None = None
    words: WordHeadConfig | None = None
    heads: dict[str, HeadConfig] = Field(default_factory=dict)
    """The other heads: of pre-training, or of a model with several tasks."""
    exits: ExitsConfig | None = None
    survivors: tuple[Annotated[float, Field(gt=0, le=1)], ...] = ()
    """The share of a text's remaining tokens that go on after each layer (Goyal et al. 2020)."""

    @model_validator(mode="after")
    def _shortcuts_fit(self) -> Self:
        depth = len(self.encoder.order)
        if self.exits and not (self.head and max(self.exits.depths, default=depth) < depth):
            raise ValueError("exits need a head, and come before the last layer")
        if self.survivors and (len(self.survivors) >= depth or not self.encoder.is_plain):
            raise ValueError("tokens are dropped only between layers of attention")
        if self.mix and len(self.mix) != depth + 1:
            raise ValueError("the mix needs a share for the embedding and for each layer")
        return self
