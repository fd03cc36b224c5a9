"""How far a score, or a difference between two, might move on other rows of the same kind."""

from collections.abc import Callable
from typing import Any

import numpy as np

from plmforge.reports.judged import Judged
from plmforge.tasks.metrics import wilson
from plmforge.text.cells import label_key
from plmforge.text.windows import Ints

Z, ENDS = 1.96, (0.025, 0.975)
RESAMPLES, FEWEST_DRAWN, MOST_NUMBERS = 1000, 500, 30_000


def _deviations(judged: Judged, score: Callable[[Ints], float]) -> tuple[float, float]:
    """A bootstrap's ends, from its median. Many units are drawn in part, and the spread scaled."""
    drawn = min(judged.units, max(FEWEST_DRAWN, int(MOST_NUMBERS / judged.cost)))
    chance = np.random.default_rng(0)
    scores = [score(chance.integers(judged.units, size=drawn)) for _ in range(RESAMPLES)]
    low, high = (np.quantile(scores, ENDS) - np.median(scores)) * (drawn / judged.units) ** 0.5
    return float(low), float(high)


def interval(judged: Judged) -> tuple[float, float] | None:
    """With 95% confidence."""
    score, is_loss = judged.score, judged.metric == "loss"
    if judged.units < 2:
        return None
    low, high = (0, 0) if judged.metric == "accuracy" else _deviations(judged, judged.resampled)
    # Without a mistake to draw, a bootstrap would claim certainty.
    if high - low < 1e-9 and 0 <= score <= 1 and not is_loss:
        low, high = wilson(score, judged.units, Z)
        return max(0.0, float(low)), min(1.0, float(high))
    return score + low, score + high if is_loss else min(1.0, score + high)


def compare(new: Judged, old: Judged) -> dict[str, Any]:
    """Both models are scored on the same draws, so the rows' own difficulty cancels."""
    from scipy.stats import binomtest

    low, high = _deviations(new, lambda units: new.resampled(units) - old.resampled(units))
    spelt = label_key if new.per_label else str  # Two models may spell one label differently.
    changed = [
        (ours.merit - theirs.merit, row, ours.answer, theirs.answer)
        for row, (ours, theirs) in enumerate(zip(new.verdicts, old.verdicts, strict=True))
        if spelt(ours.answer) != spelt(theirs.answer)
    ]
    better, worse = (sum(sign * gain > 0 for gain, *_ in changed) for sign in (1, -1))
    difference = new.score - old.score
    p_value = float(binomtest(better, better + worse).pvalue) if better + worse else 1.0
    # An interval from a handful of changed rows is too narrow, so the sign test must be possible.
    is_clear = (difference + low) * (difference + high) > 0 and 2 * 0.5 ** (better + worse) < 0.05
    return {
        "metric": new.metric,
        "old": old.score,
        "new": new.score,
        "difference": difference,
        "low": difference + low,
        "high": difference + high,
        "verdict": "unclear" if not is_clear else "better" if difference > 0 else "worse",
        "better": better,
        "worse": worse,
        "p_value": p_value,
        "changed": [
            new.quoted(row)
            | {
                "old": theirs,
                "new": ours,
                "change": "better" if gain > 0 else "worse" if gain else "neither",
            }
            for gain, row, ours, theirs in sorted(
                changed, key=lambda each: (not each[0], each[0] > 0, -abs(each[0]))
            )
        ],
    }
