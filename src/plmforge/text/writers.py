"""Writes rows as JSON Lines, CSV, TSV, Parquet or xlsx. Text always stays text."""

import csv
import gzip
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import date, time
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from plmforge.support.atomic import PathLike, new_file
from plmforge.support.errors import InputError, unknown
from plmforge.text.readers.source import Row

FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
NOT_IN_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
XLSX_ROWS, XLSX_CELL_CHARACTERS = 1_048_575, 32_767


@dataclass(frozen=True)
class Output:
    columns: list[str]
    rows: Iterable[Row]
    preview: Iterable[Row]
    """Rows like the real ones that cost nothing to make, for formats that must look ahead."""


def output_format(path: PathLike) -> str:
    name = Path(path).name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    if suffix not in TEXT_FORMATS and Path(name).suffix not in BINARY_FORMATS:
        raise unknown("output format", Path(name).suffix, [*TEXT_FORMATS, *BINARY_FORMATS])
    return suffix


def write_rows(output: Output, path: PathLike, *, overwrite: bool) -> None:
    """`-` is the standard output, which takes JSON Lines."""
    if str(path) == "-":
        _json_lines(output, sys.stdout)
        return
    name, suffix = Path(path).name.lower(), output_format(path)
    with new_file(path, overwrite=overwrite) as draft:
        if suffix in BINARY_FORMATS:
            BINARY_FORMATS[suffix](output, draft)
            return
        opener: Any = gzip.open if name.endswith(".gz") else open
        with opener(draft, "wt", encoding="utf-8", errors="backslashreplace", newline="") as file:
            TEXT_FORMATS[suffix](output, file)


def _finite(cell: Any) -> Any:
    if isinstance(cell, dict):
        return {key: _finite(value) for key, value in cell.items()}
    if isinstance(cell, list | tuple):
        return [_finite(value) for value in cell]
    return None if isinstance(cell, float) and not math.isfinite(cell) else cell


def to_json(value: Any) -> str:
    return json.dumps(_finite(value), ensure_ascii=False, default=str)


def _as_text(cell: Any) -> str:
    if isinstance(cell, dict | list | tuple | bool):
        return to_json(cell)
    return "" if _finite(cell) is None else str(cell)


def _grid(output: Output) -> Iterator[list[Any]]:
    return chain([output.columns], ([row.get(c) for c in output.columns] for row in output.rows))


def _json_lines(output: Output, file: IO[str]) -> None:
    file.writelines(to_json(row) + "\n" for row in output.rows)


def _json_array(output: Output, file: IO[str]) -> None:
    file.write("[")
    file.writelines(("," if i else "") + "\n" + to_json(row) for i, row in enumerate(output.rows))
    file.write("\n]\n")


def _delimited(separator: str, output: Output, file: IO[str]) -> None:
    def defused(text: str) -> str:
        return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text

    csv.writer(file, delimiter=separator).writerows(
        [defused(_as_text(cell)) for cell in cells] for cells in _grid(output)
    )


def _xlsx(output: Output, path: Path) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    def escaped(cell: Any) -> str:
        return NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", _as_text(cell))

    for number, row in enumerate(output.preview, start=1):
        if number > XLSX_ROWS or any(len(escaped(c)) > XLSX_CELL_CHARACTERS for c in row.values()):
            raise InputError(
                f"Row {number} does not fit xlsx, which holds {XLSX_ROWS:,} rows and "
                f"{XLSX_CELL_CHARACTERS:,} characters in a cell. Write CSV or Parquet."
            )
    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet()

    def stored(cell: Any) -> Any:
        # Excel keeps 15 digits of a number, and no time zone.
        is_number = isinstance(cell, int | float) and abs(cell) < 1e15
        if (
            cell is None
            or is_number
            or (isinstance(cell, date | time) and not getattr(cell, "tzinfo", None))
        ):
            return cell
        text = WriteOnlyCell(sheet, escaped(cell))
        text.data_type = "s"
        return text

    for cells in _grid(output):
        sheet.append([stored(cell) for cell in cells])
    workbook.save(path)


def _parquet(output: Output, path: Path) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    def column_chunks(rows: Iterable[Row]) -> Iterator[dict[str, list[Any]]]:
        remaining = iter(rows)
        while chunk := list(islice(remaining, 4096)):
            yield {column: [row.get(column) for row in chunk] for column in output.columns}

    types = {column: pa.schema({column: pa.null()}) for column in output.columns}
    mixed = set()
    for chunk in column_chunks(output.preview):
        for column, cells in chunk.items():
            try:
                found = pa.schema({column: pa.array(cells).type})
                types[column] = pa.unify_schemas(
                    [types[column], found], promote_options="permissive"
                )
            except pa.ArrowException, OverflowError, UnicodeError:
                mixed.add(column)
    schema = pa.schema(
        {c: pa.string() if c in mixed else types[c].types[0] for c in output.columns}
    )
    with parquet.ParquetWriter(path, schema) as writer:
        for chunk in column_chunks(output.rows):
            for column in mixed:
                chunk[column] = [
                    None if cell is None else _as_text(cell).encode(errors="backslashreplace")
                    for cell in chunk[column]
                ]
            writer.write_table(pa.table(chunk, schema))


TEXT_FORMATS: dict[str, Callable[[Output, IO[str]], None]] = {
    ".jsonl": _json_lines,
    ".json": _json_array,
    ".csv": partial(_delimited, ","),
    ".tsv": partial(_delimited, "\t"),
}
BINARY_FORMATS = {".parquet": _parquet, ".xlsx": _xlsx}
