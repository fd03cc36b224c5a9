"""Opens any supported input as a table that can be streamed more than once."""

import os
from collections.abc import Iterable, Iterator, Mapping, Set
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from plmforge.support.console import note
from plmforge.support.errors import InputError, reading
from plmforge.text.columns import USUAL_NAMES, name_key
from plmforge.text.readers import conll, delimited, json_rows, nested, plain
from plmforge.text.readers.source import MAX_COLUMNS, MAX_FIELD_CHARACTERS, Records, Row, Source

Data = Any
"""A path, `-`, a list of dicts or of strings, a dict of columns, or an Arrow-compatible frame."""

SAMPLE_ROWS = 1000


class Table:
    """Making one reads it through, so a bad row is found before any work starts."""

    def __init__(self, name: str, records: Records, unit: str = "row") -> None:
        self.name, self.unit, self._records = name, unit, records
        self.count = 0
        self.documents: list[str] = []
        """All that can be found, if the rows are judgements on a collection."""
        self._spellings: dict[str, str] = {}
        first_spelling: dict[str, str] = {}
        with reading(name):
            for number, row in records():
                self.count += 1
                for column, cell in row.items():
                    if column not in self._spellings:
                        # `Text` in one row and `text` in another are one column.
                        usual = first_spelling.setdefault(name_key(column), column)
                        self._spellings[column] = column if usual in row else usual
                    if isinstance(cell, str) and len(cell) > MAX_FIELD_CHARACTERS:
                        raise InputError(
                            f"{self.place(number)}: a field is over the limit of "
                            f"{MAX_FIELD_CHARACTERS:,} characters."
                        )
                if len(self._spellings) > MAX_COLUMNS:
                    raise InputError(f"{name} is over the limit of {MAX_COLUMNS:,} columns.")
        if not self.count:
            raise InputError(f"{name} has no rows of data.")
        self.columns = list(dict.fromkeys(self._spellings.values()))

    def __iter__(self) -> Iterator[tuple[int, Row]]:
        if len(self.columns) == len(self._spellings):
            return self._records()
        return ((n, {self._spellings[k]: v for k, v in row.items()}) for n, row in self._records())

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"

    def sample(self) -> list[Row]:
        """Rows from all over the table, since files are often sorted."""
        return [row for _, row in islice(self, 0, None, max(1, self.count // SAMPLE_ROWS))]


def is_path(data: Data) -> bool:
    return isinstance(data, str | os.PathLike)


def open_table(data: Data, names: Iterable[str] = ()) -> Table:
    """`names` are columns that the caller expects. They help to tell a header from a title."""
    known = USUAL_NAMES | set(map(name_key, names))
    if isinstance(data, Source):
        return _open_file(data, known)
    if not is_path(data):
        with reading("The data"):
            return Table("The data", _in_memory(data))
    path = Path(data).expanduser()
    if not str(data) or (str(data) != "-" and not path.exists()):
        raise InputError(f"{str(data)[:200]!r} does not exist. Give the path of a file or folder.")
    if files := nested.collection_files(path):
        return _open_collection(*files)
    if path.is_dir():
        return Table(str(path), partial(plain.read_folder, path), "file")
    with reading(path):
        return _open_file(Source(path), known)


def _open_collection(corpus: Path, queries: Path, qrels: Path) -> Table:
    def by_id(path: Path) -> dict[str, str]:
        with reading(path):
            return nested.texts_by_id(open_table(path))

    with reading(qrels):
        judgements = _open_file(Source(qrels), {"query_id", "score", "relevance"})
    documents = by_id(corpus)
    rows = partial(nested.judged_rows, judgements, by_id(queries), documents, str(qrels))
    table = Table(str(qrels), rows, "line")
    table.documents = list(documents.values())
    return table


def _unnested(table: Table) -> Table:
    if "paragraphs" in table.columns and "text" not in table.columns:
        return Table(table.name, partial(nested.squad_rows, table), "question")
    if {"data", "annotations"} <= set(table.columns):
        return Table(table.name, partial(nested.label_studio_rows, table), "task")
    return table


def _open_file(source: Source, known: Set[str]) -> Table:
    with source.open() as file:
        magic = file.read(4)
    if magic == b"PAR1":
        return Table(source.name, partial(_read_parquet, source))
    if magic == b"PK\x03\x04":
        from plmforge.text.readers.workbook import read_workbook

        return Table(source.name, read_workbook(source, known))
    if magic == b"\xd0\xcf\x11\xe0":
        raise InputError(f"{source.name} is an old or encrypted Office file. Save it as xlsx.")
    opening = "".join(next(source.pieces(4096, by_line=False), "").split())
    if source.suffix in (".parquet", ".xlsx"):
        raise InputError(f"{source.name} is damaged, or is not in a format that plmforge reads.")
    if not source.encoding.lower().startswith(("utf", "ascii")):
        note(f"{source.name}: read as {source.encoding}. If that is wrong, save it as UTF-8.")
    if source.suffix in (".json", ".jsonl", ".ndjson") or opening.startswith(('{"', '[{"', '["')):
        return _unnested(Table(source.name, partial(json_rows.read_json, source), "line"))
    if opening and conll.is_conll(source):
        return Table(source.name, partial(conll.read_conll, source), "line")
    if opening:
        dialect = delimited.sniff(source, known)
        named = source.suffix in (".csv", ".tsv", ".tab")
        if named or dialect.is_table(text_file=source.suffix == ".txt"):
            return Table(source.name, delimited.read_delimited(source, dialect, known), "line")
    return Table(source.name, partial(plain.read_lines, source), "line")


def _read_parquet(source: Source) -> Iterator[tuple[int, Row]]:
    from pyarrow import parquet

    with source.open() as file:
        reader = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        yield from _arrow_rows(reader.iter_batches(batch_size=1024))


def _arrow_rows(batches: Iterable[Any]) -> Iterator[tuple[int, Row]]:
    return enumerate((row for batch in batches for row in batch.to_pylist()), start=1)


def _in_memory(data: Data) -> Records:
    if hasattr(data, "iloc"):  # pandas, whose columns may mix types that Arrow would refuse.
        data = data.astype(object).where(data.notna(), None)
        data = data.to_dict("records") if data.ndim == 2 else data.tolist()
    elif hasattr(data, "__arrow_c_stream__"):
        import pyarrow

        frame = pyarrow.table(data)
        return lambda: _arrow_rows(frame.to_batches(max_chunksize=1024))
    elif isinstance(data, Mapping):
        if any(isinstance(column, str) for column in data.values()):
            raise InputError("The data is a single row. Put it in a list.")
        data = [dict(zip(data, cells, strict=True)) for cells in zip(*data.values(), strict=True)]
    rows = [as_row(item, number) for number, item in enumerate(data, start=1)]
    return lambda: enumerate(rows, start=1)


def as_row(item: Any, number: int) -> Row:
    """A dict, a text or a pair of texts, as a row."""
    if isinstance(item, Mapping):
        return {str(column): cell for column, cell in item.items()}
    if annotated := json_rows.annotated_row(item):
        return annotated
    if isinstance(item, list | tuple) and len(item) in (1, 2):
        return dict(zip(("text", "text_pair"), item, strict=False))
    if item is None or isinstance(item, str | float):
        return {"text": item}
    raise InputError(f"Item {number} is {item!r:.60}. Give a text, a pair of texts or a dict.")
