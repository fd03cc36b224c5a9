"""The parts from which a transformer is assembled, each built from its own config."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from plmforge.nn import config as configs
from plmforge.nn.blocks import attend
from plmforge.nn.config import TransformerConfig
from plmforge.nn.kernels import Linear, dropout
from plmforge.nn.layout import Ints, Layout
from plmforge.support.values import Value

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
    "tanh": torch.tanh,
}


class Table(nn.Module):
    """An embedding table. The optimiser sets `sparse` if it can update single rows."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width))
        self.sparse = False

    def forward(self, rows: Ints) -> Tensor:
        indices = torch.as_tensor(rows, device=self.weight.device)
        return functional.embedding(indices, self.weight, sparse=self.sparse)


class LearnedPositions(Table):
    def __init__(self, config: configs.LearnedPositionsConfig, width: int) -> None:
        super().__init__(config.rows, width)
        self.offset = config.offset

    def forward(self, rows: Ints) -> Tensor:
        return super().forward(rows + self.offset)


class Norm(nn.LayerNorm):
    def __init__(self, config: configs.NormConfig, width: int) -> None:
        super().__init__(width, config.eps)


class Embedding(nn.Module):
    """Token ids `[total]` to `[total, width]`."""

    def __init__(self, config: configs.EmbeddingConfig, model: TransformerConfig) -> None:
        super().__init__()
        self.tokens = Table(config.vocabulary, config.width)
        self.positions = build(config.positions, config.width)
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
        x = self.norm(x + self.positions(layout.positions))
        embedded: Tensor = self.projection(dropout(x, self.rate * self.training))
        return embedded


class Attention(nn.Module):
    """Rows of `x` attend to rows of `source` in the same sequence (Vaswani et al. 2017)."""

    def __init__(self, config: configs.AttentionConfig, model: TransformerConfig) -> None:
        super().__init__()
        inner = config.heads * config.head_width
        self.query = Linear(model.width, inner)
        self.key = Linear(model.width, inner)
        self.value = Linear(model.width, inner)
        self.output = Linear(inner, model.width)
        self.heads, self.rate = config.heads, config.dropout

    def forward(self, x: Tensor, queries: Layout, source: Tensor, keys: Layout) -> Tensor:
        query, key, value = (
            projected.unflatten(1, (self.heads, -1))
            for projected in (self.query(x), self.key(source), self.value(source))
        )
        mixed = attend(query, key, value, queries, keys, self.rate * self.training)
        output: Tensor = self.output(mixed)
        return output


class FeedForward(nn.Module):
    def __init__(self, config: configs.FeedForwardConfig, model: TransformerConfig) -> None:
        super().__init__()
        self.up = Linear(model.width, config.width)
        self.down = Linear(config.width, model.width)
        self.activation = ACTIVATIONS[config.activation]

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down(self.activation(self.up(x)))
        return output


class PostNormLayer(nn.Module):
    """A norm follows each residual sum, as in BERT."""

    def __init__(self, config: configs.LayerConfig, model: TransformerConfig) -> None:
        super().__init__()
        self.mixer = build(config.mixer, model)
        self.mixer_norm = build(model.norm, model.width)
        self.feed_forward = build(config.feed_forward, model)
        self.feed_forward_norm = build(model.norm, model.width)
        self.rate = model.dropout

    def forward(self, source: Tensor, layout: Layout, tokens: Ints | None) -> tuple[Tensor, Layout]:
        """Compute only `tokens` if they are given, and return their shorter layout."""
        x, queries = source, layout
        if tokens is not None:
            x = source.index_select(0, torch.as_tensor(tokens, device=source.device))
            queries = layout.select(tokens)
        rate = self.rate * self.training
        x = self.mixer_norm(dropout(self.mixer(x, queries, source, layout), rate, plus=x))
        return self.feed_forward_norm(dropout(self.feed_forward(x), rate, plus=x)), queries


SLOTS: dict[type[Value], Callable[[Any, Any], nn.Module]] = {
    configs.EmbeddingConfig: Embedding,
    configs.LearnedPositionsConfig: LearnedPositions,
    configs.AttentionConfig: Attention,
    configs.FeedForwardConfig: FeedForward,
    configs.NormConfig: Norm,
    configs.LayerConfig: PostNormLayer,
}


def build(config: Value, surroundings: TransformerConfig | int) -> nn.Module:
    return SLOTS[type(config)](config, surroundings)
