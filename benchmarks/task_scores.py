"""Scores either side's answers, without the product's own metrics.

An answer becomes a row of numbers, so that a score can be taken again on resampled rows.
"""

import re
import string
from collections import Counter, defaultdict

import numpy as np
from scipy.stats import spearmanr
from seqeval.metrics.sequence_labeling import get_entities

RESAMPLES = 300


def squad_words(text: str) -> list[str]:
    bare = "".join(c for c in text.lower() if c not in string.punctuation)
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def word_f1(answer: str, truth: str) -> float:
    ours, theirs = squad_words(answer), squad_words(truth)
    shared = (Counter(ours) & Counter(theirs)).total()
    return 2 * shared / (len(ours) + len(theirs)) if ours and theirs else float(ours == theirs)


def _set_counts(ours: list, theirs: list) -> list[int]:
    return [2 * len(set(ours) & set(theirs)), len(set(ours)) + len(set(theirs))]


def _ndcg(gains: list[int], relevant: int) -> float:
    discounts = 1 / np.log2(np.arange(2, 12))
    return float(gains[:10] @ discounts[: len(gains)] / discounts[:relevant].sum())


def units(task: str, rows: list[dict], answers: list) -> np.ndarray:
    """`[units, 2]`: the two sums of a ratio, or for a correlation the answer and the truth."""
    if task == "retrieval":  # `answers` has each query's ten best texts.
        relevant = defaultdict(set)
        for row in rows:
            relevant[row["query"]].add(row["positive"])
        lists = zip(relevant.values(), answers, strict=True)
        return np.array([[_ndcg([t in r for t in best], len(r)), 1] for r, best in lists])
    pairs = list(zip(rows, answers, strict=True))
    if task == "rerank":
        ranked = defaultdict(list)
        for row, _ in sorted(pairs, key=lambda pair: -pair[1]):
            ranked[row["query"]].append(row["label"])
        return np.array([[_ndcg(g, sum(g)), 1] for _, g in sorted(ranked.items()) if any(g)])
    unit = {
        "multilabel": lambda row, answer: _set_counts(answer, row["labels"]),
        "ner": lambda row, tags: _set_counts(get_entities(tags), get_entities(row["tags"])),
        "choice": lambda row, answer: [answer == row["label"], 1],
        "qa": lambda row, answer: [
            max(word_f1(answer, truth["text"]) for truth in row["answers"] or [{"text": ""}]),
            1,
        ],
    }.get(task, lambda row, answer: [answer, row["label"]])
    return np.array([unit(row, answer) for row, answer in pairs], float)


def score(task: str, found: np.ndarray) -> float:
    if task in ("regression", "embedding"):
        return 100 * float(spearmanr(found[:, 0], found[:, 1])[0])
    return 100 * float(found[:, 0].sum() / max(found[:, 1].sum(), 1))


def difference(task: str, ours: list, theirs: list) -> tuple[float, float]:
    """The gain over the mean of each side's runs, and its paired bootstrap error."""
    sides = [[np.array(run) for run in side] for side in (ours, theirs)]
    count = len(sides[0][0])

    def gain(rows: np.ndarray) -> float:
        first, second = (np.mean([score(task, run[rows]) for run in side]) for side in sides)
        return float(first - second)

    draws = np.random.default_rng(0).integers(count, size=(RESAMPLES, count))
    return gain(np.arange(count)), float(np.std([gain(rows) for rows in draws]))
