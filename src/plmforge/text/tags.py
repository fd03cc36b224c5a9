"""Tags of any scheme (IO, IOB1, BIO, BIOES, BILOU) as the spans that they mark."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

Tag = tuple[str, str]
"""One of `O`, `B`, `I`, `E` and `S`, and the entity's type."""
Span = tuple[int, int, str]
"""The first place, the place after the last, and the type."""

TAG = re.compile(r"O|([BIESLUM])(?:[-_](\S.*))?", re.IGNORECASE)
SAME_AS = {"L": "E", "U": "S", "M": "I"}


@lru_cache(4096)
def parse_tag(tag: str) -> Tag:
    if not (found := TAG.fullmatch(tag.strip())):
        raise ValueError(f"{tag!r:.40} is not a tag. Write O, or a prefix and a type, as in B-PER")
    if not found[1]:
        return "O", ""
    return SAME_AS.get(found[1].upper(), found[1].upper()), found[2] or "entity"


def spans_of(tags: Iterable[Tag]) -> list[Span]:
    """As conlleval reads them: an `I` that continues nothing begins an entity."""
    spans: list[Span] = []
    open_type = None
    for place, (prefix, name) in enumerate(tags):
        if prefix in "IE" and name == open_type:
            spans[-1] = spans[-1][0], place + 1, name
        elif prefix != "O":
            spans.append((place, place + 1, name))
        open_type = name if prefix in "BI" else None
    return spans


def character_spans(words: Sequence[str], tags: Sequence[Tag]) -> list[Span]:
    """Places in the words joined by spaces."""
    starts = [0]
    for word in words:
        starts.append(starts[-1] + len(word) + 1)
    return [(starts[first], starts[end] - 1, name) for first, end, name in spans_of(tags)]
