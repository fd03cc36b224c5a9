"""From a table's rows to a task's texts and right answers."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from plmforge.support.console import note, warn
from plmforge.support.errors import InputError, listing
from plmforge.text.cells import cell_text, exact_text
from plmforge.text.columns import ColumnFinder, Columns, name_key
from plmforge.text.readers.source import MAX_FIELD_CHARACTERS, Row
from plmforge.text.tables import Data, Table, is_path, open_table
from plmforge.text.task_columns import WORD_LISTS, WRITING, Kind, find_columns, infer_task
from plmforge.text.truths import FALSE, READERS, TRUE, as_structure
from plmforge.text.windows import Ints, Text

TOTALS = re.compile(r"(grand )?(total|sum)s?:?", re.IGNORECASE)
PLAIN: Kind = "classification"
# Their answers are places in the text, or follow on from it, so it is read as it stands.
COUNTED = "ner", "qa", "lm"
PAIRED = "qa", "choice", "embedding", "rerank"
FEWEST_ARTICLES = 10


def row_text(row: Row, columns: Columns, kind: Kind = PLAIN) -> Text:
    read = exact_text if kind in COUNTED else cell_text
    cells = [row.get(name) for name in columns.text]
    if kind == "ner" and name_key(columns.text[0]) in WORD_LISTS:
        cells[0] = as_structure(cells[0])
    first = "\n".join(filter(None, map(read, cells)))
    if not columns.more:
        return (first, read(row.get(columns.pair))) if columns.pair else (first,)
    lists = (as_structure(row.get(name)) for name in columns.more)
    lists = (cell.get("text") if isinstance(cell, dict) else cell for cell in lists)
    more = [read(item) for cell in lists for item in (cell if isinstance(cell, list) else [cell])]
    while more and not more[-1]:
        more.pop()
    return first, read(row.get(columns.pair or "")), *more


def _open(
    data: Data, asked: Columns, trained: Columns | None
) -> tuple[Table, ColumnFinder, Columns]:
    if isinstance(data, list | tuple) and any(
        isinstance(item, list | tuple) and len(item) == 2 and not isinstance(item[1], dict)
        for item in data
    ):
        asked = asked.but(text=("text",), pair="text_pair")  # Never ignore a pair's second text.
    table = open_table(data, [*asked.names(), *(trained.names() if trained else ())])
    return table, ColumnFinder(table.name, table.columns, table.sample), asked


def open_texts(
    data: Data, asked: Columns, trained: Columns | None, kind: Kind = PLAIN
) -> tuple[Table, Columns]:
    table, finder, asked = _open(data, asked, trained)
    return table, find_columns(kind, finder, asked, trained, labelled=False)


def texts_of(
    table: Table, columns: Columns, kind: Kind = PLAIN
) -> Iterator[tuple[tuple[int, Row], Text]]:
    for number, row in table:
        try:
            yield (number, row), row_text(row, columns, kind)
        except ValueError as error:
            raise InputError(f"{table.place(number)}: {error}.") from None


def given_texts(data: Data, trained: Columns | None, kind: Kind = PLAIN) -> list[Text]:
    """The texts of rows in memory. Here a string is a text, never a path."""
    data = [data] if isinstance(data, str) else list(data) if isinstance(data, Iterator) else data
    if hasattr(data, "__len__") and not len(data):
        return []
    single = kind not in PAIRED and not (trained and trained.pair)
    plain, read = isinstance(data, list) and single, exact_text if kind in COUNTED else cell_text
    if plain and all(type(item) is str and len(item) <= MAX_FIELD_CHARACTERS for item in data):
        return [(read(item),) for item in data]  # There are no columns to find.
    return [text for _, text in texts_of(*open_texts(data, Columns(), trained, kind), kind)]


@dataclass
class Examples:
    name: str
    columns: Columns
    texts: list[Text] = field(default_factory=list)
    labels: list[Any] = field(default_factory=list)
    """Each row's right answer, in the form of its task."""
    groups: list[str] = field(default_factory=list)
    times: list[str] = field(default_factory=list)
    places: list[tuple[str, int]] = field(default_factory=list)
    """Each row's file, and its number there."""
    kind: Kind = PLAIN
    documents: list[str] = field(default_factory=list)
    """The collection in which the rows' queries search, if they come with one."""

    def _with_rows(self, change: Callable[[str], list[Any]]) -> Examples:
        rows: dict[str, Any] = {
            name: change(name) for name in ("texts", "labels", "groups", "times", "places")
        }
        return replace(self, **rows)

    def __add__(self, other: Examples) -> Examples:
        return self._with_rows(lambda name: getattr(self, name) + getattr(other, name))

    def select(self, rows: Ints) -> Examples:
        return self._with_rows(lambda name: [getattr(self, name)[row] for row in rows])


def read_examples(
    data: Data, asked: Columns, trained: Columns | None = None, kind: Kind | None = PLAIN
) -> Examples:
    """Read one table, or a list of paths. Without a `kind`, the first table shows it."""
    several = isinstance(data, list | tuple) and data and all(map(is_path, data))
    examples = None
    for source in data if several else [data]:
        earlier = examples.columns if examples else trained
        table, finder, wanted = _open(source, asked, earlier)
        if not kind:
            kind, wanted = ("embedding", wanted) if table.documents else infer_task(finder, wanted)
        columns = find_columns(kind, finder, wanted, earlier, labelled=True)
        if not asked.label and (true := f"input_{columns.label}") in table.columns:
            raise InputError(
                f"{table.name} looks like predict's output, whose {columns.label!r} is the model's "
                f"own. Name the true one with --label-column, such as {true}."
            )
        evident = asked.text or earlier or kind not in (PLAIN, "multilabel", "regression", *WRITING)
        if not evident and (unused := finder.unused_prose(columns)):
            note(f"{table.name}: not read: {listing(unused)}. See --text-column and --pair-column.")
        examples = examples or Examples(table.name, columns, kind=kind)
        if kind == "embedding" and bool(columns.label) != bool(examples.columns.label):
            raise InputError(f"Only one of {examples.name} and {table.name} has scores.")
        _add_rows(examples, table, columns)
    assert examples
    return examples


def _label_cell(row: Row, columns: Columns, kind: Kind, starts: str) -> Any:
    if columns.flags:
        marks = {name: cell_text(row.get(name)).lower() for name in columns.flags}
        if odd := [name for name, mark in marks.items() if mark not in TRUE | FALSE]:
            raise ValueError(f"{odd[0]!r} is {marks[odd[0]]!r:.40}, where 1 or 0 belongs")
        return [name for name, mark in marks.items() if mark in TRUE]
    cell = row.get(columns.label) if columns.label else 1  # A pair without a score is a match.
    if kind == "ner":
        return cell, row.get(columns.text[0])
    return (cell, row.get(starts)) if kind == "qa" else cell


def _add_rows(examples: Examples, table: Table, columns: Columns) -> None:
    kind, skipped = examples.kind, dict[str, list[int]](text=[], label=[])
    numbers, texts, cells, groups, times = [], [], [], [], []
    named = {name_key(column): column for column in table.columns}
    grouping = columns.group or (named.get("title") if kind == "qa" else None)
    has_text = all if kind in ("qa", "embedding", "rerank") else any
    number, before = 0, len(examples.texts)
    try:
        for index, ((number, row), text) in enumerate(texts_of(table, columns, kind), start=1):
            if index == table.count and TOTALS.fullmatch(text[0]):
                note(f"{table.place(number)}: skipped a closing row of totals.")
            elif not has_text(map(str.strip, text[:2])):
                skipped["text"].append(number)
            else:
                numbers.append(number)
                texts.append(text)
                cells.append(_label_cell(row, columns, kind, named.get("answer_start", "")))
                groups.append(cell_text(row.get(grouping or "")))
                times.append(cell_text(row.get(columns.time or "")))
        if not columns.group and len(set(groups)) < FEWEST_ARTICLES:
            groups = [_shared_part(text, kind) for text in texts]
        truths = READERS[kind](cells, texts)
        for number, text, group, time in zip(numbers, texts, groups, times, strict=True):
            if (truth := next(truths)) is None:
                skipped["label"].append(number)
                continue
            if columns.time and not time:
                raise ValueError(f"{columns.time!r} is empty. Fill it in")
            examples.texts.append(text)
            examples.labels.append(truth)
            examples.groups.append(group)
            examples.times.append(time)
            examples.places.append((table.name, number))
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(f"{table.place(number)}: {error}.") from None
    examples.documents += filter(None, map(cell_text, table.documents))
    if len(examples.texts) == before:
        raise InputError(
            f"{table.name} has no row with both a text and a label. Check the columns; in a "
            "spreadsheet, a formula counts only if its value was saved."
        )
    for role, places in skipped.items():
        if places:
            warn(
                f"{table.name}: skipped {len(places):,} of {table.count:,} rows for an empty "
                f"{role}, first at {table.unit} {places[0]}."
            )


def _shared_part(text: Text, kind: Kind) -> str:
    """Rows about one context, or for one query, stay on one side of a split."""
    return text[kind == "qa"] if kind in PAIRED else ""


def label_names(examples: Examples) -> list[str]:
    """Each use of a class, a label or a type of entity."""
    if examples.kind == PLAIN:
        return examples.labels
    return [item[2] if examples.kind == "ner" else item for own in examples.labels for item in own]
