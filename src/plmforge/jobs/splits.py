"""The rows that `train` learns from, and those that it is judged on."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np

from plmforge.checkpoints.model import Checkpoint, TaskConfig
from plmforge.checkpoints.seen_rows import was_trained_on
from plmforge.jobs.new_task import task_config
from plmforge.nn.layout import Ints
from plmforge.recipes.fine_tuning import FineTuning
from plmforge.support.console import note, warn
from plmforge.support.errors import InputError, listing
from plmforge.tasks.classification import is_skewed
from plmforge.tasks.kinds import task_for
from plmforge.tasks.lexical import with_candidates
from plmforge.tasks.task import Task
from plmforge.text.cells import class_ids
from plmforge.text.columns import Columns
from plmforge.text.duplicates import plain_form
from plmforge.text.examples import Examples
from plmforge.text.split import Mask, dev_size, find_groups, hold_out
from plmforge.text.windows import Text


@dataclass(frozen=True)
class Splits:
    task: Task
    metric: str
    rows: Examples
    classes: Ints
    """Each row's class. For other tasks, all are 0."""
    train: Ints
    dev: Ints
    unlabelled: Ints = field(default_factory=lambda: np.arange(0))

    @property
    def texts(self) -> list[Text]:
        return self.rows.texts

    @property
    def columns(self) -> Columns:
        return self.rows.columns.but(group=None, time=None)

    @property
    def classifies(self) -> bool:
        return self.rows.kind == "classification"

    @property
    def truths(self) -> Any:
        return self.classes if self.classifies else self.rows.labels

    @property
    def counts(self) -> Ints:
        count = self.task.config.outputs if self.classifies else 1
        return np.bincount(self.classes[self.train], minlength=count)

    def with_unlabelled(self, texts: Sequence[Text]) -> Splits:
        labels = [*self.rows.labels, *[self.task.nothing] * len(texts)]
        return replace(
            self,
            rows=replace(self.rows, texts=[*self.texts, *texts], labels=labels),
            classes=np.pad(self.classes, (0, len(texts))),
            unlabelled=len(self.texts) + np.arange(len(texts)),
        )

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.task.config.model_dump_json().encode())
        for numbers in self.train, self.dev, self.unlabelled:
            digest.update(numbers.tobytes())
        for row in zip(self.texts, self.rows.labels, strict=True):
            digest.update(repr(row).encode())
        return digest.hexdigest()


def make_splits(
    examples: Examples,
    dev: Examples | None,
    base: Checkpoint,
    asked: FineTuning,
    *,
    task_given: bool,
    least_dev: int = 0,
    earlier: Sequence[Splits] = (),
) -> Splits:
    """A text that `earlier` tasks of the same encoder also have stays on the side it has there."""
    config = task_config(examples, base, asked, task_given=task_given)
    examples, labels = usable_rows(examples, config), config.labels
    task, classes = task_for(config, base, examples), classes_of(examples, config)
    metric = task.metric_name(asked.metric) if asked.metric else None
    counts = np.bincount(classes)
    if np.median(counts[classes]) >= 20 and len(lone := np.flatnonzero(counts == 1)):
        names = listing((labels[index] for index in lone), 5)
        warn(f"{examples.name}: these labels have one row each, and may be slips: {names}.")
    if dev:
        dev = usable_rows(dev, config)
        if type(task_for(config, base, dev)) is not type(task):
            raise InputError(f"Only one of {examples.name} and {dev.name} has scores.")
        if repeated := _among(dev, examples.texts).sum():
            warn(f"{dev.name}: {repeated:,} rows repeat a training text, which flatters the score.")
        is_dev = np.arange(len(classes) + len(dev.texts)) >= len(classes)
        examples, classes = examples + dev, np.r_[classes, classes_of(dev, config)]
        how = f"from {dev.name}"
    else:
        groups, seen = find_groups(examples, classes), was_trained_on(base.private, examples.texts)
        seen |= _among(examples, (each.texts[row] for each in earlier for row in each.train))
        is_dev = _among(examples, (each.texts[row] for each in earlier for row in each.dev))
        is_dev = np.isin(groups, groups[is_dev])
        if is_dev.sum() < dev_size(len(is_dev)) / 2:
            is_dev |= hold_out(examples, classes, groups, seen, asked.seed, least_dev)
        how = "stratified, duplicates" if classes.any() else "related rows"
        how = "the latest" if examples.columns.time else f"{how} kept together"
        # A class that first appears late must still be learnt.
        late = is_dev & ~np.isin(classes, classes[~is_dev])
        if late.any():
            names = listing(labels[index] for index in np.unique(classes[late]))
            warn(f"Only the latest rows have {names}. Those rows are trained on, and not scored.")
            is_dev &= ~late
        if not is_dev.any():
            raise InputError(f"{examples.name}: the latest rows share no class with the rest.")
    train, held_out = np.flatnonzero(~is_dev), np.flatnonzero(is_dev)
    within = f" in {len(labels):,} classes" * (config.kind == "classification")
    note(
        f"Split: {len(train):,} rows{within} to train on, and "
        f"{len(held_out):,} to score on ({how})."
    )
    metric = metric or usual_metric(task, classes[train])
    return Splits(task, metric, examples, classes, train, held_out)


def _among(examples: Examples, texts: Iterable[Text]) -> Mask:
    forms = set(map(plain_form, texts))
    return np.array([bool(forms) and plain_form(text) in forms for text in examples.texts])


def usual_metric(task: Task, classes: Ints) -> str:
    return "macro_f1" if is_skewed(np.bincount(classes)) else task.metrics_to_choose[0]


def classes_of(examples: Examples, task: TaskConfig) -> Ints:
    if task.kind == "classification":
        return class_ids(examples.labels, task.labels)
    return np.zeros(len(examples.texts), np.int64)


def usable_rows(examples: Examples, task: TaskConfig) -> Examples:
    """A classifier cannot use labels that it lacks. A reranker needs documents to rank."""
    if task.kind == "rerank":
        return with_candidates(examples)
    if (known := classes_of(examples, task) >= 0).all():
        return examples
    names = listing(dict.fromkeys(compress(examples.labels, ~known)), 5)
    finding = f"{examples.name}: {(~known).sum():,} rows have labels unseen in training: {names}."
    if not known.any():
        raise InputError(f"{finding} Give it the same labels, such as {listing(task.labels[:3])}.")
    warn(f"{finding} They are left out.")
    return examples.select(np.flatnonzero(known))
