"""`evaluate`: a model's scores on labelled data."""

from typing import Any

import numpy as np

from plmforge.checkpoints.seen_rows import was_trained_on
from plmforge.jobs.inputs import Names, counted
from plmforge.jobs.load import load
from plmforge.jobs.score_corpus import score_corpus
from plmforge.support.atomic import PathLike
from plmforge.support.console import warn
from plmforge.support.errors import InputError, listing
from plmforge.tasks.metrics import all_scores
from plmforge.text.columns import Columns
from plmforge.text.examples import class_ids, find_classes, read_examples
from plmforge.text.tables import Data


def evaluate(
    model: PathLike,
    data: Data,
    *,
    text_column: Names = None,
    pair_column: str | None = None,
    label_column: str | None = None,
    max_length: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
) -> dict[str, Any]:
    """Return `{"task", "count", "metrics"}`. A label that the model lacks counts as a mistake.

    A masked-word model is scored on plain text, and its `count` is of tokens.
    """
    loaded = load(model, max_length=max_length, device=device, precision=precision, threads=threads)
    if loaded.fills_masks and not label_column:
        return score_corpus(loaded, data, text_column)
    task = loaded.task
    asked = Columns.asked(text_column, pair_column, label=label_column)
    examples = read_examples(data, asked, loaded.columns)
    count = len(examples.texts)
    classes = find_classes(examples.labels, task.labels)
    true = class_ids(examples.labels, classes)
    if strangers := np.count_nonzero(true >= len(task.labels)):
        finding = (
            f"{examples.name}: {strangers:,} of {count:,} rows have labels that the model lacks: "
            f"{listing(classes[len(task.labels) :], 5)}."
        )
        if strangers == count:
            raise InputError(f"{finding} Its own are {listing(task.labels, 5)}.")
        warn(f"{finding} They count as mistakes.")
    if seen := np.count_nonzero(was_trained_on(loaded.bundle.private, examples.texts)):
        warn(f"{examples.name}: the model was trained on the text of {seen:,} of {count:,} rows.")

    predictions = loaded.predict_stream(enumerate(examples.texts), top_k=1)
    best = [prediction["top_k"][0] for _, prediction in counted(predictions, count, "Scoring")]
    predicted = class_ids([choice["label"] for choice in best], classes)
    confidence = np.array([choice["score"] for choice in best])
    metrics = all_scores(true, predicted, confidence, task.threshold)
    return {"task": task.kind, "count": count, "metrics": metrics}
