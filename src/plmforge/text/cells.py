"""A cell as text, and one spelling for each label."""

import re
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plmforge.support.console import note
from plmforge.support.errors import listing

INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")


def cell_text(cell: Any) -> str:
    """A cell as the string that a CSV of the same table would hold."""
    if isinstance(cell, str):
        if not cell.isascii():
            # JSON can spell half a surrogate pair, which no tokenizer accepts. Decomposed accents
            # and no-break spaces look the same as the usual ones, and must read the same.
            whole = cell.encode(errors="replace").decode()
            cell = unicodedata.normalize("NFC", whole).replace("\xa0", " ")
        return str(cell.strip())
    if isinstance(cell, bytes):
        return cell_text(cell.decode())
    if isinstance(cell, list | tuple | dict | set | np.ndarray):
        raise ValueError(f"{reprlib.repr(cell):.40} is a collection, where one value belongs")
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return str(cell).lower() if isinstance(cell, bool) else str(cell)


def exact_text(cell: Any) -> str:
    """For a text whose characters are counted. A list of words is joined by spaces."""
    if isinstance(cell, list | tuple | np.ndarray):
        words = (word if isinstance(word, str) else cell_text(word) for word in cell)
        cell = " ".join(words)
    return cell.encode(errors="replace").decode() if isinstance(cell, str) else cell_text(cell)


def label_key(label: str) -> str:
    """One spelling for `Spam`, `spam ` and `spam.`, and for `1` and `1.0`."""
    folded = " ".join(unicodedata.normalize("NFKC", INVISIBLE.sub("", label)).casefold().split())
    return re.sub(r"^(-?\d+)[.,]0$|(?<=\w)\.$", r"\1", folded)


def find_classes(
    labels: Iterable[str], known: Sequence[str] = (), *, silently: bool = False
) -> list[str]:
    """The known classes, then the new ones in order, each under its commonest spelling."""
    spellings = {label_key(name): [name] for name in known}
    counts = Counter(labels)
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        forms = spellings.setdefault(label_key(label), [])
        if label not in forms:
            forms.append(label)
    merged = [forms for forms in spellings.values() if len(forms) > 1 and not silently]
    for forms in merged[:3]:
        note(f"Labels {listing(forms)} are one class, {listing(forms[:1])}.")
    if len(merged) > 3:
        note(f"{len(merged) - 3} more classes have several spellings.")
    return [*known, *sorted({forms[0] for forms in spellings.values()} - set(known))]


def class_ids(labels: Sequence[str], classes: Sequence[str]) -> NDArray[np.int64]:
    """Each label's place among the classes, or -1."""
    by_key = {label_key(name): index for index, name in enumerate(classes)}
    ids = {label: by_key.get(label_key(label), -1) for label in set(labels)}
    return np.array([ids[label] for label in labels], dtype=np.int64)
