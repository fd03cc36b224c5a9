"""Rows of sources and targets, or plain documents, as pairs of tokens on two sides of a split."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from plmforge.checkpoints.model import Checkpoint
from plmforge.checkpoints.seen_rows import was_trained_on
from plmforge.nn.layout import Ints
from plmforge.objectives.writing import Pair
from plmforge.support.console import note, warn
from plmforge.support.errors import InputError
from plmforge.tasks.prompts import Prompter
from plmforge.text.columns import Columns
from plmforge.text.corpus.documents import TABLES, Reading, read_documents
from plmforge.text.corpus.sources import find_corpora
from plmforge.text.examples import Examples, read_examples
from plmforge.text.split import find_groups, hold_out
from plmforge.text.tables import Data, is_path
from plmforge.text.task_columns import Kind

MOST_CHARACTERS = 200_000_000


def is_plain_text(data: Data) -> bool:
    paths = data if isinstance(data, list | tuple) else [data]
    return bool(paths) and all(
        is_path(p) and not TABLES & {*PurePath(str(p).lower()).suffixes} for p in paths
    )


def read_written(
    data: Data, asked: Columns, trained: Columns | None, kind: Kind | None
) -> Examples:
    """Plain text has a document in each row, and no label column."""
    if kind != "lm" or asked.label or not is_plain_text(data):
        return read_examples(data, asked, trained, kind)
    corpora, size = find_corpora(data), 0
    rows = Examples(corpora[0].name, Columns(text=("text",)), kind="lm")
    for corpus in corpora:
        for document in filter(
            None, read_documents(corpus, Reading(text_column=asked.text, verbatim=True))
        ):
            rows.texts.append(("".join(document),))
            rows.places.append((corpus.name, len(rows.texts)))
            if (size := size + len(rows.texts[-1][0])) > MOST_CHARACTERS:
                raise InputError(
                    f"{corpus.name} has over {MOST_CHARACTERS:,} characters, which is too many to "
                    "hold in memory. `plmforge pretrain --model` streams any amount."
                )
    rows.labels, rows.groups, rows.times = ([""] * len(rows.texts) for _ in range(3))
    return rows


def split(
    rows: Examples, dev: Examples | None, base: Checkpoint | None, seed: int
) -> tuple[Examples, Examples]:
    """The rows to train on, and those to score on."""
    if dev and bool(dev.columns.label) != bool(rows.columns.label):
        raise InputError(f"Only one of {rows.name} and {dev.name} has prompts and completions.")
    if dev and (repeated := len({*dev.texts} & {*rows.texts})):
        warn(f"{dev.name}: {repeated:,} rows repeat a training text, which flatters the score.")
    if not dev:
        classes, seen = (
            np.zeros(len(rows.texts), np.int64),
            was_trained_on(base.private if base else {}, rows.texts),
        )
        held = hold_out(rows, classes, find_groups(rows, classes), seen, seed)
        rows, dev = rows.select(np.flatnonzero(~held)), rows.select(np.flatnonzero(held))
    note(f"Split: {len(rows.texts):,} rows to train on, and {len(dev.texts):,} to score on.")
    return rows, dev


def spread[Item](items: Sequence[Item], most: int) -> list[Item]:
    return [items[i] for i in np.linspace(0, len(items) - 1, min(most, len(items))).astype(int)]


def pairs_of(prompter: Prompter, rows: Examples, *, every_reference: bool = False) -> list[Pair]:
    if not rows.columns.label:
        return [pair for (text,) in rows.texts for pair in _windows(prompter, text)]
    try:
        sources = prompter.sources([text for (text,) in rows.texts])
    except InputError as error:
        raise InputError(f"{rows.name}: {error}") from None
    owned = [
        (i, t) for i, own in enumerate(rows.labels) for t in own[: None if every_reference else 1]
    ]
    pairs = []
    for (row, _), target in zip(owned, prompter.targets([text for _, text in owned]), strict=True):
        if len(target) > (room := prompter.room(sources[row])):
            raise InputError(
                f"{rows.name}: the target {rows.labels[row][0][:40]!r} has {len(target):,} "
                f"tokens, and {room:,} fit. Shorten it"
                + (", or cut the prompts with --max-length." if not prompter.has_decoder else ".")
            )
        pairs.append(Pair(sources[row], target))
    return pairs


def _windows(prompter: Prompter, document: str) -> list[Pair]:
    """Windows overlap by one token, so that each token is predicted once, and the end as well."""
    config = prompter.model.config
    if not config.network.encoder.causal:
        raise InputError(
            f"{prompter.model.name} needs sources with targets. For plain text, use `pretrain`."
        )
    opening = prompter.frame[0][-1:] or [config.network.start]
    tokens = np.array([*opening, *prompter.targets([document])[0]])
    step = max(1, min(config.window, prompter.cut or config.window) - 1)
    return [
        Pair(tokens[at : at + 1], tokens[at + 1 : at + 1 + step])
        for at in range(0, len(tokens) - 1, step)
    ]


@dataclass(frozen=True)
class Paired:
    pairs: list[Pair]
    train: Ints
    dev: Ints

    @classmethod
    def of(cls, prompter: Prompter, train: Examples, dev: Examples) -> Paired:
        first, second = pairs_of(prompter, train, every_reference=True), pairs_of(prompter, dev)
        return cls(first + second, np.arange(len(first)), len(first) + np.arange(len(second)))

    @property
    def training(self) -> list[Pair]:
        return self.pairs[: len(self.train)]
