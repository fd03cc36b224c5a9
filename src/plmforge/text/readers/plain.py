"""Plain text: one text on each line, or one in each file of a folder."""

import re
from collections.abc import Iterator
from pathlib import Path

from plmforge.support.atomic import SCRATCH_SUFFIX
from plmforge.support.errors import InputError, listing, reading
from plmforge.text.readers.source import MAX_FIELD_CHARACTERS, Row, Source

FASTTEXT_LABEL = re.compile(r"(?:^|\s)__label__(\S+)")
SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx"}
HELD_OUT_NAMES = {"test", "testing", "dev", "val", "valid", "validation"}


def read_lines(source: Source) -> Iterator[tuple[int, Row]]:
    """A blank line before the last text is a row, so that output lines match input lines."""
    last = 0
    for number, line in enumerate(source.lines(), start=1):
        if text := line.strip():
            yield from ((blank, {"text": ""}) for blank in range(last + 1, number))
            last = number
            if labels := FASTTEXT_LABEL.findall(text):
                label = labels[0] if len(labels) == 1 else labels
                yield number, {"text": FASTTEXT_LABEL.sub("", text).strip(), "label": label}
            else:
                yield number, {"text": text}


def _is_ours(entry: Path) -> bool:
    """An `--out` inside the data's folder is not a class."""
    return entry.name.endswith(SCRATCH_SUFFIX) or (entry / "model.safetensors").exists()


def read_folder(folder: Path) -> Iterator[tuple[int, Row]]:
    """Each file is a text, and the subfolder that holds it is its label."""
    entries = [entry for entry in sorted(folder.iterdir()) if not _is_ours(entry)]
    names = [entry.name for entry in entries if entry.is_dir()]
    if {"train", "training"} & set(map(str.lower, names)) and any(
        name.lower() in HELD_OUT_NAMES for name in names
    ):
        raise InputError(
            f"{folder} holds the splits {listing(names)}, not classes. Name one of them."
        )
    number = 0
    for path in (file for entry in entries for file in sorted(entry.rglob("*")) or [entry]):
        parts = path.relative_to(folder).parts
        if not path.is_file() or any(p[0] == "." or p.lower() in SYSTEM_FILES for p in parts):
            continue
        source = Source(path)
        if source.suffix in (".csv", ".tsv", ".jsonl", ".parquet", ".xlsx"):
            raise InputError(
                f"{folder} holds the table {'/'.join(parts)}. Name the tables themselves, or give "
                "a folder with one subfolder of text files for each class."
            )
        with reading(path):
            text = next(source.pieces(MAX_FIELD_CHARACTERS + 1, by_line=False), "")
        if len(text) > MAX_FIELD_CHARACTERS:
            raise InputError(f"{path} is over the limit of {MAX_FIELD_CHARACTERS:,} characters.")
        number += 1
        row = {"file": "/".join(parts), "text": text.strip()}
        yield number, row | ({"label": parts[0]} if len(parts) > 1 else {})
