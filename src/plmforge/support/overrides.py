"""Settings under dotted keys, as users write them after `--set`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from plmforge.support.errors import InputError, listing

Overrides = Mapping[str, Any] | Sequence[str] | None


def given_settings(overrides: Overrides, **options: Any) -> dict[str, Any]:
    """The options that are set, and then the overrides."""
    if not isinstance(overrides, Mapping):
        pairs = [overrides] if isinstance(overrides, str) else overrides or ()
        if malformed := [pair for pair in pairs if "=" not in pair]:
            raise InputError(f"--set takes key=value, and was given {listing(malformed)}.")
        overrides = dict(pair.split("=", 1) for pair in pairs)
    return {key: value for key, value in options.items() if value is not None} | flattened(
        overrides
    )


def split_off(given: Mapping[str, Any], group: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings outside a group, and those within it, without its name."""
    prefix = f"{group}."
    own = {key.removeprefix(prefix): v for key, v in given.items() if key.startswith(prefix)}
    return {key: v for key, v in given.items() if not key.startswith(prefix)}, own


def flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in table.items():
        key = prefix + name.strip().lower().replace("-", "_")
        if isinstance(value, Mapping) and value:
            flat |= flattened(value, f"{key}.")
        else:
            flat[key] = _read(value.strip()) if isinstance(value, str) else value
    return flat


def _read(text: str) -> Any:
    """Numbers and truth values stay text here: each setting's own type converts them."""
    if text[:1] + text[-1:] == "[]":
        return [item.strip().strip("'\"") for item in text[1:-1].split(",") if item.strip()]
    return {"none": None, "null": None, "{}": {}}.get(text.lower(), text)


def nested(settings: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A later setting replaces an earlier one, and all that lay under it."""
    root: dict[str, Any] = {}
    for key, value in settings:
        *path, leaf = key.split(".")
        table = root
        for name in path:
            if not isinstance(table.get(name), dict):
                table[name] = {}
            table = table[name]
        # An empty table switches a part on, and changes nothing in one that is on already.
        if value != {} or not isinstance(table.get(leaf), dict):
            table[leaf] = dict(value) if isinstance(value, dict) else value
    return root
