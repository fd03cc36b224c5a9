"""The charts and tables of a report."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from plmforge.reports.charts import Series, chart
from plmforge.reports.judged import Judged
from plmforge.tasks.classification import CALIBRATION_BINS

Figure = dict[str, Any]

MOST_PAIRS, MOST_MATRIX_CLASSES, COVERAGE_POINTS, FEWEST_BIN_ROWS = 10, 8, 100, 5


def learning_curves(record: Mapping[str, Any]) -> list[Figure]:
    history, figures = record.get("history", []), []
    if len(history) < 2:
        return []

    def held_out(key: str) -> list[Series]:
        points = [(entry["step"], entry[key]) for entry in history]
        kept = [point for point in points if point[0] == record.get("best_step")]
        return [Series("Held out", points), Series("Kept", kept[-1:], "good", line=False)]

    if history[0]["metric"] is not None:
        caption = "On the held-out rows. Step 0 is before the encoder learnt."
        name = "mean of the tasks" if "tasks" in record else record["metric"]
        figures.append(chart("Learning curve", caption, ("Step", name), held_out("metric"), "y"))
    training = Series("Training", record.get("training_loss", []), "faint", dots=False)
    if "recipe" not in record:
        caption = "A held-out loss that rises while the other falls is overfitting."
        return [*figures, chart("Loss", caption, ("Step", "Loss"), [training, *held_out("loss")])]
    return [
        chart(
            "Learning curve",
            "On the same held-out text each time.",
            ("Step", "Loss"),
            held_out("loss"),
        ),
        chart("Training loss", "The weighted sum of all its terms.", ("Step", "Loss"), [training]),
    ]


def calibration(judged: Judged) -> list[Figure]:
    if not judged.verdicts or judged.verdicts[0].sureness is None:
        return []
    sure, right = np.array([(own.sureness, own.merit) for own in judged.verdicts]).T
    bins = (sure * CALIBRATION_BINS).astype(int).clip(max=CALIBRATION_BINS - 1)
    parts = [bins == index for index in np.flatnonzero(np.bincount(bins) >= FEWEST_BIN_ROWS)]
    points = [(sure[part].mean(), right[part].mean()) for part in parts]
    start = min((value for point in points for value in point), default=0) // 0.2 * 0.2
    reliability = [
        Series("Ideal", [(min(start, 0.8),) * 2, (1, 1)], "faint", dots=False),
        Series("Model, with its rows", points, marks=[f"{part.sum():,}" for part in parts]),
    ]
    order = np.argsort(-sure, kind="stable")
    counts = np.unique(
        np.linspace(0, len(order), COVERAGE_POINTS + 1)[1:].round().astype(int).clip(1)
    )
    accuracy = right[order].cumsum()[counts - 1] / counts
    curve = [Series("Model", [*zip(counts / len(order), accuracy, strict=True)], dots=False)]
    if coverage := judged.metrics.get("coverage"):
        point = coverage, judged.metrics["precision"] or 0
        curve.append(Series(f"Its threshold, {judged.threshold:.2f}", [point], "good", line=False))
    at = min(int(np.searchsorted(counts, 0.8 * len(order))), len(counts) - 1)
    return [
        chart(
            "Calibration",
            f"Scores are {100 * (judged.metrics['calibration_error'] or 0):.1f} points from the "
            "accuracy that they promise, on average.",
            ("Score", "Accuracy"),
            reliability,
            "xy",
        ),
        chart(
            "Accuracy against coverage",
            f"The surest {counts[at] / len(order):.0%} of the rows, from a score of "
            f"{sure[order[counts[at] - 1]]:.2f}, are {accuracy[at]:.1%} right.",
            ("Rows answered", "Accuracy"),
            curve,
            "xy",
        ),
    ]


def confusions(judged: Judged) -> dict[str, Any] | None:
    """The commonest mistakes, each with an example, and for a few classes the whole matrix."""
    if judged.rows.kind != "classification":
        return None
    pairs = [(own.label, own.answer) for own in judged.verdicts]
    counts = Counter(pairs)
    wrong = [(pair, count) for pair, count in counts.most_common() if pair[0] != pair[1]]
    names = [*judged.per_label] if len(judged.per_label) <= MOST_MATRIX_CLASSES else []
    return {
        "pairs": [
            judged.quoted(pairs.index(pair)) | {"answer": pair[1], "count": count}
            for pair, count in wrong[:MOST_PAIRS]
        ],
        "matrix": {label: [counts[label, answer] for answer in names] for label in names},
    }


def candidates(compression: Mapping[str, Any]) -> Figure:
    entries, metric = compression["candidates"], compression["metric"]
    unit = "tokens" if "tokens_per_second" in entries[0] else "texts"

    def series(name: str, colour: str, *, chosen: bool) -> Series:
        own = {n: e for n, e in enumerate(entries, 1) if e["chosen"] == chosen}
        points = [(entry[f"{unit}_per_second"], entry["score"]) for entry in own.values()]
        return Series(name, points, colour, line=False, marks=[*map(str, own)])

    return chart(
        "Speed against score",
        "The numbers are those of the table.",
        (f"{unit.capitalize()} a second", metric),
        [series("Tried", "main", chosen=False), series("Saved", "good", chosen=True)],
        "" if metric == "perplexity" else "y",
    )
