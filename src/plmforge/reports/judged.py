"""A model's answers on labelled rows: all that a report or a comparison is made from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from plmforge.inference.model import CHUNK_ROWS, Model
from plmforge.reports.verdicts import Verdict, verdicts
from plmforge.support.console import progress
from plmforge.tasks import written
from plmforge.tasks.classification import class_counts, class_score
from plmforge.tasks.lexical import second_opinions
from plmforge.tasks.metrics import set_table
from plmforge.tasks.task import Encoded, Metrics, Scores, Tallies, Task
from plmforge.text.cells import class_ids, find_classes
from plmforge.text.examples import Examples
from plmforge.text.windows import Ints, members

LEAST_DOUBT, SECOND_OPINION_DISCOUNT = 0.5, 0.1
# An error of this many robust deviations is in full doubt. Half of it is the usual outlier.
FULL_DEVIATIONS, LEAST_LOSS_DEVIATION = 7, 0.25

Answered = tuple[slice, Scores, Encoded]


@dataclass(frozen=True)
class Judged:
    rows: Examples
    metric: str
    metrics: Metrics
    units: int
    """The parts that are independent: rows, or queries."""
    resampled: Callable[[Ints], float]
    """The metric on some units, which may repeat."""
    cost: float = 1
    """Of one unit to `resampled`, in numbers read."""
    verdicts: Sequence[Verdict] = ()
    per_label: dict[str, dict[str, float]] = field(default_factory=dict)
    baselines: dict[str, float] = field(default_factory=dict)
    threshold: float | None = None

    @property
    def score(self) -> float:
        return self.metrics[self.metric] or 0.0

    @property
    def checks_labels(self) -> bool:
        return bool(self.verdicts) and self.verdicts[0].doubt is not None

    def knowing(self, trained: Sequence[bool]) -> Judged:
        """A model learns most of the wrong labels that it is trained on, and hides them.

        So a class that it was taught and still does not give is in doubt, and a linear model
        that has not seen the row is asked too.
        """
        if self.rows.kind != "classification" or not (self.verdicts and any(trained)):
            return self
        names, classes = np.unique([own.label for own in self.verdicts], return_inverse=True)
        best, leads = second_opinions(self.rows.texts, classes)
        found = list(self.verdicts)
        for row in np.flatnonzero(trained).tolist():
            own, other = found[row], float(leads[row]) - SECOND_OPINION_DISCOUNT
            if own.doubt:
                found[row] = own._replace(doubt=max((1 + own.doubt) / 2, other))
            elif other > 0:
                found[row] = own._replace(doubt=other, rival=str(names[best[row]]))
        return replace(self, verdicts=found)

    def suspects(self) -> list[dict[str, Any]]:
        """The rows whose label is likely wrong, the likeliest first."""
        found = [
            (row, doubt)
            for row, own in enumerate(self.verdicts)
            # A reranker's mined negatives have no row, and no label of the user's.
            if (doubt := own.doubt or 0) >= LEAST_DOUBT and self.rows.places[row][1]
        ]
        return [
            self.quoted(row)
            | {
                "suggested": self.verdicts[row].rival or self.verdicts[row].answer,
                "doubt": round(doubt, 3),
            }
            for row, doubt in sorted(found, key=lambda each: -each[1])
        ]

    def quoted(self, row: int) -> dict[str, Any]:
        (file, number), (text, *others) = self.rows.places[row], self.rows.texts[row]
        pair = {"text_pair": others[0]} if others else {}
        return {
            "file": file,
            "row": number,
            "text": text,
            **pair,
            "label": self.verdicts[row].label,
        }


def answered(model: Model, task: Task, rows: Examples) -> Iterable[Answered]:
    """The outputs that `predict` words, in chunks."""
    *texts, last = rows.texts
    texts.append((*last, *rows.documents) if task.config.kind == "embedding" else last)
    step = len(texts) if task.compares_rows else CHUNK_ROWS
    with progress("Scoring") as show:
        for start in range(0, len(texts), step):
            yield (part := slice(start, start + step)), *model.answer(texts[part])
            show(min(1, part.stop / len(texts)))


def judge(
    task: Task, rows: Examples, chunks: Iterable[Answered], metric: str, *, each_row: bool = True
) -> Judged:
    """A class that the model lacks counts as a mistake."""
    truths: Any = rows.labels
    names, parts, found = list(task.config.labels), [], list[Verdict]()
    if classifies := task.config.kind == "classification":
        truths = class_ids(truths, names := find_classes(truths, names, silently=True))
    for part, outputs, encoded in chunks:
        parts.append(task.tallies(outputs, encoded, truths[part]))
        if each_row:
            found += verdicts(task, outputs, encoded, rows.labels[part], parts[-1])
    tallies, baselines = np.concatenate(parts), {}
    table = task.per_label(tallies)
    if classifies:
        table = set_table(names, class_counts(truths, tallies[:, 1].astype(np.int64), len(names)))
        commonest = np.full(len(truths), np.bincount(truths).argmax())
        baselines["Always the commonest class"] = class_score(metric, truths, commonest)
    if found and task.config.kind in ("regression", "embedding") and not task.compares_rows:
        ours, true = tallies.T
        if task.config.kind == "embedding" and np.ptp(ours):  # A cosine has a scale of its own.
            ours = np.polyval(np.polyfit(ours, true, 1), ours)
        errors = np.abs(ours - true)
        found = [v._replace(merit=-error) for v, error in zip(found, errors.tolist(), strict=True)]
        found = _doubted(found, errors, 0.1 * true.std())
    units, resampled = _resampling(task, tallies, metric)
    cost, threshold = tallies.size / units, task.config.threshold
    return Judged(
        rows,
        metric,
        task.metrics(tallies),
        units,
        resampled,
        cost,
        found,
        table,
        baselines,
        threshold,
    )


def _resampling(task: Task, tallies: Tallies, metric: str) -> tuple[int, Callable[[Ints], float]]:
    if not task.compares_rows:
        return len(tallies), lambda units: task.score(tallies[units], metric)
    ordered = tallies[np.argsort(tallies[:, 0], kind="stable")]
    _, starts, sizes = np.unique(ordered[:, 0], return_index=True, return_counts=True)

    def score(units: Ints) -> float:
        drawn = ordered[members(starts[units], sizes[units])]
        drawn[:, 0] = np.arange(len(units)).repeat(sizes[units])  # A query may come twice.
        return task.score(drawn, metric)

    return len(starts), score


def _doubted(found: Sequence[Verdict], errors: Scores, least_deviation: float) -> list[Verdict]:
    """An error can only stand out if it also matters."""
    deviation = max(1.4826 * np.median(np.abs(errors)), least_deviation) or 1
    doubts = (errors / deviation / FULL_DEVIATIONS).clip(0, 1).tolist()
    return [
        own._replace(doubt=doubt * (own.answer.strip() != own.label.strip()))
        for own, doubt in zip(found, doubts, strict=True)
    ]


def judge_writing(
    rows: Examples, metric: str | None, losses: tuple[Scores, Scores] | None, outputs: Sequence[str]
) -> Judged:
    """`losses` are each target's sum and tokens. Plain text has no `outputs`."""
    metrics: Metrics = {**written.metrics(outputs, rows.labels)} if outputs else {}
    if losses:
        sums, counts = losses
        loss = float(sums.sum() / counts.sum())
        metrics |= {"loss": loss, "perplexity": float(np.exp(min(loss, 700)))}
    if not outputs:
        return Judged(rows, "loss", metrics, len(sums), lambda u: sums[u].sum() / counts[u].sum())
    metric = metric if metric in written.METRICS else "chrf"
    assert metric
    merits = np.array(written.row_scores(outputs, rows.labels, metric))
    found = [
        Verdict(labels[0], output, merit)
        for labels, output, merit in zip(rows.labels, outputs, merits.tolist(), strict=True)
    ]
    if losses:  # A target that the model finds far less likely than the others may be misplaced.
        found = _doubted(found, sums / counts - np.median(sums / counts), LEAST_LOSS_DEVIATION)
    is_pooled = metric in written.METRICS[:2]
    pooled = written.resampler(outputs, rows.labels, metric) if is_pooled else None
    resampled = pooled or (lambda units: merits[units].mean())
    return Judged(rows, metric, metrics, len(found), resampled, verdicts=found)
