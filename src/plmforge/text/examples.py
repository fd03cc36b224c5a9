"""From a table's rows to texts and labels."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plmforge.support.console import note, warn
from plmforge.support.errors import InputError, listing
from plmforge.text.columns import ColumnFinder, Columns
from plmforge.text.readers.source import MAX_FIELD_CHARACTERS, Row
from plmforge.text.tables import Data, Table, is_path, open_table
from plmforge.text.windows import Text

SPREADSHEET_ERROR = re.compile(r"#(N/A|(REF|VALUE|NUM|NULL|DIV/0)!|NAME\?)")
TOTALS = re.compile(r"(grand )?(total|sum)s?:?", re.IGNORECASE)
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
        raise ValueError(f"{cell!r:.40} is a collection, where one value belongs")
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return str(cell).lower() if isinstance(cell, bool) else str(cell)


def row_text(row: Row, columns: Columns) -> Text:
    first = "\n".join(filter(None, (cell_text(row.get(name)) for name in columns.text)))
    return (first, cell_text(row.get(columns.pair))) if columns.pair else (first,)


def open_texts(
    data: Data, asked: Columns, trained: Columns | None, *, labelled: bool = False
) -> tuple[Table, Columns]:
    if isinstance(data, list | tuple) and any(
        isinstance(item, list | tuple) and len(item) == 2 for item in data
    ):
        asked = asked.but(text=("text",), pair="text_pair")  # Never ignore a pair's second text.
    table = open_table(data, [*asked.names(), *(trained.names() if trained else ())])
    finder = ColumnFinder(table.name, table.columns, table.sample)
    columns = finder.find(asked, trained, labelled=labelled)
    if labelled and not (asked.text or trained) and (unused := finder.unused_prose(columns)):
        note(f"{table.name}: not read: {listing(unused)}. See --text-column and --pair-column.")
    return table, columns


def texts_of(table: Table, columns: Columns) -> Iterator[tuple[tuple[int, Row], Text]]:
    for number, row in table:
        try:
            yield (number, row), row_text(row, columns)
        except ValueError as error:
            raise InputError(f"{table.place(number)}: {error}.") from None


def given_texts(data: Data, trained: Columns | None) -> list[Text]:
    """The texts of rows in memory. Here a string is a text, never a path."""
    data = [data] if isinstance(data, str) else list(data) if isinstance(data, Iterator) else data
    if hasattr(data, "__len__") and not len(data):
        return []
    plain = isinstance(data, list) and not (trained and trained.pair)
    if plain and all(type(item) is str and len(item) <= MAX_FIELD_CHARACTERS for item in data):
        return [(cell_text(item),) for item in data]  # There are no columns to find.
    return [text for _, text in texts_of(*open_texts(data, Columns(), trained))]


@dataclass
class Examples:
    name: str
    columns: Columns
    texts: list[Text] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    times: list[str] = field(default_factory=list)


def read_examples(data: Data, asked: Columns, trained: Columns | None = None) -> Examples:
    """Read one table, or a list of paths. Rows that lack a text or a label are reported."""
    several = isinstance(data, list | tuple) and data and all(map(is_path, data))
    examples = None
    for source in data if several else [data]:
        earlier = examples.columns if examples else trained
        table, columns = open_texts(source, asked, earlier, labelled=True)
        examples = examples or Examples(table.name, columns)
        _add_rows(examples, table, columns)
    assert examples
    return examples


def _add_rows(examples: Examples, table: Table, columns: Columns) -> None:
    skipped: dict[str, list[int]] = {"text": [], "label": []}
    before = len(examples.texts)
    shared: dict[str, str] = {}  # One copy of each label, however many rows there are.
    for index, ((number, row), text) in enumerate(texts_of(table, columns), start=1):
        try:
            label, group, time = (
                cell_text(row.get(name)) if name else ""
                for name in (columns.label, columns.group, columns.time)
            )
        except ValueError as error:
            raise InputError(f"{table.place(number)}: {error}.") from None
        label = "" if SPREADSHEET_ERROR.fullmatch(label) else label
        if index == table.count and TOTALS.fullmatch(text[0]):
            note(f"{table.place(number)}: skipped a closing row of totals.")
            continue
        if not (any(text) and label):
            skipped["label" if any(text) else "text"].append(number)
            continue
        if columns.time and not time:
            raise InputError(f"{table.place(number)}: {columns.time!r} is empty. Fill it in.")
        examples.texts.append(text)
        examples.labels.append(shared.setdefault(label, label))
        examples.groups.append(group)
        examples.times.append(time)
    if len(examples.texts) == before:
        raise InputError(
            f"{table.name} has no row with both a text and a label. Check the columns; in a "
            "spreadsheet, a formula counts only if its value was saved."
        )
    for role, numbers in skipped.items():
        if numbers:
            warn(
                f"{table.name}: skipped {len(numbers):,} of {table.count:,} rows for an empty "
                f"{role}, first at {table.unit} {numbers[0]}."
            )


def label_key(label: str) -> str:
    """One spelling for `Spam`, `spam ` and `spam.`, and for `1` and `1.0`."""
    folded = " ".join(unicodedata.normalize("NFKC", INVISIBLE.sub("", label)).casefold().split())
    return re.sub(r"^(-?\d+)[.,]0$|(?<=\w)\.$", r"\1", folded)


def find_classes(labels: Iterable[str], known: Sequence[str] = ()) -> list[str]:
    """The known classes, then the new ones in order, each under its commonest spelling."""
    spellings = {label_key(name): [name] for name in known}
    counts = Counter(labels)
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        forms = spellings.setdefault(label_key(label), [])
        if label not in forms:
            forms.append(label)
    merged = [forms for forms in spellings.values() if len(forms) > 1]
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
