"""Reads a time column well enough to order the rows."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
from dateutil import parser
from numpy.typing import NDArray

from plmforge.support.errors import InputError

NO_YEAR = datetime(4, 1, 1)
NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d+)?")
MONTH_AND_YEAR = re.compile(r"(\d{1,2})[./-]((?:19|20)\d\d)")
DAY_AND_MONTH = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2\d{2,4}(?!\d)")


def time_order(values: Sequence[str], column: str) -> NDArray[np.float64]:
    """A number for each value that rises with time."""
    distinct = dict.fromkeys(values)
    if all(map(NUMBER.fullmatch, distinct)) and not all(map(MONTH_AND_YEAR.fullmatch, distinct)):
        return np.array(values, dtype=np.float64)
    day_first = _is_day_first([m for v in distinct if (m := DAY_AND_MONTH.match(v))], column)
    seconds = {value: _seconds(value, day_first, column) for value in distinct}
    return np.array([seconds[value] for value in values])


def _is_day_first(dates: list[re.Match[str]], column: str) -> bool:
    day_first = any(int(date[1]) > 12 or date[2] == "." for date in dates)
    month_first = any(int(date[3]) > 12 for date in dates)
    unclear = next((date for date in dates if int(date[1]) != int(date[3])), None)
    if unclear and day_first == month_first:
        raise InputError(
            f"In {column!r}, dates such as {unclear[0]} may have the day or the month first. "
            "Write them as 2024-01-31."
        )
    return day_first


def _seconds(value: str, day_first: bool, column: str) -> float:
    text = MONTH_AND_YEAR.sub(r"\2-\1-1", value) if MONTH_AND_YEAR.fullmatch(value) else value
    with suppress(ValueError, OverflowError):
        day_first = day_first and bool(DAY_AND_MONTH.match(text))
        moment = parser.parse(text, default=NO_YEAR, dayfirst=day_first)
        if moment.year != NO_YEAR.year:
            return float(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
    raise InputError(
        f"In {column!r}, {value[:40]!r} is not a date with a clear year. Write it as 2024-01-31."
    )
