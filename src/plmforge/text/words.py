"""Where each token's word lies in the text as the user wrote it."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from plmforge.text.tokenizer import Offsets, Tokenizer
from plmforge.text.word_edges import UNSPACED

START, END, LEADS = range(3)
Words = NDArray[np.int32]
"""`[tokens, 3]`: the first and the end character of each token's word, and whether it leads it."""

SPACE, LETTER, MARK, EMOJI, OTHER = range(5)
# Korean has spaces, but joins its particles to names.
HANGUL = re.compile("[\u1100-\u115f\uac00-\ud7a3]")
JOINS_THE_LAST = re.compile("[\u1160-\u11ff\u200c\u200d\U0001f3fb-\U0001f3ff]")


@cache
def _kind(character: str) -> int:
    category = unicodedata.category(character)
    if category[0] == "M" or JOINS_THE_LAST.match(character):
        return MARK
    if character.isalnum():
        return OTHER if UNSPACED.match(character) or HANGUL.match(character) else LETTER
    is_emoji = category == "So" and not character.isascii()
    return SPACE if character.isspace() else EMOJI if is_emoji else OTHER


def locate(tokenizer: Tokenizer, texts: Sequence[str]) -> tuple[list[list[int]], list[Words]]:
    """A word is a run of letters and digits, or any other token, whatever the vocabulary."""
    readable, sources = zip(*map(_readable, texts), strict=True)
    ids, offsets = tokenizer.locate(readable)
    words = _words(readable, offsets)
    for found, source in zip(words, sources, strict=True):
        if source is not None:
            found[:, :LEADS] = source[found[:, :LEADS]]
    return ids, words


def _readable(text: str) -> tuple[str, NDArray[np.int64] | None]:
    """The text to tokenise and, if its characters moved, the place that each came from.

    Accents are composed, as for every task. WordPiece reads a word that touches an emoji as one
    unknown token, so a space goes between them.
    """
    text = text.replace("\xa0", " ")
    if text.isascii() or (
        unicodedata.is_normalized("NFC", text) and EMOJI not in map(_kind, set(text))
    ):
        return text, None
    kinds, parts, sources = list(map(_kind, text)), [], []
    starts = [place for place, kind in enumerate(kinds) if kind != MARK or not place]
    last = SPACE
    for start, end in zip(starts, [*starts[1:], len(text)], strict=True):
        touching = {last, kinds[start]} in ({EMOJI, LETTER}, {EMOJI, OTHER})
        parts.append(" " * touching + unicodedata.normalize("NFC", text[start:end]))
        sources += [start] * len(parts[-1])
        last = kinds[start]
    return "".join(parts), np.array([*sources, len(text)])


def _next_without(flags: NDArray[np.bool_]) -> NDArray[np.int64]:
    places = np.where(flags, len(flags) - 1, np.arange(len(flags)))
    return np.minimum.accumulate(places[::-1])[::-1]


def _words(texts: Sequence[str], offsets: Sequence[Offsets]) -> list[Words]:
    joined = "\n".join([*texts, ""])
    present, codes = np.unique(
        np.frombuffer(joined.encode("utf-32-le"), "<u4"), return_inverse=True
    )
    kinds = np.array([_kind(chr(code)) for code in present])[codes]
    marks = kinds == MARK
    kinds = kinds[np.maximum.accumulate(np.where(marks, 0, np.arange(len(kinds))))]

    counts, lengths = np.array([*map(len, offsets)]), np.array([*map(len, texts)])
    edges = np.cumsum(counts)
    shifts = np.repeat(np.cumsum(lengths + 1) - lengths - 1, counts)
    flat = np.fromiter(chain.from_iterable(chain.from_iterable(offsets)), np.int64, 2 * edges[-1])
    starts, ends = flat[::2] + shifts, flat[1::2] + shifts
    solid = _next_without(kinds == SPACE)[starts]
    blank = solid >= ends
    starts, ends = np.where(blank, starts, solid), np.where(blank, shifts, ends)
    inside = marks[starts] | ((kinds[starts] == LETTER) & (kinds[starts - 1] == LETTER))
    # Byte tokens share a character.
    opens = ~blank & ~inside & (starts >= np.r_[0, np.maximum.accumulate(ends)][:-1])
    opens[(edges - counts)[counts > 0]] = True
    firsts, owners = np.flatnonzero(opens), np.cumsum(opens) - 1
    word_ends = _next_without(marks)[np.maximum.reduceat(ends, firsts)] if len(firsts) else ends
    places = [starts[firsts][owners] - shifts, word_ends[owners] - shifts]
    table = np.column_stack([*places, opens & (places[END] > places[START])])
    return np.split(table.astype(np.int32), edges[:-1])
