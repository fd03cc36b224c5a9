"""From rows of cells to named records: what delimited text and spreadsheets share."""

from collections.abc import Iterable, Iterator, Sequence, Set
from statistics import median_high
from typing import Any

from plmforge.support.console import note
from plmforge.support.errors import InputError, listing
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


def find_header(sample: Sequence[Cells], known: Set[str]) -> int | None:
    """The header's place among the first rows, below any title. `known` are likely names."""
    filled = [sum(not is_blank(cell) for cell in cells) for cells in sample]
    if not any(filled):
        return None
    usual = median_high(count for count in filled if count)
    wide_enough = min(usual, max(2, usual - 1))
    first = next(index for index, count in enumerate(filled) if count >= wide_enough)
    names = [
        header_names(sample, index, known) for index in range(len(sample))[:MAX_ROWS_ABOVE_HEADER]
    ]
    best = max(range(len(names)), key=lambda index: len(names[index]))
    if not names[best] or best == first:
        return first
    first_is_named = first < len(names) and bool(names[first])
    if best < first:
        return first if filled[best] == 1 and first_is_named else best
    # A title can be as wide as the table. But a value can be spelt like a column's name, so one
    # such cell counts only near the top.
    near = (
        best - first <= 4 and not first_is_named and (filled[best] > 1 or names[best] == {"text"})
    )
    return best if near or len(names[best]) > 1 else first


def header_names(sample: Sequence[Cells], index: int, known: Set[str]) -> set[str]:
    """The likely column names in a row. A cell that recurs in its column is a value."""
    row = sample[index]
    return {
        key
        for column, cell in enumerate(row[:MAX_COLUMNS])
        if isinstance(cell, str)
        and (key := name_key(cell[:200])) in known
        and not any(other != row and other[column : column + 1] == [cell] for other in sample)
    }


def records(
    rows: Iterable[tuple[int, Cells]], header: Cells, source: str, known: Set[str]
) -> Iterator[tuple[int, Row]]:
    """Name the cells of the rows below the header.

    Blank rows and repeated headers are dropped. But in one column, a blank row before the last
    text is an empty text.
    """
    header = trimmed(header)
    names = _column_names(header, source, known)
    blanks: range | None = None
    for number, cells in rows:
        used = trimmed(cells)
        if not used:
            blanks = range(blanks.start if blanks else number, number + 1)
        elif len(header) == 1 or used != header:
            if len(header) == 1:
                yield from ((blank, {names[0]: ""}) for blank in blanks or ())
            blanks = None
            row = dict.fromkeys(names) | dict(zip(names, cells, strict=False))
            for index in range(len(names), len(used)):
                row[f"column {index + 1}"] = used[index]
            yield number, row


def note_title(source: str, above: Sequence[Cells]) -> None:
    if titles := [cells for cells in above if trimmed(cells)]:
        opening = listing([cell for cell in titles[0] if not is_blank(cell)][:1])
        note(f"{source}: skipped what stands above the header: {len(titles)} rows, from {opening}.")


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
