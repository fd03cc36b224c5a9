"""The examples of each step, and the held-out ones, as functions of the step's number alone."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from plmforge.nn.layout import Ints
from plmforge.objectives.sequences import Assembler, Pick
from plmforge.objectives.step import Setting, Step
from plmforge.objectives.writing import Writing, target_tokens
from plmforge.tasks.batches import runs
from plmforge.tasks.metrics import ratio_error
from plmforge.tasks.objective import Score
from plmforge.text.corpus.windows import Spans

GOLDEN = (math.sqrt(5) - 1) / 2
STANDARD_RATE = 0.15


@dataclass(frozen=True)
class Source:
    train: Spans
    share: float
    """Its share of the tokens in a step."""


def _key(*numbers: int) -> int:
    return random.Random(str(numbers)).getrandbits(64)


def shuffled(draws: Sequence[int], count: int, seed: int) -> list[int]:
    """Draw `i` of a shuffle of `range(count)` that needs no memory: a long, coprime stride."""
    chance = random.Random(seed)
    stride, offset = int(count * (GOLDEN + chance.uniform(-0.01, 0.01))), chance.randrange(count)
    while math.gcd(stride, count) != 1:
        stride += 1
    return [(offset + draw * stride) % count for draw in draws]


class Stream:
    """A `Course`. Each corpus is dealt out whole before any of it comes again."""

    def __init__(
        self,
        setting: Setting,
        assemble: Assembler,
        sources: Sequence[Source],
        batch_tokens: int,
        steps: int | None,
        seed: int,
    ) -> None:
        self.setting, self.assemble, self.sources, self.seed = setting, assemble, sources, seed
        self.steps = steps
        self.steps_per_epoch = sum(source.train.tokens for source in sources) / batch_tokens
        paces = [batch_tokens * s.share * len(s.train) / s.train.tokens for s in sources]
        self._paces = [pace / min(1, max(paces)) for pace in paces]
        """Windows from each corpus in a step."""

    def picks(self, step: int) -> list[Pick]:
        copies, picks = self.setting.config.masked.copies, []
        for number, (source, pace) in enumerate(zip(self.sources, self._paces, strict=True)):
            spans, draws = source.train, range(int(step * pace), int((step + 1) * pace))
            for epoch in sorted({draw // len(spans) for draw in draws}):
                within = [draw for draw in draws if draw // len(spans) == epoch]
                order = shuffled(within, len(spans), _key(self.seed, number, epoch))
                copy = epoch % copies if copies else epoch
                picks += [Pick(spans, i, _key(self.seed, number, copy, i), spans) for i in order]
        return picks

    def lesson(self, step: int, done: float) -> tuple[Step | Writing, Ints]:
        picks = self.picks(step)
        return _step(self.setting, self.assemble, picks, min(1.0, done)), np.arange(len(picks))


def _step(
    setting: Setting, assemble: Assembler, picks: Sequence[Pick], done: float
) -> Step | Writing:
    if setting.denoiser:
        return Writing(setting.trainee.network, [*map(setting.denoiser, picks)])
    return Step(setting, assemble(picks), done)


def spread_picks(spans: Spans, strangers: Spans, tokens: float) -> list[Pick]:
    """About `tokens` tokens from all over `spans`, the same in every run."""
    count = min(len(spans), math.ceil(tokens * len(spans) / spans.tokens))
    places = np.linspace(0, len(spans) - 1, count).astype(int).tolist()
    return [Pick(spans, index, _key(index), strangers) for index in places]


# The held-out loss gets its standard error from the spread of its passes.
FEWEST_PARTS = 16


class HeldOut:
    """Scores fixed corruptions at the standard rate, and without a teacher if it can."""

    def __init__(
        self, setting: Setting, assemble: Assembler, picks: Sequence[Pick], pass_tokens: int
    ) -> None:
        masked = setting.config.masked.but(rate=STANDARD_RATE, final_rate=None)
        config = setting.config.but(masked=masked, directions=None, pseudo=None)
        main = "masked" if config.predicts_words else "replaced" if config.replaced else None
        self._main = "written" if setting.denoiser else main
        standard = replace(setting, config=config, teacher=None if self._main else setting.teacher)
        self._step = _step(standard, assemble, picks, done=1.0)
        self._pass_tokens = pass_tokens
        self.tokens = (
            int(self._step.sequences.plain.sum())
            if isinstance(self._step, Step)
            else len(target_tokens(self._step.pairs))
        )

    @torch.no_grad()
    def __call__(self) -> tuple[Score, torch.Tensor]:
        step, sums, parts = self._step, Counter[str](), []
        rows = np.argsort(-step.sizes, kind="stable")
        most = min(self._pass_tokens, max(1, int(step.sizes.sum()) // FEWEST_PARTS))
        for run in runs(step.sizes[rows], most):
            own = {name: float(total) for name, total in step.loss_sums(rows[run]).items()}
            sums.update(own)
            if term := step.terms(rows[run]).get(self._main or ""):
                parts.append((own.get(self._main or "", 0), term.count))
        terms = {name: sums[name] / term.count for name, term in step.terms(rows).items()}
        loss = terms[self._main] if self._main else sum(terms.values())
        return Score(None, loss, ratio_error(parts), terms), torch.empty(0)
