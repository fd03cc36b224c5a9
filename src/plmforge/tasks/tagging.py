"""Entities as spans of characters, from a tag for each word."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from plmforge.checkpoints.model import TaskConfig
from plmforge.tasks.metrics import set_metrics, set_table
from plmforge.tasks.task import (
    Encoded,
    Floats,
    Metrics,
    Prediction,
    Scores,
    Tallies,
    Targets,
    Task,
    log_softmax,
)
from plmforge.text.cells import label_key
from plmforge.text.tags import Tag, parse_tag, spans_of
from plmforge.text.windows import Ints
from plmforge.text.words import END, LEADS, START

Found = tuple[int, int, int, float]
"""The start, the end, the type and the score."""

# Only a word's first token is read. The others are taught too, so that any reader agrees.
FOLLOWER_WEIGHT = 0.2
OUTSIDE_SHIFTS = (0.0, -0.5, -1.0, -1.5, -2.0, 0.5)
FEWEST_ENTITIES_TO_TUNE = 30


def tag_names(types: Sequence[str]) -> tuple[str, ...]:
    return ("O", *(f"{prefix}-{name}" for name in types for prefix in "BI"))


@dataclass(frozen=True)
class Tagging(Task):
    """A truth is a list of spans. A last type stands for those that the model lacks."""

    metrics_to_choose = "f1", "macro_f1"
    blank: ClassVar[Prediction] = {"entities": []}

    @cached_property
    def tags(self) -> list[Tag]:
        """A published label that is no tag, such as `NOUN`, marks single words."""

        def read(name: str) -> Tag:
            with suppress(ValueError):
                return parse_tag(name)
            return "S", name

        return [read(name) for name in self.config.labels]

    @cached_property
    def types(self) -> list[str]:
        return list(dict.fromkeys(name for _, name in self.tags if name))

    @cached_property
    def _places(self) -> dict[str, int]:
        return {label_key(name): index for index, name in enumerate(self.types)}

    def _type(self, name: str) -> int:
        return self._places.get(label_key(name), len(self.types))

    @cached_property
    def _barred(self) -> NDArray[np.bool_]:
        """`[tag before, tag]`. A last row is the start of a text."""
        before = [*self.tags, ("O", "")]
        return np.array([[p == "I" and name != t for p, name in self.tags] for _, t in before])

    def targets(self, encoded: Encoded, truths: Sequence[Any]) -> Targets:
        words = encoded.texts.words
        assert words is not None
        tags = np.full(len(words), self.tags.index(("O", "")))
        edges = np.cumsum(encoded.sizes)[:-1]
        for own, marks, spans in zip(
            *(np.split(a, edges) for a in (words, tags)), truths, strict=True
        ):
            # Spans do not overlap, so a word can only lie in the first that ends after it starts.
            if not (known := [s for s in spans if self._type(s[2]) < len(self.types)]):
                continue
            starts, ends, names = zip(*known, strict=True)
            nearest = np.searchsorted(ends, own[:, START], "right").clip(max=len(known) - 1)
            first, last = np.array([starts, ends])[:, nearest]
            opens = (own[:, START] <= first) & np.r_[True, own[1:, START] != own[:-1, START]]
            pairs = [[(p, self.types[self._type(name)]) for p in "IB"] for name in names]
            table = np.array([[self.tags.index(tag) for tag in pair] for pair in pairs])
            inside = (own[:, START] < last) & (own[:, END] > first)
            marks[inside] = table[nearest, opens.astype(int)][inside]
        weights = np.where(words[:, LEADS, None], 1, FOLLOWER_WEIGHT)
        return Targets("softmax", np.eye(len(self.tags), dtype=np.float32)[tags], weights)

    def _entities(self, outputs: Scores, encoded: Encoded) -> list[list[Found]]:
        words = encoded.texts.words
        assert words is not None
        leads = np.flatnonzero(words[:, LEADS])
        edges: Any = np.searchsorted(leads, np.r_[0, np.cumsum(encoded.sizes)])
        log_chances = log_softmax(outputs[leads])
        best = log_chances.argmax(1)
        if not self.config.lenient:
            before = np.roll(best, 1)
            before[edges[edges < len(best)]] = len(self.tags)
            invalid = np.flatnonzero(self._barred[before, best])
            for text in np.unique(np.searchsorted(edges, invalid, "right")):
                own = slice(*edges[text - 1 : text + 1])
                best[own] = self._best_valid(log_chances[own])
        chances = np.exp(log_chances[np.arange(len(best)), best]).tolist()
        tags = [self.tags[index] for index in best.tolist()]
        starts, ends = words[leads, :LEADS].T.tolist()
        return [
            [
                (
                    starts[at + a],
                    ends[at + b - 1],
                    self._type(name),
                    sum(chances[at + a : at + b]) / (b - a),
                )
                for a, b, name in spans_of(tags[at:end])
            ]
            for at, end in pairwise(edges.tolist())
        ]

    def _best_valid(self, log_chances: Scores) -> Ints:
        """Viterbi's path, on which an `I` only continues an entity of its own type."""
        costs = np.where(self._barred, -np.inf, 0)
        totals, pointers = costs[-1] + log_chances[0], []
        for row in log_chances[1:]:
            paths = totals[:, None] + costs[:-1]
            pointers.append(paths.argmax(0))
            totals = paths.max(0) + row
        path = [totals.argmax()]
        for back in reversed(pointers):
            path.append(back[path[-1]])
        return np.array(path[::-1])

    def predictions(self, outputs: Scores, encoded: Encoded, top_k: int | None) -> list[Prediction]:
        return [
            {
                "entities": [
                    {"start": a, "end": b, "text": text[a:b], "label": self.types[t], "score": p}
                    for a, b, t, p in found
                ]
            }
            for (text,), found in zip(encoded.inputs, self._entities(outputs, encoded), strict=True)
        ]

    def tallies(self, outputs: Scores, encoded: Encoded, truths: Sequence[Any]) -> Tallies:
        counts = np.zeros((len(truths), 3, len(self.types) + 1))
        for own, found, spans in zip(counts, self._entities(outputs, encoded), truths, strict=True):
            given, true = {f[:3] for f in found}, {(a, b, self._type(name)) for a, b, name in spans}
            for row, entities in enumerate((given & true, given, true)):
                for *_, index in entities:
                    own[row, index] += 1
        return counts.reshape(len(truths), -1)

    def metrics(self, tallies: Tallies) -> Metrics:
        return set_metrics(tallies.sum(0).reshape(3, -1))

    def per_label(self, tallies: Tallies) -> dict[str, dict[str, float]]:
        return set_table([*self.types, "(unknown)"], tallies.sum(0).reshape(3, -1))

    def tuned(
        self, raw: Floats, encoded: Encoded, truths: Sequence[Any], metric: str
    ) -> TaskConfig:
        """The likeliest tags give too few entities for the best F1, so `O` gets a handicap."""
        outside = np.array([prefix == "O" for prefix, _ in self.tags])
        shifts = OUTSIDE_SHIFTS if sum(map(len, truths)) >= FEWEST_ENTITIES_TO_TUNE else [0.0]

        def score(config: TaskConfig) -> float:
            task = replace(self, config=config)
            return task.score(task.tallies(task.calibrated(raw), encoded, truths), metric)

        return max(
            (self.config.but(shifts=tuple((outside * s).tolist())) for s in shifts), key=score
        )
