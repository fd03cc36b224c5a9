"""What a task supplies. None of it needs torch, so that a model answers without that import."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from plmforge.checkpoints.model import Checkpoint, TaskConfig
from plmforge.support.errors import unknown
from plmforge.text.columns import name_key
from plmforge.text.windows import Ints, Text, Windows, members

Prediction = dict[str, Any]
Floats = NDArray[np.floating]
Scores = NDArray[np.float64]
Tallies = NDArray[Any]
"""A row of numbers for each example, from which every metric of any set of rows follows."""
Metrics = dict[str, float | None]
Link = Literal["softmax", "sigmoid", "listwise", "squared"]
"""How outputs become answers: `listwise` is a softmax down each group of rows."""

OTHER_SPELLINGS = {
    "acc": "accuracy",
    "em": "exact_match",
    **{f"f1_{mean}": f"{mean}_f1" for mean in ("macro", "micro", "weighted")},
    **{name: f"{name}@10" for name in ("ndcg", "mrr", "recall")},
}


@dataclass(frozen=True)
class Encoded:
    """Examples, and the texts that the encoder reads for them. A unit is a row of its outputs."""

    inputs: Sequence[Text]
    texts: Windows
    members: Ints
    """The texts of each example, one example after another. Examples may share a text."""
    counts: Ints

    @cached_property
    def starts(self) -> Ints:
        return np.cumsum(self.counts) - self.counts

    @cached_property
    def owners(self) -> Ints:
        """The example of each member."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @cached_property
    def sizes(self) -> Ints:
        """Tokens in each example."""
        return np.add.reduceat(self.texts.sizes[self.members], self.starts)

    def select(self, rows: Ints) -> Encoded:
        used, places = first_uses(self.members[members(self.starts[rows], self.counts[rows])])
        inputs = [self.inputs[row] for row in rows]
        return Encoded(inputs, self.texts.select(np.array(used)), places, self.counts[rows])


def first_uses[Item](items: Iterable[Item]) -> tuple[list[Item], Ints]:
    """The distinct items in order, and each item's place among them."""
    seen: dict[Item, int] = {}
    places = [seen.setdefault(item, len(seen)) for item in items]
    return list(seen), np.array(places, np.int64)


@dataclass(frozen=True)
class Targets:
    link: Link
    wanted: Floats
    """`[units, outputs]`, as probabilities or values."""
    weights: Floats | None = None
    """These and `allowed` broadcast to the shape of `wanted`."""
    allowed: NDArray[np.bool_] | None = None
    groups: Ints | None = None


@dataclass(frozen=True)
class Task:
    """`outputs` are `[units, outputs]`, calibrated unless they are called `raw`."""

    config: TaskConfig

    metrics_to_choose: ClassVar[tuple[str, ...]]
    """Each is at most 1, and higher is better. The first is the usual one."""
    blank: ClassVar[Prediction]
    """The prediction for an empty text."""
    nothing: ClassVar[Any] = ()
    """A truth that stands in for an unknown one."""
    ranks_answers: ClassVar[bool] = False
    """Whether it takes `top_k`."""
    compares_rows: ClassVar[bool] = False
    """Whether rows are judged against one another, and so must be tallied together."""

    def metric_name(self, spelling: str) -> str:
        key = name_key(spelling)
        name = key if key in self.metrics_to_choose else OTHER_SPELLINGS.get(key, key)
        if name not in self.metrics_to_choose:
            raise unknown(f"{self.config.kind} metric", spelling, self.metrics_to_choose)
        return name

    def passages(self, inputs: Sequence[Text]) -> tuple[Sequence[Text], Ints, Ints]:
        """What the encoder reads, with the `members` and `counts` of `Encoded`."""
        return inputs, np.arange(len(inputs)), np.ones(len(inputs), np.int64)

    def encode(self, model: Checkpoint, inputs: Sequence[Text]) -> Encoded:
        texts, *grouping = self.passages(inputs)
        return Encoded(inputs, model.tokenize(texts, located=self.config.per_token), *grouping)

    def units(self, encoded: Encoded) -> Ints:
        """Of each example, if no two share a text."""
        return encoded.sizes if self.config.per_token else encoded.counts

    def calibrated(self, raw: Floats) -> Scores:
        return np.asarray(
            raw.astype(np.float64) / self.config.temperature + (self.config.shifts or 0)
        )

    def scores(self, outputs: Scores) -> Scores:
        squash = {"Softmax": softmax, "Sigmoid": sigmoid}.get(self.config.squash or "")
        return squash(outputs) if squash else outputs

    def sureness(self, outputs: Scores, texts: Windows) -> Scores:
        """Each text's best probability, or the lowest of those of its tokens."""
        best = softmax(outputs).max(1)
        starts = texts.token_edges[texts.window_edges[:-1]]
        return np.minimum.reduceat(best, starts) if self.config.per_token else best

    def targets(self, encoded: Encoded, truths: Sequence[Any]) -> Targets:
        raise NotImplementedError

    def predictions(self, outputs: Scores, encoded: Encoded, top_k: int | None) -> list[Prediction]:
        raise NotImplementedError

    def tallies(self, outputs: Scores, encoded: Encoded, truths: Sequence[Any]) -> Tallies:
        raise NotImplementedError

    def metrics(self, tallies: Tallies) -> Metrics:
        raise NotImplementedError

    def score(self, tallies: Tallies, metric: str) -> float:
        return self.metrics(tallies)[metric] or 0.0

    def per_label(self, tallies: Tallies) -> dict[str, dict[str, float]]:
        return {}

    def tuned(
        self, raw: Floats, encoded: Encoded, truths: Sequence[Any], metric: str
    ) -> TaskConfig:
        """With the thresholds and the like that score best on these rows."""
        return self.config


def log_softmax(outputs: Scores) -> Scores:
    shifted = outputs - outputs.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def softmax(outputs: Scores) -> Scores:
    odds = np.exp(outputs - outputs.max(-1, keepdims=True))
    return np.asarray(odds / odds.sum(-1, keepdims=True))


def sigmoid(outputs: Scores) -> Scores:
    return np.asarray(np.exp(-np.logaddexp(0, -outputs)))


def ranked_labels(labels: Sequence[Any], scores: Scores, top_k: int) -> list[Prediction]:
    best = np.argsort(-scores, kind="stable")[:top_k].tolist()
    return [{"label": labels[index], "score": float(scores[index])} for index in best]
