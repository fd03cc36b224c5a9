"""Trains one stage of a student on the one loop."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plmforge.checkpoints.files import read_json, write_json
from plmforge.checkpoints.model import Checkpoint
from plmforge.compression import int8
from plmforge.compression.distillation import Lesson, Pupil, Syllabus, imitation_of
from plmforge.compression.pupils import Materials
from plmforge.compression.settings import Compression
from plmforge.compression.shapes import with_network, work
from plmforge.compression.subject import Classes, Subject
from plmforge.nn.layout import Ints
from plmforge.support.atomic import new_file
from plmforge.support.hardware import Hardware
from plmforge.tasks.batches import by_length
from plmforge.tasks.objective import Score
from plmforge.text.windows import Text
from plmforge.training.loop import Loop
from plmforge.training.resume import RunStore
from plmforge.training.strategy import Accumulate

SCORED_TOKENS = 1500
FEWEST_STEPS = 40
USUAL_WORK, MOST_PACE = 1e6, 2.5


@dataclass
class Workshop:
    materials: Materials
    subject: Subject
    watched: tuple[Sequence[Text], Ints]
    """Held-out texts and their rows, on which a classifier's loss is reported."""
    settings: Compression
    hardware: Hardware
    scratch: Path
    identity: Mapping[str, Any]
    stages: int = 0
    replayed_seconds: float = 0.0
    """What the stages of an interrupted run had already taken."""

    def once(self, decide: Callable[[], bool]) -> bool:
        """A decision that rests on the clock. A resumed run repeats it, whatever the clock says."""
        path = self.scratch / f"stage-{self.stages}.json"
        if not path.exists():
            with new_file(path, overwrite=True) as draft:
                write_json(draft, {"decision": decide()})
        return bool(read_json(path)["decision"])

    def train(
        self, student: Checkpoint, deadline: float, technique: str | None, *, foreign: bool
    ) -> Checkpoint:
        materials, settings = self.materials, self._settings_for(student)
        self.stages += 1
        torch.manual_seed(settings.seed)
        pupil = materials.pupil(student, technique, foreign=foreign, matches=settings.matches)
        teacher = materials.frozen_teacher() if settings.matches else None
        assert settings.losses
        lesson = Lesson(pupil, materials.pool, self.subject, settings.losses, teacher, settings)
        identity = {**self.identity, "student": student.config.network.model_dump()}
        path = self.scratch / f"stage-{self.stages}.safetensors"
        store = RunStore(path, identity, overwrite=True)
        # Stand-ins mix their weights with the teacher's, or with masks, all in fp32.
        hardware = replace(self.hardware, dtype=torch.float32) if technique else self.hardware
        strategy = Accumulate(pupil, settings.pass_tokens)
        validate = partial(self._score, student, pupil)
        loop = Loop(pupil, strategy, Syllabus(lesson), validate, settings, hardware, store)
        loop.adjust = lambda _, done: pupil.technique.adjust(done)
        if store.started:
            loop.resume()
            self.replayed_seconds += loop.progress.seconds
        else:
            began = time.monotonic()
            pupil.eval()
            score, outputs = validate()
            spent = time.monotonic() - began
            loop.start(score, outputs, max(deadline - time.monotonic() - spent, spent), spent)
        outcome = loop.run(keep_state=True)
        pupil.float().load_state_dict(outcome.weights, strict=False)
        found = pupil.technique.finish(pupil.network)
        encoder = found.encoder.with_dropout(student.config.network.encoder.dropout)
        weights = {name: tensor.cpu() for name, tensor in pupil.network.state_dict().items()}
        config = found.but(encoder=encoder) if technique == "search" else student.config.network
        return with_network(student, config, weights)

    def _settings_for(self, student: Checkpoint) -> Compression:
        settings, texts = self.settings, self.materials.pool.texts
        size = settings.batch_size or max(4, round(settings.batch_tokens / texts.sizes.mean()))
        least = 0 if "epochs" in settings.model_fields_set else FEWEST_STEPS * size / len(texts)
        return settings.but(
            batch_size=size,
            epochs=max(settings.epochs, least),
            lr=settings.lr * min(MOST_PACE, (USUAL_WORK / work(student.config.network)) ** 0.5),
            seed=(settings.seed + self.stages) % 2**63,
        )

    @torch.no_grad()
    def _score(self, student: Checkpoint, pupil: Pupil) -> tuple[Score, Tensor]:
        subject, pool, total = self.subject, self.materials.pool, 0.0
        if isinstance(subject, Classes):
            texts, rows = student.tokenize(self.watched[0]), self.watched[1]
        else:
            texts, rows = pool.texts, np.arange(pool.answered)
        sample = int8.sample_rows(texts, np.arange(len(rows)), SCORED_TOKENS)
        for places, batch in by_length(texts, sample, self.settings.pass_tokens):
            outputs, own = pupil.network(batch), rows[sample[places]]
            total += float(
                subject.label_loss(outputs, own)
                if isinstance(subject, Classes)
                else imitation_of(pool, subject, outputs, own, 1)
            )
        return Score(None, total / len(sample)), torch.empty(0)
