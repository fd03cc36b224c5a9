"""The one error that users see, and helpers to word it."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad input. The message names the place, the cause and the mend."""


def listing(names: Iterable[object], most: int = 12) -> str:
    """Quote the first few names. Users' text is shortened, and its control codes escaped."""
    quoted = [repr(str(name)[:100]) for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def unknown(kind: str, name: str, choices: Iterable[str]) -> InputError:
    known = list(choices)
    close = difflib.get_close_matches(name, known, n=1)
    mend = f"Did you mean {close[0]!r}?" if close else f"Choose from {listing(known, 30)}."
    return InputError(f"There is no {kind} {name!r}. {mend}")


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Blame the file for whatever a parser raises: each library has its own kinds of error."""
    try:
        yield
    except InputError, MemoryError:
        raise
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0][:300]
        raise InputError(f"{what} cannot be read: {cause}") from error
