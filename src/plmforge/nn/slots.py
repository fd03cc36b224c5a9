"""The parts from which a transformer is assembled, each built from its own config."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from plmforge.nn import config as configs
from plmforge.nn.blocks import attend
from plmforge.nn.config import TransformerConfig
from plmforge.nn.kernels import Linear, dropout, matrix
from plmforge.nn.layout import Ints, Layout
from plmforge.nn.rotary import Rotary
from plmforge.nn.rows import lookup, narrowed, neighbours
from plmforge.support.values import Value

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
    "tanh": torch.tanh,
    "linear": lambda x: x,
}


class Table(nn.Module):
    """An embedding table. The optimiser sets `sparse` if it can update single rows."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width))
        self.sparse = False

    def forward(self, rows: Ints) -> Tensor:
        return lookup(rows, self.weight, self.sparse)


class LearnedPositions(Table):
    def __init__(self, config: configs.LearnedPositionsConfig, width: int) -> None:
        super().__init__(config.rows, width)
        self.offset = config.offset

    def forward(self, rows: Ints) -> Tensor:
        return super().forward(rows + self.offset)


class Norm(nn.LayerNorm):
    def __init__(self, config: configs.NormConfig, width: int) -> None:
        super().__init__(width, config.eps, bias=config.bias)


class Embedding(nn.Module):
    """Token ids `[total]` to `[total, width]`."""

    def __init__(self, config: configs.EmbeddingConfig, model: TransformerConfig) -> None:
        super().__init__()
        self.tokens = Table(config.vocabulary, config.width)
        absolute = config.positions.kind != "none"
        self.positions = build(config.positions, config.width) if absolute else None
        self.features = nn.ModuleDict(
            {name: Table(rows, config.width) for name, rows in config.features.items()}
        )
        self.norm = build(model.norm, config.width)
        self.projection = Linear(config.width, model.width) if config.projected else nn.Identity()
        self.rate = model.dropout

    def forward(self, ids: Ints, layout: Layout) -> Tensor:
        x = self.tokens(ids)
        for name, table in self.features.items():
            x = x + table(layout.features[name])
        x = self.norm(x + self.positions(layout.positions) if self.positions else x)
        embedded: Tensor = self.projection(dropout(x, self.rate * self.training))
        return embedded


class Attention(nn.Module):
    """Rows of `x` attend to rows of `source` in the same sequence (Vaswani et al. 2017)."""

    def __init__(self, config: configs.AttentionConfig, model: TransformerConfig) -> None:
        super().__init__()
        inner = config.heads * config.head_width
        self.query = matrix(model.width, inner, config.bias, config.rank)
        self.key = matrix(model.width, inner, config.bias, config.rank)
        self.value = matrix(model.width, inner, config.bias, config.rank)
        self.output = matrix(inner, model.width, config.bias, config.rank)
        self.positions = config.positions and build(config.positions, config.head_width)
        self.heads, self.rate, self.radius = config.heads, config.dropout, config.radius

    def forward(self, x: Tensor, queries: Layout, source: Tensor, keys: Layout) -> Tensor:
        query, key, value = (
            projected.unflatten(1, (self.heads, -1))
            for projected in (self.query(x), self.key(source), self.value(source))
        )
        if self.positions:
            query, key = self.positions(query, queries), self.positions(key, keys)
        if keys.trace:
            keys.trace.attention.append((query, key, value))
        mixed = attend(query, key, value, queries, keys, self.rate * self.training, self.radius)
        output: Tensor = self.output(mixed)
        return output


class Stencil(nn.Module):
    """A convolution along the sequence, or the mean or the maximum of a token's neighbours."""

    def __init__(self, config: configs.StencilConfig, model: TransformerConfig) -> None:
        super().__init__()
        self.kind = config.kind
        self.offsets = [(step - config.size // 2) * config.dilation for step in range(config.size)]
        if self.kind == "convolution":
            self.output = Linear(config.size * model.width, model.width)

    def forward(self, x: Tensor, queries: Layout, source: Tensor, keys: Layout) -> Tensor:
        around = [neighbours(source, keys, queries, offset) for offset in self.offsets]
        if self.kind == "convolution":
            return functional.relu(self.output(torch.cat(around, 1)))
        if self.kind == "max":
            return reduce(torch.maximum, around)
        return reduce(torch.add, around) * (1 / len(around))


class FeedForward(nn.Module):
    def __init__(self, config: configs.FeedForwardConfig, model: TransformerConfig) -> None:
        super().__init__()
        self.up = matrix(model.width, config.width, config.bias, config.rank)
        self.down = matrix(config.width, model.width, config.bias, config.rank)
        self.activation = ACTIVATIONS[config.activation]

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down(self.activation(self.up(x)))
        return output


class GatedFeedForward(FeedForward):
    """The second half of the projection gates the first (Shazeer 2020)."""

    def __init__(self, config: configs.GatedFeedForwardConfig, model: TransformerConfig) -> None:
        super().__init__(config, model)
        self.up = matrix(model.width, 2 * config.width, config.bias, config.rank)

    def forward(self, x: Tensor) -> Tensor:
        signal, gate = self.up(x).chunk(2, dim=1)
        output: Tensor = self.down(self.activation(signal) * gate)
        return output


class Adapter(FeedForward):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class PostNormLayer(nn.Module):
    """A norm follows each residual sum, as in BERT."""

    def __init__(self, config: configs.LayerConfig, model: TransformerConfig) -> None:
        super().__init__()
        self.mixer = build(config.mixer, model)
        self.mixer_norm = build(model.norm, model.width)
        self.feed_forward = build(config.feed_forward, model)
        self.feed_forward_norm = build(model.norm, model.width)
        self.mixer_adapter, self.feed_forward_adapter = (
            Adapter(configs.FeedForwardConfig(width=config.adapter), model)
            if config.adapter
            else nn.Identity()
            for _ in range(2)
        )
        self.rate = model.dropout

    def forward(self, source: Tensor, layout: Layout, tokens: Ints | None) -> tuple[Tensor, Layout]:
        """Compute only `tokens` if they are given, and return their shorter layout."""
        x, queries = narrowed(source, layout, tokens)
        rate = self.rate * self.training
        mixed = self.mixer_adapter(self.mixer(x, queries, source, layout))
        x = self.mixer_norm(dropout(mixed, rate, plus=x))
        fed = self.feed_forward_adapter(self.feed_forward(x))
        return self.feed_forward_norm(dropout(fed, rate, plus=x)), queries


class PreNormLayer(PostNormLayer):
    """A norm opens each branch, and the residual stream is left alone (Xiong et al. 2020)."""

    def __init__(self, config: configs.PreNormLayerConfig, model: TransformerConfig) -> None:
        super().__init__(config, model)
        if not config.mixer_norm:
            self.mixer_norm = nn.Identity()

    def forward(self, source: Tensor, layout: Layout, tokens: Ints | None) -> tuple[Tensor, Layout]:
        x, queries = narrowed(source, layout, tokens)
        normed, rate = self.mixer_norm(source), self.rate * self.training
        asking = normed if tokens is None else self.mixer_norm(x)
        x = dropout(self.mixer_adapter(self.mixer(asking, queries, normed, layout)), rate, plus=x)
        fed = self.feed_forward_adapter(self.feed_forward(self.feed_forward_norm(x)))
        return dropout(fed, rate, plus=x), queries


SLOTS: dict[type[Value], Callable[[Any, Any], nn.Module]] = {
    configs.LearnedPositionsConfig: LearnedPositions,
    configs.AttentionConfig: Attention,
    configs.StencilConfig: Stencil,
    configs.FeedForwardConfig: FeedForward,
    configs.GatedFeedForwardConfig: GatedFeedForward,
    configs.RotaryConfig: Rotary,
    configs.NormConfig: Norm,
    configs.LayerConfig: PostNormLayer,
    configs.PreNormLayerConfig: PreNormLayer,
}


def build(config: Value, surroundings: TransformerConfig | int) -> nn.Module:
    return SLOTS[type(config)](config, surroundings)
