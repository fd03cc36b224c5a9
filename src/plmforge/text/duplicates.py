"""Finds rows with the same text, or nearly, in time that grows with the amount of text."""

import hashlib
import re
import unicodedata
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from plmforge.text.windows import Text, in_chunks

SHINGLE = 4
HASHES = 64
# The share of character 4-grams that two texts have in common when they count as the same.
SIMILARITY = 0.7
SEPARATORS = re.compile(r"[\s!-/:-@\[-`{-~¡«»¿\u2010-\u2027\u3001\u3002]+")

Ints = NDArray[np.int64]
Links = tuple[Ints, Ints]


def plain_form(text: Text) -> str:
    """The text without its letter case, spacing and punctuation."""
    folded = [unicodedata.normalize("NFKC", side).casefold() for side in text]
    return "\t".join(SEPARATORS.sub(" ", side).strip() or side for side in folded)


def row_hashes(texts: Iterable[Text], salt: bytes) -> Ints:
    """Lets a model recognise the rows that it trained on without storing them."""
    digests = (hashlib.blake2b(plain_form(t).encode(), digest_size=8, key=salt) for t in texts)
    return np.frombuffer(b"".join(digest.digest() for digest in digests), "<i8").astype(np.int64)


def equal_links(keys: Iterable[Hashable]) -> Links:
    """Link each row to the first one with the same key. An empty key links to nothing."""
    first: dict[Hashable, int] = {}
    others = [first.setdefault(key, row) if key != "" else row for row, key in enumerate(keys)]
    return np.arange(len(others)), np.array(others, dtype=np.int64)


def near_links(texts: Sequence[Text]) -> list[Links]:
    """Link similar texts, by MinHash (Broder 1997) with banded look-up."""
    chunks = in_chunks(enumerate(texts), characters=2**16)
    signatures = np.concatenate([_signatures(chunk) for _, chunk in chunks])
    links = []
    for band in signatures.view(np.uint64).T:
        order = np.argsort(band, kind="stable")
        # Neighbours alone are compared, so a bucket of any size costs linear time.
        same = np.flatnonzero(band[order[1:]] == band[order[:-1]])
        left, right = order[same], order[same + 1]
        close = (signatures[left] == signatures[right]).sum(1) >= SIMILARITY * HASHES
        links.append((left[close], right[close]))
    return links


def _signatures(texts: list[Text]) -> NDArray[np.uint16]:
    forms = [f" {plain_form(text)} ".ljust(SHINGLE) for text in texts]
    codes = np.frombuffer("".join(forms).encode("utf-32-le"), "<u4")
    lengths = np.array([len(form) for form in forms])
    shingles = np.zeros(len(codes), np.uint32)
    for offset in range(SHINGLE):
        shingles = (shingles ^ np.roll(codes, -offset)) * np.uint32(0x9E3779B1)
        shingles ^= shingles >> 15
    # Drop the shingles that run on into the next text.
    shingles = np.delete(shingles, (np.cumsum(lengths)[:, None] - np.arange(1, SHINGLE)).ravel())
    counts = lengths - (SHINGLE - 1)
    starts = np.cumsum(counts) - counts
    factors = np.random.default_rng(0).integers(2**32, size=HASHES, dtype=np.uint32) | 1
    smallest = [np.minimum.reduceat(shingles * factor, starts) for factor in factors]
    # Sixteen bits identify a minimum well enough, and make a band of four one 64-bit key.
    return np.stack(smallest, axis=1).astype(np.uint16)


def components(count: int, links: Sequence[Links]) -> Ints:
    """A group number for each row. Linked rows share one."""
    from scipy.sparse import coo_array, csgraph

    left, right = (np.concatenate(side) for side in zip(*links, strict=True))
    graph = coo_array((np.ones(len(left), bool), (left, right)), shape=(count, count))
    return np.asarray(csgraph.connected_components(graph, directed=False)[1], dtype=np.int64)
