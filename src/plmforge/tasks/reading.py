"""The span of a context that answers a question, or none (Rajpurkar et al. 2018)."""

import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from plmforge.checkpoints.model import TaskConfig
from plmforge.tasks.metrics import best_cut
from plmforge.tasks.task import (
    Encoded,
    Floats,
    Metrics,
    Prediction,
    Scores,
    Tallies,
    Targets,
    Task,
    softmax,
)
from plmforge.text.windows import Windows
from plmforge.text.words import END, START

LONGEST_ANSWER = 40
NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def answer_words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(NO_PUNCTUATION)).split()


def overlap_f1(ours: Sequence[Any], theirs: Sequence[Any]) -> float:
    shared = (Counter(ours) & Counter(theirs)).total()
    return 2 * shared / (len(ours) + len(theirs)) if ours or theirs else 1.0


def answer_scores(answer: str, truths: Sequence[str]) -> tuple[float, float]:
    """SQuAD's F1 and exact match, against the best of the `truths`."""
    ours, theirs = answer_words(answer), [*filter(None, map(answer_words, truths))] or [[]]
    return max(overlap_f1(ours, words) for words in theirs), float(ours in theirs)


@dataclass(frozen=True)
class Reading(Task):
    """An input is a question and its context. A truth is a list of spans, each a right answer."""

    metrics_to_choose = "f1", "exact_match"
    blank: ClassVar[Prediction] = {"answer": None, "start": None, "end": None, "score": None}

    def _allowed(self, texts: Windows) -> NDArray[np.bool_]:
        """The context's tokens, and each window's first, which stands for no answer there."""
        assert texts.words is not None
        allowed = texts.words[:, END] > texts.words[:, START]
        allowed[texts.token_edges[:-1]] = True
        return np.asarray(allowed)

    def targets(self, encoded: Encoded, truths: Sequence[Any]) -> Targets:
        texts = encoded.texts
        assert texts.words is not None
        wanted = np.zeros((len(texts.ids), 2), np.float32)
        owners = texts.windows_of(np.arange(len(texts)))[1]
        for owner, (at, end) in zip(owners, pairwise(texts.token_edges), strict=True):
            starts, ends, first, last = *texts.words[at:end, :2].T, 0, 0
            for start, stop in truths[owner][:1]:
                inside = np.flatnonzero((ends > start) & (starts < stop))
                whole = len(texts.lengths) == len(texts) or (
                    starts[starts >= 0].min(initial=stop) <= start and ends.max() >= stop
                )
                first, last = inside[[0, -1]] if len(inside) and whole else (0, 0)
            wanted[at + first, 0] = wanted[at + last, 1] = 1
        windows = np.repeat(np.arange(len(texts.lengths)), texts.lengths)
        return Targets("listwise", wanted, allowed=self._allowed(texts)[:, None], groups=windows)

    def _spans(self, outputs: Scores, encoded: Encoded) -> Iterator[tuple[Prediction, float]]:
        """Each best answer, and its lead over the least sure window's score for none."""
        texts = encoded.texts
        assert texts.words is not None
        logits = np.where(self._allowed(texts)[:, None], outputs, -np.inf)
        nulls, inside = logits[texts.token_edges[:-1]].sum(1), logits.copy()
        inside[texts.token_edges[:-1]] = -np.inf
        for (_, context), windows in zip(encoded.inputs, pairwise(texts.window_edges), strict=True):
            best, found = -np.inf, self.blank
            for at, end in pairwise(texts.token_edges[windows[0] : windows[1] + 1]):
                ends = np.r_[inside[at:end, 1], np.full(LONGEST_ANSWER - 1, -np.inf)]
                sums = inside[at:end, :1] + sliding_window_view(ends, LONGEST_ANSWER)
                first, more = divmod(int(sums.argmax()), LONGEST_ANSWER)
                if sums[first, more] > best:
                    best, chances = sums[first, more], softmax(logits[at:end].T)
                    a, b = texts.words[[at + first, at + first + more], [START, END]].tolist()
                    score = float(chances[0, first] * chances[1, first + more])
                    found = {"answer": context[a:b], "start": a, "end": b, "score": score}
            yield found, float(max(best, -1e9) - nulls[slice(*windows)].min())

    def predictions(self, outputs: Scores, encoded: Encoded, top_k: int | None) -> list[Prediction]:
        least = -np.inf if self.config.threshold is None else self.config.threshold
        return [
            dict(found if lead >= least else self.blank)
            for found, lead in self._spans(outputs, encoded)
        ]

    def _tallies(
        self, found: Sequence[Prediction], encoded: Encoded, truths: Sequence[Any]
    ) -> Tallies:
        return np.array(
            [
                (*answer_scores(own["answer"] or "", [context[a:b] for a, b in spans]), bool(spans))
                for own, (_, context), spans in zip(found, encoded.inputs, truths, strict=True)
            ]
        )

    def tallies(self, outputs: Scores, encoded: Encoded, truths: Sequence[Any]) -> Tallies:
        return self._tallies(self.predictions(outputs, encoded, None), encoded, truths)

    def metrics(self, tallies: Tallies) -> Metrics:
        f1, exact, answerable = tallies.T
        found: Metrics = {"f1": float(f1.mean()), "exact_match": float(exact.mean())}
        if 0 < answerable.mean() < 1:
            found["answerable_f1"] = float(f1[answerable > 0].mean())
            found["unanswerable_accuracy"] = float(exact[answerable == 0].mean())
        return found

    def tuned(
        self, raw: Floats, encoded: Encoded, truths: Sequence[Any], metric: str
    ) -> TaskConfig:
        if self.config.threshold is None or all(truths):
            return self.config
        found, leads = zip(*self._spans(self.calibrated(raw), encoded), strict=True)
        tallies, order = self._tallies(found, encoded, truths), np.argsort(leads)[::-1]
        gains = tallies[:, self.metrics_to_choose.index(metric)] - (1 - tallies[:, 2])
        threshold = best_cut(np.array(leads)[order], np.r_[0, gains[order].cumsum()])
        return self.config.but(threshold=threshold)
