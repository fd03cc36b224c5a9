"""A differentiable search for a convolutional student, under a cost (Chen et al. 2020)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from plmforge.compression.techniques import Passed, Technique
from plmforge.nn.config import (
    FeedForwardConfig,
    LayerConfig,
    NetworkConfig,
    StencilConfig,
    TransformerConfig,
)
from plmforge.nn.layout import Ints, Layout
from plmforge.nn.network import Network
from plmforge.nn.rows import narrowed
from plmforge.nn.slots import build
from plmforge.nn.weights import randomise

MIXERS = [
    *(StencilConfig(kind="convolution", size=s, dilation=d) for d in (1, 2) for s in (3, 5, 7)),
    StencilConfig(kind="mean", size=3),
    StencilConfig(kind="max", size=3),
]
COST_WEIGHT = 0.3
# The preferences must settle within a stage, at the rate of the weights.
PACE = 10.0


class Choice(nn.Module):
    """A layer of each kind, and perhaps none. A pass runs one, drawn by Gumbel-softmax."""

    def __init__(self, model: TransformerConfig, optional: bool) -> None:
        super().__init__()
        feed_forward = FeedForwardConfig(width=model.width)
        self.configs = [LayerConfig(mixer=mixer, feed_forward=feed_forward) for mixer in MIXERS]
        self.options = nn.ModuleList(build(config, model) for config in self.configs)
        randomise(self.options)
        sizes = [sum(weight.numel() for weight in option.parameters()) for option in self.options]
        self.costs = torch.tensor(sizes + [0] * optional) / max(sizes)
        self.preferences = nn.Parameter(torch.zeros(len(self.costs)))
        self.temperature = 1.0

    @property
    def best(self) -> int:
        return int(self.preferences.argmax())

    def forward(self, x: Tensor, layout: Layout, tokens: Ints | None) -> tuple[Tensor, Layout]:
        gates = functional.gumbel_softmax(PACE * self.preferences, self.temperature, hard=True)
        index = int(gates.argmax()) if self.training else self.best
        before, shorter = narrowed(x, layout, tokens)
        if index == len(self.options):
            return before, shorter
        after, shorter = self.options[index](x, layout, tokens)
        return (before + gates[index] * (after - before) if self.training else after), shorter


class Search(Technique):
    def __init__(self, network: Network) -> None:
        super().__init__()
        encoder, device = network.encoder, next(network.parameters()).device
        self.choices = [
            Choice(encoder.config, depth > 0).to(device) for depth in range(encoder.depth)
        ]
        encoder.layers = nn.ModuleList(self.choices)

    def adjust(self, done: float) -> None:
        for choice in self.choices:
            choice.temperature = 1 - 0.8 * min(done, 1)

    def loss_sum(self, network: Network, passed: Passed) -> Tensor:
        costs = [
            (PACE * c.preferences).softmax(0) @ c.costs.to(c.preferences) for c in self.choices
        ]
        return COST_WEIGHT * torch.stack(costs).mean() * len(passed.pack.owners)

    def finish(self, network: Network) -> NetworkConfig:
        chosen = [choice for choice in self.choices if choice.best < len(choice.options)]
        network.encoder.layers = nn.ModuleList(choice.options[choice.best] for choice in chosen)
        layers, order = tuple(c.configs[c.best] for c in chosen), tuple(range(len(chosen)))
        return network.config.but(encoder=network.config.encoder.but(layers=layers, order=order))
