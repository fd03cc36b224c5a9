"""The rows that `train` learns from, and those that it is judged on."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from plmforge.checkpoints.model import Checkpoint
from plmforge.checkpoints.seen_rows import was_trained_on
from plmforge.nn.layout import Ints
from plmforge.support.console import note, warn
from plmforge.support.errors import InputError, listing
from plmforge.tasks.classification import check_classes
from plmforge.text.columns import Columns
from plmforge.text.duplicates import plain_form
from plmforge.text.examples import Examples, class_ids, find_classes
from plmforge.text.split import find_groups, hold_out
from plmforge.text.windows import Text


@dataclass(frozen=True)
class Splits:
    columns: Columns
    labels: list[str]
    texts: list[Text]
    classes: Ints
    train: Ints
    dev: Ints

    @property
    def counts(self) -> Ints:
        return np.bincount(self.classes[self.train], minlength=len(self.labels))

    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps(self.labels).encode())
        for numbers in self.classes, self.train, self.dev:
            digest.update(numbers.tobytes())
        for text in self.texts:
            digest.update(repr(text).encode())
        return digest.hexdigest()


def make_splits(
    examples: Examples,
    dev: Examples | None,
    base: Checkpoint,
    seed: int,
    *,
    task_given: bool,
    least_dev: int = 0,
) -> Splits:
    """The classes of a base model that is already a classifier keep their places."""
    known = base.config.task.labels if base.config.task else ()
    labels = find_classes(examples.labels, known)
    if known and len(labels) > len(known):
        shared = class_ids(examples.labels, known).max() >= 0
        if shared or base.record:
            note(f"Classes added to the model's {len(known):,}: {listing(labels[len(known) :])}.")
        else:
            note(
                f"The published head is replaced: none of its labels, {listing(known, 4)}, occurs."
            )
            labels = labels[len(known) :]
    check_classes(examples, labels, task_given=task_given)
    classes = class_ids(examples.labels, labels)
    counts = np.bincount(classes)
    if np.median(counts[classes]) >= 20 and len(lone := np.flatnonzero(counts == 1)):
        names = listing((labels[index] for index in lone), 5)
        warn(f"{examples.name}: these labels have one row each, and may be slips: {names}.")
    columns = examples.columns.but(group=None, time=None)
    if dev:
        kept, dev_classes = known_rows(dev, labels)
        forms = set(map(plain_form, examples.texts))
        if repeated := sum(plain_form(text) in forms for text in kept):
            warn(f"{dev.name}: {repeated:,} rows repeat a training text, which flatters the score.")
        texts, classes = [*examples.texts, *kept], np.r_[classes, dev_classes]
        is_dev = np.arange(len(texts)) >= len(examples.texts)
        how = f"from {dev.name}"
    else:
        texts, seen = examples.texts, was_trained_on(base.private, examples.texts)
        is_dev = hold_out(examples, classes, find_groups(examples, classes), seen, seed, least_dev)
        how = "the latest" if examples.columns.time else "stratified, duplicates kept together"
        # A class that first appears late must still be learnt.
        late = is_dev & ~np.isin(classes, classes[~is_dev])
        if late.any():
            names = listing(labels[index] for index in np.unique(classes[late]))
            warn(f"Only the latest rows have {names}. Those rows are trained on, and not scored.")
            is_dev &= ~late
        if not is_dev.any():
            raise InputError(f"{examples.name}: the latest rows share no class with the rest.")
    splits = Splits(
        columns, labels, texts, classes, np.flatnonzero(~is_dev), np.flatnonzero(is_dev)
    )
    note(
        f"Split: {len(splits.train):,} rows in {len(labels):,} classes to train on, and "
        f"{len(splits.dev):,} to score on ({how})."
    )
    return splits


def known_rows(examples: Examples, labels: Sequence[str]) -> tuple[list[Text], Ints]:
    """The texts and the classes of the rows that have one of `labels`."""
    classes = class_ids(examples.labels, labels)
    if len(strangers := np.flatnonzero(classes < 0)):
        names = listing(dict.fromkeys(examples.labels[row] for row in strangers), 5)
        finding = (
            f"{examples.name}: {len(strangers):,} rows have labels unseen in training: {names}."
        )
        if len(strangers) == len(classes):
            raise InputError(f"{finding} Give it the same labels, such as {listing(labels[:3])}.")
        warn(f"{finding} They are left out.")
    return [examples.texts[row] for row in np.flatnonzero(classes >= 0)], classes[classes >= 0]
