"""A student with all that trains beside it, and its losses as an `Objective`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from plmforge.compression.pool import Pool
from plmforge.compression.settings import Compression, Losses
from plmforge.compression.techniques import Passed, Technique
from plmforge.nn.layout import Ints, Trace
from plmforge.nn.network import Network
from plmforge.objectives.matching import Matcher
from plmforge.tasks.batches import make_batch
from plmforge.tasks.objective import Objective, Term
from plmforge.tasks.subject import Subject
from plmforge.training.schedule import Order


class Pupil(nn.Module):
    def __init__(
        self, network: Network, widen: nn.Module, matcher: Matcher | None, technique: Technique
    ) -> None:
        super().__init__()
        self.network, self.matcher, self.technique = network, matcher, technique
        self.widen = widen
        """From the student's normalised vectors to the teacher's."""


def normalised(vectors: Tensor) -> Tensor:
    return functional.layer_norm(vectors, vectors.shape[1:])


@dataclass(frozen=True)
class Lesson:
    pupil: Pupil
    pool: Pool
    subject: Subject
    losses: Losses
    teacher: Network | None
    """Only matched layers need it to run. Its answers are in the pool."""
    settings: Compression

    @property
    def sizes(self) -> Ints:
        return self.pool.texts.sizes

    def terms(self, rows: Ints) -> Mapping[str, Term]:
        matched = self.losses.matched.terms(self.sizes[rows]) if self.losses.matched else {}
        weights = {"task": 1.0, "vectors": self.losses.vectors, "technique": 1.0}
        return {name: Term(len(rows), weight) for name, weight in weights.items()} | matched

    def loss_sums(self, rows: Ints) -> Mapping[str, Tensor]:
        pupil, network, losses = self.pupil, self.pupil.network, self.losses
        sums: dict[str, Tensor] = {}
        if self.settings.traces:
            [pack] = make_batch(self.pool.texts, rows, int(self.sizes[rows].sum())).packs
            pooling, trace = network.config.pooling, Trace()
            vectors = network.pool_windows(pack.ids, pack.layout.traced(trace), pooling)
            passed = Passed(pack, trace, partial(self._task_loss, rows=rows))
            if (extra := pupil.technique.loss_sum(network, passed)) is not None:
                sums["technique"] = extra
            if losses.matched and pupil.matcher and self.teacher:
                self.teacher.encoder(pack.ids, pack.layout.traced(theirs := Trace()))
                sums |= pupil.matcher(losses.matched, trace, theirs, pack.layout.lengths)
        else:
            vectors = network.pool(make_batch(self.pool.texts, rows, self.settings.pass_tokens))
        sums["task"] = self._task_loss(network.head(vectors), rows)
        if losses.vectors:
            taught = np.flatnonzero(rows < len(self.pool.outputs))
            wanted = normalised(self.pool.vectors[rows[taught]].to(vectors))
            gaps = pupil.widen(normalised(vectors[taught])) - wanted
            sums["vectors"] = gaps.square().mean(1).sum()
        return sums

    def _task_loss(self, outputs: Tensor, rows: Ints) -> Tensor:
        pool, losses = self.pool, self.losses
        answered, labels = rows < len(pool.outputs), pool.labelled[rows]
        taught = np.flatnonzero(answered)
        wanted = pool.outputs[rows[taught]].to(outputs)
        total = losses.outputs * self.subject.imitation_loss(
            outputs[taught], wanted, losses.temperature
        )
        # Where the teacher had no time to answer, the label takes its part too.
        for flags, weight in (labels >= 0, losses.labels), (~answered, losses.outputs):
            if weight and len(chosen := np.flatnonzero(flags)):
                total = total + weight * self.subject.label_loss(outputs[chosen], labels[chosen])
        return total


class Syllabus(Order):
    """A `Course` whose first half may have losses of its own."""

    def __init__(self, lesson: Lesson) -> None:
        first = lesson.settings.opening or lesson.losses
        imitates = any(
            each.outputs or each.vectors or each.matched for each in (first, lesson.losses)
        )
        rows = np.flatnonzero((lesson.pool.labelled >= 0) | imitates)
        super().__init__(lesson, rows, lesson.settings)
        self._opening = replace(lesson, losses=first)

    def lesson(self, step: int, done: float) -> tuple[Objective, Ints]:
        objective, rows = super().lesson(step, done)
        return self._opening if done < 0.5 else objective, rows
