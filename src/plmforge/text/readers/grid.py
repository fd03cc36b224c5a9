"""From rows of cells to named records: what delimited text and spreadsheets share."""

from collections.abc import Iterable, Iterator, Sequence, Set
from statistics import median_high
from typing import Any

from plmforge.support.errors import InputError
from plmforge.text.columns import name_key
from plmforge.text.readers.source import MAX_COLUMNS, Row

SAMPLE_ROWS = 200
MAX_ROWS_ABOVE_HEADER = 30

Cells = Sequence[Any]


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def trimmed(cells: Cells) -> Cells:
    end = len(cells)
    while end and is_blank(cells[end - 1]):
        end -= 1
    return cells[:end]


def known_names(cells: Cells, known: Set[str]) -> list[str]:
    keys = (name_key(cell[:200]) for cell in cells[:MAX_COLUMNS] if isinstance(cell, str))
    return [key for key in keys if key in known]


def find_header(sample: Sequence[Cells], known: Set[str]) -> int | None:
    """The header's place among the first rows, below any title. `known` are likely names."""
    filled = [sum(not is_blank(cell) for cell in cells) for cells in sample]
    if not any(filled):
        return None
    usual = median_high(count for count in filled if count)
    wide_enough = min(usual, max(2, usual - 1))
    first = next(index for index, count in enumerate(filled) if count >= wide_enough)
    names = [known_names(cells, known) for cells in sample[:MAX_ROWS_ABOVE_HEADER]]
    best = max(range(len(names)), key=lambda index: len(set(names[index])))
    if not names[best] or best == first:
        return first
    if best < first:
        return best if filled[best] > 1 or first >= len(names) or not names[first] else first
    # A title can be as wide as the table. But a label can be spelt like a column's name, so
    # skipping a full row takes more evidence than one such cell.
    sure = len(set(names[best])) > 1 or not filled[best - 1]
    return best if sure or (names[best] == ["text"] and not names[first]) else first


def records(
    rows: Iterable[tuple[int, Cells]], header: Cells, source: str, known: Set[str]
) -> Iterator[tuple[int, Row]]:
    """Name the cells of the rows below the header. Blank rows and repeated headers are dropped."""
    header = trimmed(header)
    names = _column_names(header, source, known)
    for number, cells in rows:
        used = trimmed(cells)
        lone_empty_text = len(header) == 1 and len(cells) == 1 and cells[0] is not None
        if (used or lone_empty_text) and (used != header or len(header) == 1):
            row = dict.fromkeys(names) | dict(zip(names, cells, strict=False))
            for index in range(len(names), len(used)):
                row[f"column {index + 1}"] = used[index]
            yield number, row


def _column_names(header: Cells, source: str, known: Set[str]) -> list[str]:
    if len(header) > MAX_COLUMNS:
        raise InputError(f"{source} is over the limit of {MAX_COLUMNS:,} columns.")
    names: dict[str, str] = {}
    for number, cell in enumerate(header, start=1):
        name = f"column {number}" if is_blank(cell) else str(cell).strip()
        if name_key(name) in names:
            if name_key(name) in known:
                raise InputError(f"{source} has two columns named {name!r}. Rename one.")
            name = f"{name} (column {number})"
        names[name_key(name)] = name
    return list(names.values())
