"""Excel workbooks."""

import warnings
import zipfile
from collections.abc import Iterator, Set
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from plmforge.support.console import note
from plmforge.support.errors import InputError, listing
from plmforge.text.readers import grid
from plmforge.text.readers.source import Records, Row, Source

MAX_UNPACKED_BYTES = 2 << 30


@contextmanager
def _open(source: Source) -> Iterator[Any]:
    with source.open() as file:
        archive = zipfile.ZipFile(file)
        if not any(name.startswith("xl/") for name in archive.namelist()):
            raise InputError(f"{source.name} is a zip archive, but not xlsx. Unpack or convert it.")
        if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise InputError(f"{source.name} unpacks past the limit of 2 GB. Save it as CSV.")
        # openpyxl warns about styles and extensions, which do not bear on cell values.
        with warnings.catch_warnings(action="ignore"):
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        with closing(workbook):
            yield workbook


def _rows(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    sheet.reset_dimensions()  # Some programs state a wrong size, which would hide rows.
    for number, cells in enumerate(sheet.iter_rows(values_only=True), start=1):
        yield number, [unescape(cell) if isinstance(cell, str) else cell for cell in cells]


def read_workbook(source: Source, known: Set[str]) -> Records:
    """Read the first visible sheet among those whose headers have the most likely names."""
    headers = {}
    with _open(source) as workbook:
        for sheet in workbook.worksheets:
            sample = [cells for _, cells in islice(_rows(sheet), grid.SAMPLE_ROWS)]
            index = grid.find_header(sample, known)
            if index is not None and sheet.sheet_state == "visible":
                headers[sheet.title] = sample, index
    if not headers:
        raise InputError(f"{source.name} has no rows.")
    title = max(headers, key=lambda name: len(grid.header_names(*headers[name], known)))
    if others := [name for name in headers if name != title]:
        note(f"{source.name}: read the sheet {title!r}, and not {listing(others)}.")
    sample, index = headers[title]
    header = sample[index]
    grid.note_title(source.name, sample[:index])

    def start() -> Iterator[tuple[int, Row]]:
        with _open(source) as workbook:
            below = islice(_rows(workbook[title]), index + 1, None)
            yield from grid.records(below, header, source.name, known)

    return start
