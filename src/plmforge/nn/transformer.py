"""A stack of layers over packed tokens."""

from collections.abc import Sequence

from torch import Tensor, nn

from plmforge.nn.config import TransformerConfig
from plmforge.nn.layout import Ints, Layout
from plmforge.nn.rows import filled, real_rows
from plmforge.nn.slots import Embedding, build


class Transformer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = Embedding(config.embedding, config)
        self.layers = nn.ModuleList(build(layer, config) for layer in config.layers)
        if config.shared:
            for layer in self.layers[1:]:
                # Left unregistered, so that the part's weights have one name.
                delattr(layer, config.shared)
                vars(layer)[config.shared] = getattr(self.layers[0], config.shared)
        self.norm = build(config.norm, config.width) if config.final_norm else None
        self.depth = len(config.order)
        """The layers that run. A model that is still being stacked runs only its first few."""

    def forward(
        self, ids: Ints, layout: Layout, tokens: Ints | None = None, depths: Sequence[int] = (-1,)
    ) -> list[Tensor]:
        """Return `[tokens, width]` at each depth: 0 is the embedding, and -1 the last layer.

        `tokens` are the rows that the caller will read, in rising order; by default, all. No
        layer past the deepest one is run, and that one is run for these rows alone.
        """
        depths = [range(self.depth + 1)[depth] for depth in depths]
        deepest = max(depths)
        x, layout = self.begin(ids, layout)
        states = {}
        for depth in range(deepest + 1):
            narrows = 0 < depth == deepest and tokens is not None and not layout.trace
            if depth:
                x, layout = self.advance(depth, x, layout, tokens if narrows else None)
            if depth in depths:
                states[depth] = real_rows(x, layout) if narrows or tokens is None else x[tokens]
        if deepest == self.depth:
            states[deepest] = self.finish(states[deepest])
        return [states[depth] for depth in depths]

    def begin(self, ids: Ints, layout: Layout) -> tuple[Tensor, Layout]:
        x, layout = filled(
            self.embedding(ids, layout), layout, next(self.layers.parameters()).dtype
        )
        return _recorded(x, layout)

    def advance(
        self, depth: int, x: Tensor, layout: Layout, tokens: Ints | None = None
    ) -> tuple[Tensor, Layout]:
        """The layer that gives the states at `depth`."""
        return _recorded(*self.layers[self.config.order[depth - 1]](x, layout, tokens))

    def finish(self, x: Tensor) -> Tensor:
        finished: Tensor = self.norm(x.float()) if self.norm else x
        return finished


def _recorded(x: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
    if layout.trace:
        layout.trace.states.append(real_rows(x, layout))
    return x, layout
