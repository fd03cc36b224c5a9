"""CSV and TSV, with any usual separator, quoted or not."""

import csv
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from itertools import islice

from plmforge.support.errors import InputError
from plmforge.text.readers import grid
from plmforge.text.readers.source import MAX_FIELD_CHARACTERS, Records, Row, Source

SEPARATORS = ",\t;|"
SAMPLE_LINE_CHARACTERS = 20_000


@dataclass(frozen=True)
class Dialect:
    separator: str
    header_line: int
    """Lines above the header."""
    names: int
    """How many of the header's cells are likely column names."""
    width: int
    regularity: float


def sniff(source: Source, known: Set[str]) -> Dialect:
    """The separator under which the first lines look most like a table."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_CHARACTERS))
    lines = [line[:SAMPLE_LINE_CHARACTERS] for line in islice(source.lines(), grid.SAMPLE_ROWS)]
    dialects = []
    for separator in SEPARATORS:
        sample = list(_parse(lines, separator, quoted=True, strict=False))
        index = grid.find_header([cells for _, cells in sample], known)
        if index is not None:
            line, header = sample[index]
            width = len(grid.trimmed(header))
            full = [cells for _, cells in sample if grid.trimmed(cells)]
            regularity = sum(len(cells) == len(header) for cells in full) / len(full)
            names = len(set(grid.known_names(header, known)))
            dialects.append(Dialect(separator, line - 1, names, width, regularity))
    if not dialects:
        raise InputError(f"{source.name} has no rows.")
    return max(dialects, key=lambda d: (d.names, d.width > 1, d.width > 1 and d.regularity))


def read_delimited(source: Source, dialect: Dialect, known: Set[str]) -> Records:
    def rows(quoted: bool) -> Iterator[tuple[int, list[str]]]:
        lines = islice(source.lines(), dialect.header_line, None)
        number, width = dialect.header_line, 0
        try:
            for offset, cells in _parse(
                lines, dialect.separator, quoted=quoted, strict=True, trim=dialect.width > 1
            ):
                number = dialect.header_line + offset
                width = width or len(grid.trimmed(cells))
                if len(cells) > width and len(grid.trimmed(cells)) > width:
                    if width > 1:
                        raise InputError(
                            f"{source.name}, line {number}: {len(cells)} fields under a header of "
                            f"{width}. Put double quotes around text that holds "
                            f"{dialect.separator!r}."
                        )
                    cells = [dialect.separator.join(cells)]
                yield number, cells
        except _BadRow as error:
            place = f"{source.name}, line {dialect.header_line + error.line}"
            raise InputError(f"{place}: {error}") from None

    quoted = _is_quoted(dialect, rows(quoted=True), rows(quoted=False))

    def start() -> Iterator[tuple[int, Row]]:
        remaining = rows(quoted)
        return grid.records(remaining, next(remaining)[1], source.name, known)

    return start


def _is_quoted(
    dialect: Dialect,
    as_quoted: Iterator[tuple[int, list[str]]],
    as_plain: Iterator[tuple[int, list[str]]],
) -> bool:
    """Whether `"` wraps fields, or is an ordinary character. One rule holds for a whole file."""
    plain_rows, has_quotes = 0, False
    try:
        for _, cells in as_plain:
            opens = any(cell.lstrip().startswith('"') for cell in cells)
            if grid.trimmed(cells):
                if len(cells) < dialect.width or (opens and not plain_rows):
                    return True
                plain_rows += 1
                has_quotes |= opens
    except InputError:
        return True
    if not has_quotes:
        return True
    # Each line is a full row without quoting. Two stray quotes in a TSV must not merge the rows
    # between them; but in a CSV, a line of quoted prose easily holds the right number of commas.
    try:
        quoted_rows = sum(bool(grid.trimmed(cells)) for _, cells in as_quoted)
    except InputError:
        return False
    return quoted_rows == plain_rows or dialect.separator != "\t"


class _BadRow(Exception):
    def __init__(self, line: int, error: csv.Error) -> None:
        self.line = line
        super().__init__(
            f"a field is over the limit of {MAX_FIELD_CHARACTERS:,} characters, or its quote "
            "never closes."
            if "limit" in str(error)
            else 'a quoted field does not close properly. Write a quote inside one as "".'
        )


def _parse(
    lines: Iterable[str], separator: str, *, quoted: bool, strict: bool, trim: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the line on which it starts."""
    reader = csv.reader(
        lines,
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=trim and separator != "\t",
        strict=strict,
    )
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise _BadRow(line, error) from None
