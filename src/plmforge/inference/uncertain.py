"""The rows to label next: those that the model is least sure of, and that are unlike."""

import heapq
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from plmforge.checkpoints.seen_rows import was_trained_on
from plmforge.inference.model import Model, overlapped, worded
from plmforge.support.console import note
from plmforge.support.errors import InputError
from plmforge.tasks.embedding import unit_length
from plmforge.tasks.multilabel import Multilabel
from plmforge.tasks.task import Encoded, Floats, Prediction, Scores, Task, sigmoid, softmax
from plmforge.text.duplicates import plain_form
from plmforge.text.windows import Text
from plmforge.text.words import LEADS

MOST_PICKS, CANDIDATES_A_PICK = 5000, 4
KINDS = "classification", "multilabel", "ner", "qa", "choice", "rerank"


def check_picking(model: Model, count: int) -> None:
    if not 1 <= count <= MOST_PICKS:
        raise InputError(f"--uncertain is {count}. Give 1 to {MOST_PICKS:,}.")
    if model.config.generation or model.fills_masks or model.task.config.kind not in KINDS:
        raise InputError(
            f"--uncertain needs a model that has a measure of doubt: {', '.join(KINDS)}."
        )


def pick[Item](
    model: Model, items: Iterable[tuple[Item, Text]], count: int, top_k: int | None
) -> Iterator[tuple[Item, Prediction]]:
    """The most useful first. Only the candidates are held, however many rows there are."""
    heap, forms, known = list[tuple[float, int, Item, Text, Prediction]](), set[str](), 0
    both = (((item, text), text) for item, text in items)
    answers = overlapped(partial(_answers, model, top_k), both)
    for number, ((item, text), (margin, found, seen)) in enumerate(answers):
        known += seen
        full = len(heap) == CANDIDATES_A_PICK * count
        if seen or not any(text) or (full and -margin <= heap[0][0]) or plain_form(text) in forms:
            continue
        forms.add(plain_form(text))
        heapq.heappush(heap, (-margin, -number, item, text, found))
        if full:
            forms.remove(plain_form(heapq.heappop(heap)[3]))
    if known:
        note(f"{known:,} rows are left out, since the model was trained on them.")
    if len(heap) < count:
        note(f"Only {len(heap):,} rows are new and distinct.")
    heap.sort(key=lambda entry: entry[:2], reverse=True)
    if heap:
        vectors = np.stack([*model.embed_stream((entry[3][:2] for entry in heap), None)])
        for index in _spread(vectors, 1 + np.array([entry[0] for entry in heap]), count):
            yield heap[index][2], heap[index][4]


def _answers(
    model: Model, top_k: int | None, texts: list[Text]
) -> Iterable[tuple[float, Prediction, bool]]:
    task, (outputs, encoded) = model.task, model.answer(texts)
    found = worded(task, task.predictions(outputs, encoded, top_k), texts, top_k)
    seen = was_trained_on(model.bundle.private, texts).tolist()
    return zip(_margins(task, outputs, encoded).tolist(), found, seen, strict=True)


def _margins(task: Task, outputs: Scores, encoded: Encoded) -> Scores:
    """From 0 to 1: the lead of each row's closest decision over its runner-up."""
    if isinstance(task, Multilabel):
        chances, cuts = task.chances(outputs), np.array(task.config.thresholds or 0.5)
        return np.asarray(np.maximum((chances - cuts) / (1 - cuts), 1 - chances / cuts).min(1))
    match task.config.kind:
        case "rerank":
            return np.abs(2 * sigmoid(outputs[:, 0]) - 1)
        case "qa":  # A refusal has no score, so its best span speaks for it.
            always = type(task)(task.config.but(threshold=None))
            best = np.array([p["score"] or 0 for p in always.predictions(outputs, encoded, None)])
            return np.asarray(best if task.config.threshold is None else abs(2 * best - 1), float)
        case "choice":
            return np.array(
                [_lead(own[None])[0] for own in np.split(outputs[:, 0], encoded.starts[1:])]
            )
        case "ner":
            words = encoded.texts.words
            assert words is not None
            leads = np.where(words[:, LEADS], _lead(outputs), 1)
            return np.minimum.reduceat(leads, np.cumsum(encoded.sizes) - encoded.sizes)
    return _lead(outputs)


def _lead(logits: Scores) -> Scores:
    ranked = np.sort(np.pad(softmax(logits), ((0, 0), (1, 0))))
    return np.asarray(ranked[:, -1] - ranked[:, -2])


def _spread(vectors: Floats, doubts: Scores, count: int) -> Iterator[int]:
    """Each pick has the most doubt times distance from those before it."""
    units = unit_length(vectors - vectors.mean(0))
    distances = np.full(len(units), 2.0)
    for _ in range(min(count, len(units))):
        yield (best := int((distances * (doubts + 1e-6)).argmax()))
        distances = np.minimum(distances, (1 - units @ units[best]).clip(0))
        distances[best] = -np.inf
