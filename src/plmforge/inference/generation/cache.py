"""The keys and values of a batch's texts, allocated ahead, and the passes that fill them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from plmforge.inference.generation.engines import Engine, Logits
from plmforge.nn.config import NetworkConfig
from plmforge.nn.layout import Ints, Layout, members

# A pass holds the attention scores of all its tokens at once.
PASS_TOKENS = 512

Tokens = Sequence[int]


@dataclass
class _Part:
    own: Any
    memory: Any
    sizes: Ints


def token_bytes(config: NetworkConfig) -> int:
    attention = config.writer.layers[0].attention
    return (
        8
        * len(config.writer.order)
        * (attention.key_heads or attention.heads)
        * attention.head_width
    )


class Cache:
    """A row for each text that is being written."""

    def __init__(self, engine: Engine, config: NetworkConfig) -> None:
        self._engine, self._config = engine, config
        self._facts = np.zeros((4, 0), np.int64)
        self._own: Any = None
        self._memory: Any = None
        self._admitted = 0
        self._parts: dict[tuple[int, int], _Part] = {}

    def admit(
        self, prompts: Sequence[Tokens], rows: int, room: int, first: int = 0
    ) -> list[Tokens]:
        """Give each prompt a row, from `first` on. Returns what each is to be fed first.

        There will be `rows` at most, and each new one can take `room` more tokens.
        """
        config, sizes = self._config, np.array([*map(len, prompts)])
        openings = [[config.start] if config.decoder else prompt for prompt in prompts]
        self._facts = np.pad(self._facts[:, :first], ((0, 0), (0, rows - first)))
        self.filled, self._sizes, self._owners, ends = self._facts
        new = slice(first, first + len(prompts))
        self._sizes[new], ends[first:] = sizes, max(map(len, openings)) + room
        self._owners[new] = self._admitted + 1 + np.arange(len(prompts))
        self._admitted, self._parts = self._admitted + len(prompts), {}
        self._own = self._fitted(self._own, rows, int(ends.max()), self.filled[:first])
        if config.decoder:
            memory = self._fitted(self._memory, rows, int(self._sizes.max()), self._sizes[:first])
            for part in _groups(sizes.tolist()):
                layout = Layout.of(sizes[part])
                found = self._engine.recalled(np.concatenate(prompts[part]), layout)
                found = found.reshape(-1, *memory.shape[:2], *memory.shape[3::2])
                memory[:, :, first + part.start + layout.sequences, :, layout.positions] = found
            self._memory = memory
        return openings

    def _fitted(self, held: Any, rows: int, tokens: int, kept: Ints) -> Any:
        """Room for that much, and not far more. The first rows keep their `kept` tokens."""
        if held is not None and rows <= held.shape[2] and tokens <= held.shape[4] <= 2 * tokens:
            return held
        writer = self._config.writer
        attention, rows = writer.layers[0].attention, rows + len(kept)  # More may follow.
        heads = attention.key_heads or attention.heads
        fitted = self._engine.zeros(
            (len(writer.order), 2, rows, heads, tokens, attention.head_width)
        )
        for row, used in enumerate(kept.tolist()):
            fitted[:, :, row, :, :used] = held[:, :, row, :, :used]
        return fitted

    def open(
        self, texts: Sequence[Tokens], reads: Sequence[int], most: int = PASS_TOKENS, first: int = 0
    ) -> Iterator[Logits]:
        """Feed the first tokens of each row. Yields the scores after its last `reads` tokens."""
        for part in _groups([*map(len, texts)], most):
            row = first + part.start
            if len(text := texts[part.start]) <= most or not self._config.writer.causal:
                yield self.feed(texts[part], reads[part], row)
                continue
            for start in range(0, len(text), most):
                piece = text[start : start + most]
                read = min(len(piece), start + len(piece) - len(text) + reads[part.start])
                yield self.feed([piece], [max(1, read)], row)[: max(0, read)]

    def feed(self, texts: Sequence[Tokens], reads: Sequence[int], first: int = 0) -> Logits:
        """Several rows must all be empty, or all get one token."""
        rows, counts = slice(first, first + len(texts)), np.array([*map(len, texts)])
        layout = Layout(counts, members(self.filled[rows], counts))
        self.filled[rows] += counts
        if (key := (rows.start, rows.stop)) not in self._parts:
            memory = None if self._memory is None else self._memory[:, :, rows]
            self._parts = {key: _Part(self._own[:, :, rows], memory, self._sizes[rows])}
        read = members(counts.cumsum() - reads, np.array(reads))
        return self._engine.next(self._parts[key], np.concatenate(texts), layout, read)

    def branch(self, parents: Sequence[int]) -> list[int]:
        """Keep a row for each of `parents`, and no others. Returns the index that each row took.

        A row stays where it is if it can, so little is copied.
        """
        staying = {parent: i for i, parent in enumerate(parents) if parent < len(parents)}
        moving = iter(sorted(set(range(len(parents))) - set(staying.values())))
        order = [staying[row] if row in staying else next(moving) for row in range(len(parents))]
        # Only a row that has no child, or that is to be dropped, is written to.
        for row, source in ((r, parents[i]) for r, i in enumerate(order) if parents[i] != r):
            used = slice(self.filled[source])
            self._own[:, :, row, :, used] = self._own[:, :, source, :, used]
            if self._memory is not None and self._owners[row] != self._owners[source]:
                self._memory[:, :, row] = self._memory[:, :, source]
            self._facts[:, row] = self._facts[:, source]
        return order


def _groups(lengths: list[int], most: int = PASS_TOKENS) -> Iterator[slice]:
    """Runs that fit `most` tokens, when attention pads them to their longest."""
    start = longest = 0
    for index, length in enumerate(lengths):
        if index > start and max(longest, length) * (index - start + 1) > most:
            yield slice(start, index)
            start, longest = index, 0
        longest = max(longest, length)
    yield slice(start, len(lengths))
