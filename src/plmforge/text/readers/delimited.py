"""CSV and TSV, with any usual separator, quoted or not."""

import csv
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from plmforge.support.errors import InputError
from plmforge.text.readers import grid
from plmforge.text.readers.source import MAX_FIELD_CHARACTERS, Records, Row, Source

SEPARATORS = ",\t;|"
SAMPLE_CHARACTERS = 2**20
# In a CSV, a few lines of quoted prose easily hold the right number of commas. Many do not.
MOST_LINES_BY_CHANCE = 3


@dataclass(frozen=True)
class Dialect:
    separator: str
    header_line: int
    """Lines above the header."""
    above: Sequence[grid.Cells]
    header: grid.Cells
    names: int
    """How many of the header's cells are likely column names."""
    regularity: float
    """The share of rows that are as wide as the header."""

    @property
    def width(self) -> int:
        return len(self.header)

    def is_table(self, *, text_file: bool) -> bool:
        """For a file whose name does not say. In prose, a word can be spelt like a column."""
        if self.width == 1:
            return bool(self.names) and not self.header_line and not text_file
        terse = all(len(name.split()) <= 3 for name in self.header)
        tabbed = self.separator == "\t" and self.regularity > 0.9
        return tabbed or (terse and (self.names > 1 or (self.names == 1 and self.regularity > 0.4)))


def sniff(source: Source, known: Set[str]) -> Dialect:
    """The separator under which the first lines look most like a table."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_CHARACTERS))
    lines, size = [], 0
    for line in islice(source.lines(), grid.SAMPLE_ROWS):
        lines.append(line)
        if (size := size + len(line)) > SAMPLE_CHARACTERS:
            break
    dialects = []
    for separator in SEPARATORS:
        starts, sample = [], []
        with suppress(_BadRow):  # The full reading reports it, with the right separator.
            for start, cells in _parse(lines, separator, quoted=True, strict=False):
                starts.append(start)
                sample.append(cells)
        index = grid.find_header(sample, known)
        if index is not None:
            header, full = sample[index], [cells for cells in sample if grid.trimmed(cells)]
            regularity = sum(len(cells) == len(header) for cells in full) / len(full)
            names = len(grid.header_names(sample, index, known))
            dialects.append(
                Dialect(
                    separator,
                    starts[index] - 1,
                    sample[:index],
                    grid.trimmed(header),
                    names,
                    regularity,
                )
            )
    if not dialects:
        raise InputError(f"{source.name} has no rows, or its first is over the size limit.")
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

    grid.note_title(source.name, dialect.above)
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
    rows = short = with_quotes = 0
    try:
        for _, cells in as_plain:
            opens = any(cell.lstrip().startswith('"') for cell in cells)
            if opens and not rows:
                return True
            rows += 1
            short += bool(grid.trimmed(cells)) and len(cells) < dialect.width
            with_quotes += opens
    except InputError:
        return True
    if not with_quotes or short > 1 + rows // 5:
        return True
    # The file also reads as plain lines. That is right if quoting fails, or merges whole rows.
    try:
        return not any(_merges_rows(dialect, cells) for _, cells in as_quoted)
    except InputError:
        return False


def _merges_rows(dialect: Dialect, cells: list[str]) -> bool:
    lines = [line for line in dialect.separator.join(cells).split("\n") if line.strip()]
    by_chance = 1 if dialect.separator == "\t" else MOST_LINES_BY_CHANCE
    full = sum(line.count(dialect.separator) >= dialect.width - 1 for line in lines)
    return dialect.width > 1 and full > by_chance and full >= 0.9 * len(lines)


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
