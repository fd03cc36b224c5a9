"""JSON Lines and JSON. Both are read a row at a time, an array of rows too."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from plmforge.support.errors import InputError
from plmforge.text.readers.source import BLOCK_BYTES, Row, Source

MAX_NESTING = 100
MAX_VALUE_CHARACTERS = 200_000_000
BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
ANNOTATED = re.compile(r'\[\s*"(?:[^"\\]|\\.)*+"\s*,\s*\{\s*"entities"')
DECODER = json.JSONDecoder(strict=False, parse_constant=lambda _: None)


def read_json(source: Source) -> Iterator[tuple[int, Row]]:
    values = _Values(source)
    rest = iter(values)
    opening = [pair for pair in (next(rest, None), next(rest, None)) if pair]
    if len(opening) == 1 and not values.was_array and (held := _held_rows(opening[0][1])):
        yield from ((opening[0][0], row) for row in held)
        return
    for line, value in chain(opening, rest):
        value = annotated_row(value) or value
        if not isinstance(value, dict | str):
            raise InputError(
                f'{source.name}, line {line}: a row must be an object, such as {{"text": "..."}}.'
            )
        yield line, value if isinstance(value, dict) else {"text": value}


def annotated_row(value: Any) -> Row | None:
    """spaCy's `[text, {"entities": [...]}]`."""
    match value:
        case [str(text), {"entities": _} as rest]:
            return {"text": text, **rest}
    return None


def _held_rows(value: Any) -> list[Row]:
    """The rows of a file that is one object: `{"data": [rows]}`, or one list for each column."""
    if not isinstance(value, dict):
        return []
    if {"classes", "annotations"} <= value.keys():
        return [row for row in map(annotated_row, value["annotations"]) if row]
    if isinstance(value.get("data"), dict):  # One task of Label Studio.
        return []
    if {"columns", "data"} <= value.keys():  # This and the next are layouts of pandas.
        return [
            dict(zip(map(str, value["columns"]), cells, strict=True)) for cells in value["data"]
        ]
    if all(key.isdigit() and isinstance(row, dict) for key, row in value.items()):
        return list(value.values())
    columns = [list(v.values()) if isinstance(v, dict) else v for v in value.values()]
    lists = [v for v in value.values() if isinstance(v, list) and v]
    tables = [v for v in lists if all(isinstance(row, dict) for row in v)]
    if len(tables) == 1 and "text" not in value:
        return tables[0]
    if (
        not tables
        and "tokens" not in value
        and all(isinstance(c, list) and len(c) == len(columns[0]) for c in columns)
    ):
        return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return []


class _Values:
    """The top-level values of a file, or the items of its top-level arrays, with their lines."""

    def __init__(self, source: Source) -> None:
        self.name, self.was_array = source.name, False
        self._pieces = source.pieces(BLOCK_BYTES, by_line=False)
        self._text, self._at, self._line = "", 0, 1

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        in_array = False
        while mark := self._skip_to_value():
            if mark == ("]" if in_array else "[") and not ANNOTATED.match(self._text, self._at):
                in_array, self.was_array = not in_array, True
                self._advance(self._at + 1)
            else:
                yield self._line, self._value()
        if in_array:
            raise self._error("the array never closes. The file may be cut short")

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Double the unread text, so that a long value is parsed only a few times."""
        unread = self._text[self._at :]
        if len(unread) > MAX_VALUE_CHARACTERS:
            raise self._error(f"one value is over the limit of {MAX_VALUE_CHARACTERS:,} characters")
        more = "".join(next(self._pieces, "") for _ in range(1 + len(unread) // BLOCK_BYTES))
        if more:
            self._text, self._at = unread + more, 0
        return bool(more)

    def _skip_to_value(self) -> str:
        while True:
            gap = BETWEEN_VALUES.match(self._text, self._at)
            self._advance(gap.end() if gap else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> Any:
        too_deep = f"JSON is nested past the limit of {MAX_NESTING} levels"
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
                break
            except RecursionError:
                raise self._error(too_deep) from None
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 20
                if not (cut_short and self._read_more()):
                    self._advance(error.pos if not cut_short else self._at)
                    raise self._error(f"not valid JSON ({error.msg.removesuffix(' at')})") from None
        brackets = sum(self._text.count(mark, self._at, end) for mark in "[{")
        if brackets > MAX_NESTING and _depth(value) > MAX_NESTING:
            raise self._error(too_deep)
        self._advance(end)
        return value

    def _error(self, cause: str) -> InputError:
        return InputError(f"{self.name}, line {self._line}: {cause}.")


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [v for item in level for v in (item.values() if isinstance(item, dict) else item)]
    return depth
