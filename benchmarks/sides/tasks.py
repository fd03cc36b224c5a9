"""plmforge on the tasks beyond classification, with its defaults unless an argument differs."""

import tempfile
import time
from itertools import accumulate
from pathlib import Path

import numpy as np

import plmforge
from benchmarks import task_scores
from benchmarks.harness import Result
from benchmarks.sets import load
from benchmarks.sides.embedding_peer import corpus_of, embedding_units
from plmforge.jobs.train import train

ANSWERS = {"multilabel": "labels", "regression": "label", "choice": "label", "rerank": "score"}


def tags_of(words: list[str], entities: list[dict]) -> list[str]:
    """A word that an entity touches is in it."""
    starts, tags = [*accumulate((len(word) + 1 for word in words), initial=0)], ["O"] * len(words)
    for entity in entities:
        first, last = np.searchsorted(starts, [entity["start"], entity["end"] - 1], "right") - 1
        for place in range(first, last + 1):
            tags[place] = f"{'I' if place > first else 'B'}-{entity['label']}"
    return tags


def units_of(model, task: str, folder: str, split: str) -> np.ndarray:
    rows = load(folder, split)
    if task in ("embedding", "retrieval"):
        return embedding_units(model.embed, task, rows, corpus_of(folder, task))
    found = model.predict(rows)
    if task == "ner":
        answers = [tags_of(r["tokens"], f["entities"]) for r, f in zip(rows, found, strict=True)]
    else:
        answers = [each["answer"] or "" if task == "qa" else each[ANSWERS[task]] for each in found]
    return task_scores.units(task, rows, answers)


def accuracy(folder: str, task: str, search: bool = False, out: str = "", **options) -> Result:
    """A `search` run never reads test. Only scored pairs need to be told their task."""
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        model = train(
            Path(folder, "train.jsonl"),
            dev=Path(folder, "dev.jsonl"),
            out=out or Path(scratch, "model"),
            task=task if task == "embedding" else None,
            overwrite=True,
            **options,
        )
        report = model.report
        seconds = time.perf_counter() - start
        model = plmforge.load(out, device=options["device"]) if out else model  # As users will.
        result = {"seconds": seconds, "history": report["history"]}
        result |= {
            "dev": 100 * report["metrics"][report["metric"]],
            "int8": bool(model.bundle.int8),
        }
        return (
            result if search else result | {"units": units_of(model, task, folder, "test").tolist()}
        )
