"""From tokenised texts to packed batches."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from plmforge.nn.layout import Batch, Ints, Layout, Pack
from plmforge.text.windows import Windows


def runs(sizes: Ints, most: int) -> list[slice]:
    """Cut items into runs of at most `most` tokens, as even as is easy.

    An item that is larger than that forms a run of its own.
    """
    total = int(sizes.sum())
    target = total / max(1, -(-total // most))
    edges, filled = [0], 0
    for index, size in enumerate(sizes.tolist()):
        if filled and (filled >= target or filled + size > most):
            edges.append(index)
            filled = 0
        filled += size
    return [slice(*pair) for pair in pairwise([*edges, len(sizes)]) if pair[0] < pair[1]]


def pack(texts: Windows, windows: Ints) -> tuple[Ints, Layout]:
    """The ids and the layout of one pass."""
    tokens = texts.tokens_of(windows)
    features = {"segment": texts.segments[tokens].astype(np.int64)}
    return texts.ids[tokens].astype(np.int64), Layout.of(texts.lengths[windows], features=features)


def make_batch(texts: Windows, rows: Ints, pass_tokens: int) -> Batch:
    windows, owners = texts.windows_of(rows)
    parts = runs(texts.lengths[windows], pass_tokens)
    return Batch(
        [Pack(*pack(texts, windows[run]), owners[run]) for run in parts], texts.sizes[rows]
    )


def by_length(texts: Windows, rows: Ints, pass_tokens: int) -> Iterator[tuple[Ints, Batch]]:
    """Batches of similar lengths, which need the fewest attention blocks.

    Each comes with its places in `rows`.
    """
    order = np.argsort(-texts.sizes[rows], kind="stable")
    for run in runs(texts.sizes[rows[order]], pass_tokens):
        yield order[run], make_batch(texts, rows[order[run]], pass_tokens)
