"""A student with all that trains beside it, and its losses as an `Objective`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from plmforge.compression.pool import Pool
from plmforge.compression.settings import Compression, Losses
from plmforge.compression.subject import Classes, Subject
from plmforge.compression.techniques import Passed, Technique
from plmforge.nn.layout import Ints, Trace
from plmforge.nn.network import Network
from plmforge.objectives.matching import Matcher
from plmforge.tasks.batches import make_batch
from plmforge.tasks.objective import Objective, Term
from plmforge.training.schedule import Order

TOKEN_WEIGHT = 0.5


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
            taught = np.flatnonzero(rows < self.pool.answered).tolist()
            wanted = normalised(self.pool.vectors[self.pool.units(rows[taught])].to(vectors))
            gaps = (
                pupil.widen(normalised(vectors if self.pool.per_token else vectors[taught]))
                - wanted
            )
            sums["vectors"] = (
                gaps.square().mean(1).sum() * self.pool.answered / len(self.pool.outputs)
            )
        return sums

    def _task_loss(self, outputs: Tensor, rows: Ints) -> Tensor:
        pool, losses, subject = self.pool, self.losses, self.subject
        if not isinstance(subject, Classes):
            return (losses.outputs + losses.labels) * imitation_of(
                pool, subject, outputs, rows, losses.temperature
            )
        answered, labels = rows < pool.answered, pool.labelled[rows]
        taught = np.flatnonzero(answered).tolist()
        total = losses.outputs * imitation_of(
            pool, subject, outputs[taught], rows[taught], losses.temperature
        )
        # Where the teacher had no time to answer, the label takes its part too.
        for flags, weight in (labels >= 0, losses.labels), (~answered, losses.outputs):
            if weight and len(chosen := np.flatnonzero(flags).tolist()):
                total = total + weight * subject.label_loss(outputs[chosen], labels[chosen])
        return total


def imitation_of(
    pool: Pool, subject: Subject, outputs: Tensor, rows: Ints, temperature: float
) -> Tensor:
    lengths = pool.texts.lengths[pool.texts.windows_of(rows)[0]]
    windows, taught = np.repeat(np.arange(len(lengths)), lengths), pool.outputs[pool.units(rows)]
    loss = subject.imitation_loss(outputs, taught.to(outputs), temperature, windows)
    # Most tokens are easy, so a text's few hard ones count about as much as a classifier's answer.
    return loss * (TOKEN_WEIGHT if subject.task.config.kind == "ner" else 1)


class Syllabus(Order):
    """A `Course` whose first half may have losses of its own."""

    def __init__(self, lesson: Lesson) -> None:
        first = lesson.settings.opening or lesson.losses
        imitates = not isinstance(lesson.subject, Classes) or any(
            each.outputs or each.vectors or each.matched for each in (first, lesson.losses)
        )
        rows = np.flatnonzero((lesson.pool.labelled >= 0) | imitates)
        super().__init__(lesson, rows, lesson.settings)
        self._opening = replace(lesson, losses=first)

    def lesson(self, step: int, done: float) -> tuple[Objective, Ints]:
        objective, rows = super().lesson(step, done)
        return self._opening if done < 0.5 else objective, rows
