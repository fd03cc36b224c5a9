"""From a teacher to candidates: the stages of a method, and the time that each gets."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from plmforge.checkpoints.bundle import Bundle
from plmforge.checkpoints.model import Checkpoint
from plmforge.compression import pruning, shapes
from plmforge.compression.int8 import quantised
from plmforge.compression.judge import Candidate, Judge
from plmforge.compression.workshop import Workshop
from plmforge.nn.config import ExitsConfig
from plmforge.support.errors import InputError
from plmforge.text.windows import Text

# A stage that another follows gets this share of the time that is left.
PRUNING_SHARE, SEARCH_SHARE = 0.12, 0.4
IMPORTANCE_SHARE = 0.4
# Halving a student saves half its time, and adds about this share to the texts that it passes on.
EXTRA_PASSED = 0.3
# Without a fallback, a student is cut again only if it has lost at most this share of the budget.
ROOM_TO_CUT = 1 / 3
SURENESS = (0.995, 0.98, 0.95, 0.9, 0.8, 0.6)


@dataclass
class Stages:
    shop: Workshop
    judge: Judge
    texts: Sequence[Text]
    """Those that the student trains on."""
    deadline: float
    foreign: bool = False

    def run(self, start: Checkpoint | None) -> None:
        """Offer the judge each student that is worth a look. `start` is in place of the teacher."""
        shop, settings = self.shop, self.shop.settings
        torch.manual_seed(settings.seed)
        source = start or shop.materials.teacher
        student = shapes.shaped(source, settings.student)
        narrow = student.config.network.encoder.width < source.config.network.encoder.width
        self.foreign = bool(start) or narrow
        if narrow and student.config.network.head:
            student.weights["head.output.weight"].zero_()
        if settings.technique == "mixed_vocabulary":
            student = self._with_own_vocabulary(student)
        if settings.technique == "exits":
            student = _with_exits(student)
        if settings.speedups:
            student = self._prune(student)
        elif settings.sparsity:
            student = self._sparsify(student)
        elif settings.technique == "search":
            student = self._train(self._train(student, SEARCH_SHARE, "search"), 1, None)
        else:
            student = self._train(student, 1, settings.technique)
        self._offer(student)

    def _train(self, student: Checkpoint, share: float, technique: str | None) -> Checkpoint:
        now = time.monotonic()
        deadline = now + share * (self.deadline - self.shop.replayed_seconds - now)
        return self.shop.train(student, deadline, technique, foreign=self.foreign)

    def _with_own_vocabulary(self, student: Checkpoint) -> Checkpoint:
        pool, size = self.shop.materials.pool, self.shop.settings.student.vocabulary
        assert size
        student = shapes.with_vocabulary(student, pool.texts.ids.astype(np.int64), size)
        # The pool has the first of the texts, and then those labelled ones that are left.
        taught = pool.answered
        texts = [*self.texts[:taught], *(self.judge.texts[row] for row in pool.labelled[taught:])]
        self.shop.materials.pool = replace(
            pool, texts=student.tokenize(texts, student.config.window)
        )
        return student

    def _prune(self, student: Checkpoint) -> Checkpoint:
        """Cut a little and retrain, for as long as the measured speed says that it pays."""
        shop, settings = self.shop, self.shop.settings
        full, first = shapes.work(shop.materials.teacher.config.network), student.config.network
        room = shapes.work(first)
        targets = [
            full / speedup for speedup in sorted(settings.speedups) if full / speedup < 0.9 * room
        ]
        for work in [room] * self.foreign + targets:
            if work < room:
                # A head soon learns to read an earlier layer. Vectors need the last ones.
                kept, share = ((work / room) ** 0.5, IMPORTANCE_SHARE) if first.head else (1, 1)
                depth = max(1, round(len(first.encoder.order) * kept))
                batches = (batch for _, batch in shop.materials.sample(share))
                usage = pruning.measure_usage(shop.materials.open(student), batches, depth)
                student = pruning.pruned(student, usage, work)
            if work == min([room, *targets]):
                break
            student = self._train(student, PRUNING_SHARE, None)
            [candidate] = self._offer(student, last=False)
            if shop.once(partial(self._is_small_enough, candidate)):
                break
        return self._train(student, 1, None)

    def _is_small_enough(self, student: Candidate) -> bool:
        judge = self.judge
        if time.monotonic() + self.shop.replayed_seconds > self.deadline:
            return True
        if not self.shop.settings.fallback:
            return not student.fits or judge.drop(student) > ROOM_TO_CUT * judge.max_drop
        own_time = judge.teacher.texts_per_second / student.texts_per_second
        return own_time / 2 < EXTRA_PASSED * judge.share_to_pass(student)

    def _sparsify(self, start: Checkpoint) -> Checkpoint:
        sparsity = self.shop.settings.sparsity
        assert sparsity
        rounds, student = sparsity.rounds, start
        if sparsity.rewind:  # The first mask comes from trained weights too.
            student = self._train(start, 1 / (rounds + 1), None)
        for done in range(rounds):
            share = 1 - (1 - sparsity.share) ** ((done + 1) / rounds)
            student = pruning.sparsified(
                student, start if sparsity.rewind else student, share, sparsity.block
            )
            student = self._train(student, 1 / (rounds - done), "masking")
        return student

    def _offer(self, student: Checkpoint, last: bool = True) -> list[Candidate]:
        shop, judge, settings = self.shop, self.judge, self.shop.settings
        texts, size = shop.materials.pool.texts, settings.student.vocabulary
        if size and settings.technique != "mixed_vocabulary":
            student = shapes.with_vocabulary(student, texts.ids.astype(np.int64), size)
            texts = student.tokenize(self.texts[:: 1 + len(self.texts) // 1000])
        bundle = quantised(Bundle.of(student), texts, np.arange(len(texts)), shop.hardware.device)
        name, network = _name(student) + " (early)" * (not last), student.config.network
        variants = {name: network}
        if network.exits:
            variants = {
                f"{name}, leaving at {s:g}": network.but(exits=network.exits.but(sureness=s))
                for s in SURENESS
            }
        found: list[Candidate] = []
        for name, variant in variants.items():
            described = replace(bundle.described, config=student.config.but(network=variant))
            offered = replace(bundle.compact(), described=described, graphs={})
            found.append(judge.measure(name, judge.calibrated(offered), cautious=tuple(found)))
            share = judge.share_to_pass(found[-1]) if settings.fallback and last else 0
            if share and judge.pays(found[-1], share):
                judge.with_fallback(found[-1], share)
        return found


def _with_exits(student: Checkpoint) -> Checkpoint:
    network = student.config.network
    width, depths = network.encoder.width, tuple(range(1, len(network.encoder.order)))
    if not depths:
        raise InputError("A model of one layer has no early exit.")
    weights = {f"exits.{depth}.weight": torch.eye(width) for depth in depths}
    weights |= {f"exits.{depth}.bias": torch.zeros(width) for depth in depths}
    exits = ExitsConfig(depths=depths, sureness=1)
    return shapes.with_network(student, network.but(exits=exits), student.weights | weights)


def _name(student: Checkpoint) -> str:
    network = student.config.network
    depth, work = len(network.encoder.order), shapes.work(network)
    return f"{depth} × {network.encoder.width}, {work / 1e6:.2g}M"
