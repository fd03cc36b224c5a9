"""The command line that repeats a call."""

import inspect
import os
import shlex
from collections.abc import Callable, Mapping
from typing import Any

from plmforge.support.overrides import flattened


def command_line(job: Callable[..., Any], arguments: Mapping[str, Any]) -> str:
    """Rows that were given in memory appear as a word in capitals, to be replaced by a file."""
    words = ["plmforge", job.__name__]
    for name, parameter in inspect.signature(job).parameters.items():
        value, option = arguments[name], f"--{name.replace('_', '-')}"
        is_plain = isinstance(value, str | int | float | None)
        if name == "overwrite" or (is_plain and value == parameter.default):
            continue
        if value is True:
            words.append(option)
        elif parameter.kind is parameter.KEYWORD_ONLY:
            words += [word for item in _items(name, value) for word in (option, item)]
        else:
            words += [
                f"./{item}" if item[:1] == "-" != item else item for item in _items(name, value)
            ]
    return shlex.join(words)


def _items(name: str, value: Any) -> list[str]:
    if name == "set" and isinstance(value, Mapping):
        return [f"{key}={_setting(own)}" for key, own in flattened(value).items()]
    if isinstance(value, str | int | float | os.PathLike):
        return [str(value)]
    if not isinstance(value, list | tuple):
        return [name.upper()]
    holds_rows = name in ("data", "dev", "corpus") and not all(map(_names_files, value))
    return [name.upper()] if holds_rows else [*map(str, value)]


def _names_files(item: Any) -> bool:
    """It may be a pattern, or carry a task's name or a weight."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    forms = item, item.partition("=")[2], item.rpartition(":")[0]
    is_pattern = "*" in item and " " not in item
    return item == "-" or is_pattern or any(os.path.exists(os.path.expanduser(f)) for f in forms)  # noqa: PTH110, PTH111


def _setting(value: Any) -> str:
    return f"[{','.join(map(str, value))}]" if isinstance(value, list | tuple) else str(value)
