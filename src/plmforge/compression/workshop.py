"""Trains one stage of a student on the one loop."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from plmforge.checkpoints.files import read_json, write_json
from plmforge.checkpoints.model import Checkpoint
from plmforge.compression import int8, techniques
from plmforge.compression.distillation import Lesson, Pupil, Syllabus, normalised
from plmforge.compression.pool import Pool
from plmforge.compression.search import Search
from plmforge.compression.settings import Compression
from plmforge.compression.shapes import with_network, work
from plmforge.compression.techniques import Technique
from plmforge.nn import rows as moves
from plmforge.nn.layout import Batch, Ints, Trace
from plmforge.nn.network import Network
from plmforge.nn.weights import relayered, ridge_fit
from plmforge.objectives.matching import Matcher
from plmforge.objectives.mixed_vocabulary import MixedVocabulary
from plmforge.support.atomic import new_file
from plmforge.support.hardware import Hardware
from plmforge.tasks.batches import by_length
from plmforge.tasks.objective import Score
from plmforge.tasks.subject import Subject
from plmforge.text.windows import Text
from plmforge.training.loop import Loop
from plmforge.training.resume import RunStore
from plmforge.training.strategy import Accumulate

SCORED_TOKENS = 1500
FEWEST_STEPS = 40
USUAL_WORK, MOST_PACE = 1e6, 2.5


@dataclass
class Workshop:
    teacher: Checkpoint
    pool: Pool
    subject: Subject
    watched: tuple[Sequence[Text], Ints]
    """Held-out texts and their rows, on which a stage's loss is reported."""
    settings: Compression
    hardware: Hardware
    scratch: Path
    identity: Mapping[str, Any]
    sample_tokens: int
    """For the quick measurements that come before a stage."""
    stages: int = 0
    replayed_seconds: float = 0.0
    """What the stages of an interrupted run had already taken."""

    def open(self, model: Checkpoint) -> Network:
        config = model.config.network
        config = config.but(encoder=config.encoder.with_dropout(0))
        return Network.of(config, model.weights, self.hardware.device)

    def sample(self, share: float = 1.0) -> Iterator[tuple[Ints, Batch]]:
        """Batches of texts that the teacher has answered, with their rows in the pool."""
        texts, taught = self.pool.texts, np.arange(len(self.pool.outputs))
        rows = int8.sample_rows(texts, taught, int(share * self.sample_tokens))
        return ((rows[places], batch) for places, batch in by_length(texts, rows, int8.PASS_TOKENS))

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
        """The vectors of a `foreign` student do not lie where the teacher's do."""
        settings, texts = self.settings, self.pool.texts
        self.stages += 1
        torch.manual_seed(settings.seed)
        pupil, teacher = self._pupil(student, technique, foreign)
        size = settings.batch_size or max(4, round(settings.batch_tokens / texts.sizes.mean()))
        least = 0 if "epochs" in settings.model_fields_set else FEWEST_STEPS * size / len(texts)
        settings = settings.but(
            batch_size=size,
            epochs=max(settings.epochs, least),
            lr=settings.lr * min(MOST_PACE, (USUAL_WORK / work(student.config.network)) ** 0.5),
            seed=(settings.seed + self.stages) % 2**63,
        )
        assert settings.losses
        lesson = Lesson(
            pupil,
            self.pool,
            self.subject,
            settings.losses,
            teacher,
            settings.traces,
            settings.pass_tokens,
        )
        identity = {**self.identity, "student": student.config.network.model_dump()}
        store = RunStore(
            self.scratch / f"stage-{self.stages}.safetensors", identity, overwrite=True
        )
        # Stand-ins mix their weights with the teacher's, or with masks, all in fp32.
        hardware = replace(self.hardware, dtype=torch.float32) if technique else self.hardware
        course, strategy = (
            Syllabus(lesson, settings.opening, settings),
            Accumulate(pupil, settings.pass_tokens),
        )
        loop = Loop(
            pupil, strategy, course, partial(self._score, student, pupil), settings, hardware, store
        )
        loop.adjust = lambda _, done: pupil.technique.adjust(done)
        if store.started:
            loop.resume()
            self.replayed_seconds += loop.progress.seconds
        else:
            began = time.monotonic()
            score, outputs = self._score(student, pupil.eval())
            spent = time.monotonic() - began
            loop.start(score, outputs, max(deadline - time.monotonic() - spent, spent), spent)
        outcome = loop.run(keep_state=True)
        pupil.float().load_state_dict(outcome.weights, strict=False)
        found = pupil.technique.finish(pupil.network)
        encoder = found.encoder.with_dropout(student.config.network.encoder.dropout)
        weights = {name: tensor.cpu() for name, tensor in pupil.network.state_dict().items()}
        config = found.but(encoder=encoder) if technique == "search" else student.config.network
        return with_network(student, config, weights)

    @torch.no_grad()
    def _score(self, student: Checkpoint, pupil: Pupil) -> tuple[Score, Tensor]:
        texts, rows = student.tokenize(self.watched[0]), self.watched[1]
        sample, total = int8.sample_rows(texts, np.arange(len(texts)), SCORED_TOKENS), 0.0
        for places, batch in by_length(texts, sample, self.settings.pass_tokens):
            total += float(self.subject.label_loss(pupil.network(batch), rows[sample[places]]))
        return Score(None, total / len(sample)), torch.empty(0)

    def _pupil(
        self, student: Checkpoint, technique: str | None, foreign: bool
    ) -> tuple[Pupil, Network | None]:
        network, theirs = self.open(student), self.teacher.config.network.encoder
        ours, widen = network.config.encoder, self._fit_maps(network, foreign)
        matcher = Matcher(ours, theirs) if self.settings.matches else None
        pupil = Pupil(network, widen, matcher, self._technique(technique, student, network))
        return pupil.to(self.hardware.device), self._frozen_teacher() if matcher else None

    def _frozen_teacher(self) -> Network:
        unshared = relayered(self.teacher.config.network, self.teacher.weights)
        return self.open(with_network(self.teacher, *unshared)).requires_grad_(False)

    def _technique(self, name: str | None, student: Checkpoint, network: Network) -> Technique:
        match name:
            case "masking":
                return techniques.replace_matrices(network, lambda _, m: techniques.Masked(m))
            case "rounding":
                samples = int8.calibration_texts(
                    student, self.pool.texts, np.arange(len(self.pool.texts))
                )
                found = int8.calibrate(network, samples)
                return techniques.replace_matrices(
                    network, lambda n, m: techniques.Rounded(m, found[n][0])
                )
            case "squeezing":
                return techniques.squeeze(network, self._frozen_teacher())
            case "replacing":
                return techniques.Replacing(network, self._frozen_teacher())
            case "mixed_vocabulary":
                small, large = student.tokenizer, self.teacher.tokenizer
                return techniques.ThroughTeacher(
                    MixedVocabulary(network, self._frozen_teacher(), small, large)
                )
            case "search":
                return Search(network)
            case "exits":
                return techniques.Exits()
        return Technique()

    @torch.no_grad()
    def _fit_maps(self, network: Network, foreign: bool) -> nn.Module:
        """Start each new linear map at its least-squares fit: the head, the exits and `widen`."""
        new_head = foreign and not network.head.output.weight.any()
        if not (foreign or network.exits):
            return nn.Identity()
        pooling, taught, vectors = network.config.pooling, [], []
        at_exits: dict[str, list[Tensor]] = {depth: [] for depth in network.exits}
        for rows, batch in self.sample():
            taught.append(rows)
            if not at_exits:
                vectors.append(network.pool(batch))
                continue
            [pack] = batch.packs
            vectors.append(
                network.pool_windows(pack.ids, pack.layout.traced(trace := Trace()), pooling)
            )
            for depth, found in at_exits.items():
                found.append(moves.pooled(trace.states[int(depth)], pack.layout, pooling))
        rows, ours = np.concatenate(taught), torch.cat(vectors)
        for depth, found in at_exits.items():
            ridge_fit(network.exits[depth], torch.cat(found), ours)  # type: ignore[arg-type]
        if new_head:
            ridge_fit(
                network.head.output, network.head.features(ours), self.pool.outputs[rows].to(ours)
            )
        if not foreign:
            return nn.Identity()
        widen = nn.Linear(ours.shape[1], self.pool.vectors.shape[1])
        ridge_fit(widen, normalised(ours), normalised(self.pool.vectors[rows].to(ours)))
        return widen
