"""Texts as flat arrays of tokens, in windows that fit the model."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from plmforge.support.errors import InputError
from plmforge.text.tokenizer import Piece, Tokenizer

Text = tuple[str, ...]
"""One text, or a pair."""

Ints = NDArray[np.int64]
Item = TypeVar("Item")


@dataclass(frozen=True)
class Windows:
    ids: NDArray[np.int32]
    segments: NDArray[np.int8]
    token_edges: NDArray[np.int64]
    """Window `w` holds the tokens from `token_edges[w]` up to `token_edges[w + 1]`."""
    window_edges: NDArray[np.int64]
    """Text `t` holds the windows from `window_edges[t]` up to `window_edges[t + 1]`."""
    sizes: NDArray[np.int64]
    """Tokens in each text."""

    def __len__(self) -> int:
        return len(self.sizes)

    @classmethod
    def of(
        cls, ids: NDArray[np.int32], segments: NDArray[np.int8], lengths: Ints, counts: Ints
    ) -> "Windows":
        """From the tokens in each window, and the windows in each text."""
        tokens_at, windows_at = (np.concatenate([[0], np.cumsum(n)]) for n in (lengths, counts))
        return cls(ids, segments, tokens_at, windows_at, np.diff(tokens_at[windows_at]))

    @cached_property
    def lengths(self) -> Ints:
        """Tokens in each window."""
        return np.diff(self.token_edges)

    def windows_of(self, rows: Ints) -> tuple[Ints, Ints]:
        """The windows of some texts, and the place in `rows` of each one's text."""
        counts = self.window_edges[rows + 1] - self.window_edges[rows]
        return members(self.window_edges[rows], counts), np.repeat(np.arange(len(rows)), counts)

    def tokens_of(self, windows: Ints) -> Ints:
        return members(self.token_edges[windows], self.lengths[windows])

    def of_windows(self, windows: Ints, counts: Ints) -> "Windows":
        """New texts of `counts` windows each."""
        tokens = self.tokens_of(windows)
        return Windows.of(self.ids[tokens], self.segments[tokens], self.lengths[windows], counts)

    def select(self, rows: Ints) -> "Windows":
        return self.of_windows(self.windows_of(rows)[0], np.diff(self.window_edges)[rows])

    @classmethod
    def joined(cls, parts: Sequence["Windows"]) -> "Windows":
        fields = ((p.ids, p.segments, p.lengths, np.diff(p.window_edges)) for p in parts)
        return cls.of(*map(np.concatenate, zip(*fields, strict=True)))


def members(starts: Ints, lengths: Ints) -> Ints:
    """The items of some ranges, one range after another."""
    shifts = starts - (np.cumsum(lengths) - lengths)
    return np.asarray(np.repeat(shifts, lengths) + np.arange(lengths.sum()))


def in_chunks(
    items: Iterable[tuple[Item, Text]], rows: int = 4096, characters: int = 2**20
) -> Iterator[tuple[list[Item], list[Text]]]:
    """Group texts, each with an item that travels beside it, into chunks of bounded size."""
    chunk: tuple[list[Item], list[Text]] = [], []
    size = 0
    for item, text in items:
        chunk[0].append(item)
        chunk[1].append(text)
        size += sum(map(len, text))
        if len(chunk[0]) == rows or size >= characters:
            yield chunk
            chunk, size = ([], []), 0
    if chunk[0]:
        yield chunk


def tokenize(
    tokenizer: Tokenizer, texts: Iterable[Text], window: int, max_length: int | None = None
) -> Windows:
    """Encode texts whole, or cut to `max_length`. Both limits count special tokens."""
    templates = {sides: tokenizer.template(sides) for sides in (1, 2)}
    specials = {sides: sum(len(p.ids or ()) for p in pieces) for sides, pieces in templates.items()}
    if min(window, max_length or window) < specials[2] + 2:
        raise InputError(f"The window and --max-length need at least {specials[2] + 2} tokens.")
    ids, segments = array("i"), bytearray()
    token_edges, window_edges = array("q", [0]), array("q", [0])
    for _, chunk in in_chunks(enumerate(texts)):
        encoded = iter(tokenizer.encode([side for text in chunk for side in text]))
        for text in chunk:
            sides = [next(encoded) for _ in text]
            if max_length:
                sides = _cut(sides, max_length - specials[len(text)])
            for parts in _split(sides, window - specials[len(text)]):
                for tokens, segment in _fill(templates[len(text)], parts):
                    ids.extend(tokens)
                    segments += bytes([segment]) * len(tokens)
                token_edges.append(len(ids))
            window_edges.append(len(token_edges) - 1)
    tokens_at, windows_at = np.asarray(token_edges), np.asarray(window_edges)
    sizes = np.diff(tokens_at[windows_at])
    return Windows(np.asarray(ids), np.frombuffer(segments, np.int8), tokens_at, windows_at, sizes)


def _fill(template: list[Piece], parts: list[list[int]]) -> list[tuple[Sequence[int], int]]:
    remaining = iter(parts)
    return [(piece.ids or next(remaining), piece.segment) for piece in template]


def _cut(sides: list[list[int]], room: int) -> list[list[int]]:
    """Keep the start of each side. The longer one gives way first."""
    if len(sides) == 1:
        return [sides[0][:room]]
    first, second = map(len, sides)
    half = (room + (first > second)) // 2
    kept = min(first, max(half, room - second))
    return [sides[0][:kept], sides[1][: room - kept]]


def _split(sides: list[list[int]], room: int) -> list[list[list[int]]]:
    """The fewest windows of even size. A pair's short side is repeated whole in each."""
    if sum(map(len, sides)) <= room:
        return [sides]
    long = [len(side) for side in sides if len(side) > room // 2]
    free = room - (sum(map(len, sides)) - sum(long))
    count = ceil(sum(long) / free)
    while sum(ceil(length / count) for length in long) > free:
        count += 1
    return [
        [
            side[len(side) * i // count : len(side) * (i + 1) // count]
            if len(side) > room // 2
            else side
            for side in sides
        ]
        for i in range(count)
    ]
