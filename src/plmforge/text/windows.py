"""Texts as flat arrays of tokens, in windows that fit the model."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, takewhile
from math import ceil

import numpy as np
from numpy.typing import NDArray

from plmforge.support.errors import InputError
from plmforge.text.tokenizer import Piece, Tokenizer
from plmforge.text.words import LEADS, Words, locate

Text = tuple[str, ...]
"""One text, or a pair. A task may add more, such as a question's choices."""

Ints = NDArray[np.int64]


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
    words: Words | None = None
    """Of each text's last side. Other tokens have -1. Each word leads in one window only."""

    def __len__(self) -> int:
        return len(self.sizes)

    @classmethod
    def of(
        cls, ids: NDArray[np.int32], segments: NDArray[np.int8], lengths: Ints, counts: Ints
    ) -> Windows:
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

    def of_windows(self, windows: Ints, counts: Ints) -> Windows:
        """New texts of `counts` windows each."""
        tokens = self.tokens_of(windows)
        texts = Windows.of(self.ids[tokens], self.segments[tokens], self.lengths[windows], counts)
        return texts if self.words is None else replace(texts, words=self.words[tokens])

    def text_tokens(self, rows: Ints) -> Ints:
        """The tokens of some texts."""
        return members(self.token_edges[self.window_edges[rows]], self.sizes[rows])

    def select(self, rows: Ints) -> Windows:
        return self.of_windows(self.windows_of(rows)[0], np.diff(self.window_edges)[rows])

    @classmethod
    def joined(cls, parts: Sequence[Windows]) -> Windows:
        fields = ((p.ids, p.segments, p.lengths, np.diff(p.window_edges)) for p in parts)
        return cls.of(*map(np.concatenate, zip(*fields, strict=True)))


def members(starts: Ints, lengths: Ints) -> Ints:
    """The items of some ranges, one range after another."""
    shifts = starts - (np.cumsum(lengths) - lengths)
    return np.asarray(np.repeat(shifts, lengths) + np.arange(lengths.sum()))


def in_chunks[Item](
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
    tokenizer: Tokenizer,
    texts: Iterable[Text],
    window: int,
    max_length: int | None = None,
    overlap: int = 0,
    *,
    located: bool = False,
    keep_end: bool = False,
) -> Windows:
    """Encode texts whole, or cut to `max_length`. Both limits count special tokens."""
    templates = {sides: tokenizer.template(sides) for sides in (1, 2)}
    specials = {sides: sum(len(p.ids or ()) for p in pieces) for sides, pieces in templates.items()}
    if min(window, max_length or window) < specials[2] + 2:
        raise InputError(f"The window and --max-length need at least {specials[2] + 2} tokens.")

    def windows_of[Side: (list[int], range)](sides: list[Side]) -> list[list[Side]]:
        if max_length:
            cut = _cut(sides, max_length - specials[len(sides)])
            ends = (side[len(side) - len(kept) :] for side, kept in zip(sides, cut, strict=True))
            sides = list(ends) if keep_end else cut
        room = window - specials[len(sides)]
        if sum(map(len, sides)) <= room:
            return [sides]
        return _slide(sides, room, overlap) if overlap else _split(sides, room)

    ids, segments, words = array("i"), bytearray(), [np.empty((0, 3), np.int32)]
    token_edges, window_edges = array("q", [0]), array("q", [0])
    for _, chunk in in_chunks(enumerate(texts)):
        strings = [side for text in chunk for side in text]
        encoded, found = locate(tokenizer, strings) if located else (tokenizer.encode(strings), [])
        taken = 0
        for text in chunk:
            sides, template = encoded[taken : (taken := taken + len(text))], templates[len(text)]
            for parts in windows_of(sides):
                for tokens, segment in _fill(template, parts):
                    ids.extend(tokens)
                    segments += bytes([segment]) * len(tokens)
                token_edges.append(len(ids))
            window_edges.append(len(token_edges) - 1)
            if located:
                places = windows_of([range(len(side)) for side in sides])
                words += _window_words(template, places, found[taken - 1])
    tokens_at, windows_at = np.asarray(token_edges), np.asarray(window_edges)
    return Windows(
        np.asarray(ids),
        np.frombuffer(segments, np.int8),
        tokens_at,
        windows_at,
        np.diff(tokens_at[windows_at]),
        np.concatenate(words) if located else None,
    )


def _window_words(template: list[Piece], windows: list[list[range]], words: Words) -> list[Words]:
    """Where two windows overlap, each answers for the nearer half."""
    closing = sum(len(piece.ids or ()) for piece in takewhile(lambda p: p.ids, template[::-1]))
    specials = sum(len(piece.ids or ()) for piece in template)
    middles = [(left[-1].stop + right[-1].start) // 2 for left, right in pairwise(windows)]
    tables = []
    for parts, first, end in zip(
        windows, [windows[0][-1].start, *middles], [*middles, len(words)], strict=True
    ):
        table = np.full((specials + sum(map(len, parts)), 3), (-1, -1, 0), np.int32)
        own = table[len(table) - closing - len(part := parts[-1]) : len(table) - closing]
        own[:] = words[part.start : part.stop]
        own[: first - part.start, LEADS] = own[end - part.start :, LEADS] = 0
        tables.append(table)
    return tables


def _fill(template: list[Piece], parts: list[list[int]]) -> list[tuple[Sequence[int], int]]:
    remaining = iter(parts)
    return [(piece.ids or next(remaining), piece.segment) for piece in template]


def _cut[Side: (list[int], range)](sides: list[Side], room: int) -> list[Side]:
    """Keep the start of each side. The longer one gives way first."""
    if len(sides) == 1:
        return [sides[0][:room]]
    first, second = map(len, sides)
    half = (room + (first > second)) // 2
    kept = min(first, max(half, room - second))
    return [sides[0][:kept], sides[1][: room - kept]]


def _slide[Side: (list[int], range)](
    sides: list[Side], room: int, overlap: int
) -> list[list[Side]]:
    """Overlapping windows on the last side. The start of a first side is repeated in each."""
    *asking, last = sides
    asking = [side[: max(room - len(last), room // 2)] for side in asking]
    free = room - sum(map(len, asking))
    overlap = min(overlap, free // 2)
    count = max(1, ceil((len(last) - overlap) / (free - overlap)))
    size = ceil((len(last) + (count - 1) * overlap) / count)
    starts = ((len(last) - size) * index // max(1, count - 1) for index in range(count))
    return [[*asking, last[start : start + size]] for start in starts]


def _split[Side: (list[int], range)](sides: list[Side], room: int) -> list[list[Side]]:
    """The fewest windows of even size. A pair's short side is repeated whole in each."""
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
