"""How much one model loses against another on the same rows, and how sure that is."""

import math
from dataclasses import dataclass

import numpy as np

from plmforge.compression.subject import Subject
from plmforge.nn.layout import Ints
from plmforge.tasks.calibration import Z
from plmforge.tasks.task import Scores

CHOICE_SHARE = 1 / 3
# With this, the bound agrees with the exact one for a Poisson count of a few lost rows.
SPARE_ROWS = 0.8
# Where a student and its teacher disagree, the teacher is right about 65 times to 35.
USUAL_LOSS = 0.3
MOST_INFLUENCES = 64


def rows_needed(max_drop: float) -> int:
    """The fewest held-out rows on which a model that loses none of them passes."""
    check = math.ceil((Z + SPARE_ROWS) * 100 / max_drop)
    return max(30, math.ceil(check / (1 - CHOICE_SHARE)))


@dataclass(frozen=True)
class Drop:
    """In points of the metric."""

    seen: float
    error: float
    """The paired standard error."""
    unit: float
    """What one row is worth."""
    at_stake: float
    """What the rows on which the models differ are worth."""
    rows: int
    usual: float = 0.0
    """The drop to expect from so much disagreement."""

    @classmethod
    def between(cls, subject: Subject, ours: Scores, theirs: Scores, rows: Ints) -> Drop:
        """Only rows on which they differ add variance: each by the change that it makes alone."""
        reference, units = subject.score(theirs, rows), subject.units(theirs)
        differing, count = np.unique(units[subject.differ(ours, theirs)]), len(np.unique(units))
        sample = differing[:: 1 + len(differing) // MOST_INFLUENCES]
        swapped, changes = theirs.copy(), np.zeros(len(sample))
        for index, own in enumerate(units == unit for unit in sample):
            swapped[own] = ours[own]
            changes[index] = 100 * (reference - subject.score(swapped, rows))
            swapped[own] = theirs[own]
        seen, scale = (
            100 * (reference - subject.score(ours, rows)),
            len(differing) / max(1, len(sample)),
        )
        # Each of a student's graded answers would stand out alone, by a shift that all share.
        changes -= changes.mean() if subject.is_graded and len(sample) > 1 else 0
        variance = max(0.0, scale * float(changes @ changes) - seen**2 / count)
        unit = max(100 / count, math.sqrt(changes @ changes / max(1, len(sample))))
        at_stake = scale * float(np.abs(changes).sum())
        usual = seen if subject.is_graded else USUAL_LOSS * at_stake
        return cls(seen, math.sqrt(variance), unit, at_stake, len(rows), usual)

    @property
    def margin(self) -> float:
        return Z * math.hypot(self.error, self.unit) + SPARE_ROWS * self.unit

    @property
    def bound(self) -> float:
        """With 80% confidence, the true drop is at most this."""
        return self.seen + self.margin

    def forecast(self, rows: int) -> float:
        """The bound to expect on `rows` other rows. A lucky result here counts only by half."""
        likely, ratio = (
            max(self.seen, (self.seen + self.usual) / 2),
            self.rows / rows,
        )
        error = math.hypot(self.error, self.unit) * math.sqrt(ratio)
        return max(0.0, likely) + Z * error + SPARE_ROWS * self.unit * ratio
