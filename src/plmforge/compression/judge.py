"""Measures candidates on one part of the held-out rows, and checks the choice on the other."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import median
from typing import Any

import numpy as np

from plmforge.checkpoints.bundle import Bundle, Fallback
from plmforge.compression.budget import Drop
from plmforge.compression.subject import Subject
from plmforge.inference.model import Model
from plmforge.nn.layout import Ints
from plmforge.support.console import note
from plmforge.tasks.task import Scores
from plmforge.text.windows import Text

LEAST_SECONDS, LATENCY_TEXTS = 0.25, 15
WORTHWHILE_TIME = 0.9
PASSED_SHARES = np.linspace(0.8, 0.02, 40)
# A reserve passes on this many times its winner's share of the texts, and this much more.
RESERVES = ((2.2, 0.08), (1.7, 0.05), (1.3, 0.02))


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str
    bundle: Bundle
    scores: Scores
    """On the rows for choosing, as are the figures below."""
    texts_per_second: float
    latency_ms: float
    fits: bool
    student: Candidate | None = None
    """The model that answers first, if there is a fallback."""
    passed: float = 0.0
    """The share of the texts that reach the fallback."""
    cautious: tuple[Candidate, ...] = ()
    """The same weights with later exits, the latest first."""


@dataclass(frozen=True)
class Verdict:
    chosen: Candidate
    scores: Scores
    """On the rows for choosing, and then those for checking."""
    report: dict[str, Any]


class Judge:
    """Speeds are those of `predict` on this CPU, tokenising included."""

    def __init__(
        self,
        source: Bundle,
        subject: Subject,
        texts: Sequence[Text],
        parts: tuple[Ints, Ints],
        max_drop: float,
        threads: int,
    ) -> None:
        self.subject, self.texts, self.max_drop, self.threads = subject, texts, max_drop, threads
        self.choice, self.check = parts
        self.candidates: list[Candidate] = []
        self.source = self.teacher = self.measure("the source", source)
        """The teacher is the source, in int8 if that fits the budget."""

    def _open(self, bundle: Bundle) -> Model:
        return Model(bundle, "cpu", "auto", self.threads)

    def _texts(self, rows: Ints) -> list[Text]:
        return [self.texts[row] for row in rows]

    def measure(self, name: str, bundle: Bundle, **rest: Any) -> Candidate:
        model, texts = self._open(bundle), self._texts(self.choice)
        # A first call opens the sessions, and is not timed.
        answer = partial(self.subject.answer, model)
        answer(texts if bundle.fallback else texts[: 16 * self.threads])
        passes: list[float] = []
        while sum(passes) < LEAST_SECONDS and len(passes) < 5:
            began = time.perf_counter()
            answers = answer(texts)
            passes.append(time.perf_counter() - began)
        waits = []
        for text in texts[:LATENCY_TEXTS]:
            began = time.perf_counter()
            answer([text])
            waits.append(time.perf_counter() - began)
        scores = self.subject.scored(answers, self.choice)
        fits = not self.candidates or self._fits(scores)
        speed, latency = len(texts) / min(passes), 1000 * median(waits)
        self.candidates.append(Candidate(name, bundle, scores, speed, latency, fits, **rest))
        score = self.subject.score(scores, self.choice)
        note(f"{name[0].upper()}{name[1:]}: {score:.2%}, {speed:,.0f} texts/s.")
        return self.candidates[-1]

    def _fits(self, scores: Scores) -> bool:
        drop = Drop.between(self.subject, scores, self.source.scores, self.choice)
        return drop.forecast(len(self.check)) <= self.max_drop or not drop.at_stake

    def drop(self, candidate: Candidate) -> float:
        return Drop.between(self.subject, candidate.scores, self.source.scores, self.choice).seen

    def calibrated(self, bundle: Bundle) -> Bundle:
        config = self.subject.calibrated(self._open(bundle), self._texts(self.choice), self.choice)
        return replace(bundle, described=replace(bundle.described, config=config))

    def share_to_pass(self, student: Candidate) -> float:
        """The least share of its texts that `student` must leave to the teacher to fit."""
        least, differing = 1.0, -1
        for share in () if student.fits else PASSED_SHARES:
            scores = self._in_turn(
                student.scores, self.teacher.scores, self._sureness(student, share)
            )
            count = int(self.subject.differ(scores, self.source.scores).sum())
            if count != differing and not self._fits(scores):
                break
            least, differing = float(share), count
        return 0.0 if student.fits else least

    def pays(self, student: Candidate, share: float) -> bool:
        """Whether passing on that share could be faster than the teacher alone."""
        return share + self.teacher.texts_per_second / student.texts_per_second < WORTHWHILE_TIME

    def with_fallback(self, student: Candidate, share: float) -> Candidate:
        fallback = Fallback(self.teacher.bundle, self._sureness(student, share))
        bundle = replace(student.bundle, fallback=fallback)
        name = f"{student.name}, passing on {share:.0%}"
        return self.measure(name, bundle, student=student, passed=share)

    def decide(self, reserves: bool, preferred: Sequence[Candidate] = ()) -> Verdict:
        """Check the fastest candidate that fits, after the more cautious forms of it.

        One of `preferred` wins if any fits, even if it is no faster than the source.

        The order is fixed before any is checked, and the first failure ends it. So the chance of
        accepting a model over the budget stays that of one check (Angelopoulos et al. 2021).
        """
        fitting = [c for c in preferred if c.fits] or [c for c in self.candidates if c.fits]
        winner = max(fitting, key=lambda c: c.texts_per_second)
        first, teacher = winner.student or winner, self.teacher
        ladder = [(teacher, 0.0)] * (teacher.fits and teacher is not self.source)
        if winner not in (self.source, teacher):
            shares = [factor * winner.passed + more for factor, more in RESERVES if reserves]
            earlier = self.candidates[: self.candidates.index(first)]
            larger = (
                first.cautious
                if reserves
                else [c for c in earlier if c not in (self.source, teacher)]
            )
            ladder += [(sibling, 0.0) for sibling in larger if sibling.fits]
            ladder += [(first, s) for s in shares if self.pays(first, s)] + [(first, winner.passed)]

        @cache
        def answers(candidate: Candidate) -> Scores:
            answer = self.subject.answer(self._open(candidate.bundle), self._texts(self.check))
            return self.subject.scored(answer, self.check)

        def named(student: Candidate, share: float) -> Candidate:
            is_winner = (student, share) == (first, winner.passed)
            return winner if is_winner else self.with_fallback(student, share) if share else student

        theirs, checks = answers(self.source), {}
        passed, ours = None, theirs
        for student, share in ladder:
            scores = answers(student)
            if share:
                scores = self._in_turn(scores, answers(teacher), self._sureness(student, share))
            drop = Drop.between(self.subject, scores, theirs, self.check)
            if drop.bound > self.max_drop:
                checks[named(student, share)] = drop
                break
            passed, ours = (student, share, drop), scores
        chosen = named(*passed[:2]) if passed else self.source
        checks |= {chosen: passed[2]} if passed else {}
        report = {
            "metric": self.subject.metric,
            "max_drop": self.max_drop,
            "rows": {"choice": len(self.choice), "check": len(self.check)},
            "candidates": [self._entry(c, c is chosen, checks.get(c)) for c in self.candidates],
            "source": self.subject.score(
                np.concatenate([self.source.scores, theirs]), np.r_[self.choice, self.check]
            ),
            "worst": self.subject.worst_part(ours, theirs, self.check),
        }
        return Verdict(chosen, np.concatenate([chosen.scores, ours]), report)

    def _entry(self, candidate: Candidate, chosen: bool, drop: Drop | None) -> dict[str, Any]:
        return {
            "name": candidate.name,
            "score": self.subject.score(candidate.scores, self.choice),
            "texts_per_second": candidate.texts_per_second,
            "latency_ms": candidate.latency_ms,
            "bytes": candidate.bundle.size,
            "chosen": chosen,
            "check": drop
            and {"drop": drop.seen, "low": drop.seen - drop.margin, "high": drop.bound},
        }

    def _sureness(self, student: Candidate, share: float) -> float:
        """The best score below which that share of the texts lies. Equal scores go together."""
        return min(1.0, float(np.quantile(self.subject.sureness(student.scores), share)) + 1e-6)

    def _in_turn(self, first: Scores, fallback: Scores, sureness: float) -> Scores:
        return np.where(self.subject.sureness(first)[:, None] < sureness, fallback, first)
