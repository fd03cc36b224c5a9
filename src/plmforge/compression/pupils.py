"""Sets a student up for a stage: its stand-ins, and the linear maps that start fitted."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from plmforge.checkpoints.model import Checkpoint
from plmforge.compression import int8, techniques
from plmforge.compression.distillation import Pupil, normalised
from plmforge.compression.pool import Pool
from plmforge.compression.search import Search
from plmforge.compression.shapes import with_network
from plmforge.compression.techniques import Technique
from plmforge.nn.layout import Batch, Ints, Trace
from plmforge.nn.network import Network
from plmforge.nn.rows import pooled
from plmforge.nn.stand_ins import replace_matrices
from plmforge.nn.weights import relayered, ridge_fit
from plmforge.objectives.matching import Matcher
from plmforge.objectives.mixed_vocabulary import MixedVocabulary
from plmforge.tasks.batches import by_length


@dataclass
class Materials:
    teacher: Checkpoint
    pool: Pool
    device: torch.device
    sample_tokens: int
    """For the quick measurements that come before a stage."""

    def open(self, model: Checkpoint) -> Network:
        config = model.config.network
        config = config.but(encoder=config.encoder.with_dropout(0))
        return Network.of(config, model.weights, self.device)

    def frozen_teacher(self) -> Network:
        unshared = relayered(self.teacher.config.network, self.teacher.weights)
        return self.open(with_network(self.teacher, *unshared)).requires_grad_(False)

    def sample(self, share: float = 1.0) -> Iterator[tuple[Ints, Batch]]:
        """Batches of texts that the teacher has answered, with their rows in the pool."""
        texts, taught = self.pool.texts, np.arange(self.pool.answered)
        rows = int8.sample_rows(texts, taught, int(share * self.sample_tokens))
        return ((rows[places], batch) for places, batch in by_length(texts, rows, int8.PASS_TOKENS))

    def pupil(
        self, student: Checkpoint, technique: str | None, *, foreign: bool, matches: bool
    ) -> Pupil:
        """The vectors of a `foreign` student do not lie where the teacher's do."""
        network, theirs = self.open(student), self.teacher.config.network.encoder
        if network.exits:
            self._fit_exits(network)
        widen = self._fit_to_teacher(network) if foreign else nn.Identity()
        matcher = Matcher(network.config.encoder, theirs) if matches else None
        pupil = Pupil(network, widen, matcher, self._technique(technique, student, network))
        return pupil.to(self.device)

    def _technique(self, name: str | None, student: Checkpoint, network: Network) -> Technique:
        match name:
            case "masking":
                replace_matrices(network, lambda _, matrix: techniques.Masked(matrix))
            case "rounding":
                texts = self.pool.texts
                samples = int8.calibration_texts(student, texts, np.arange(len(texts)))
                found = int8.calibrate(network, samples)
                replace_matrices(network, lambda n, m: techniques.Rounded(m, found[n][0]))
            case "squeezing":
                techniques.squeeze(network, self.frozen_teacher())
            case "replacing":
                return techniques.Replacing(network, self.frozen_teacher())
            case "mixed_vocabulary":
                vocabularies = student.tokenizer, self.teacher.tokenizer
                mixing = MixedVocabulary(network, self.frozen_teacher(), *vocabularies)
                return techniques.ThroughTeacher(mixing)
            case "search":
                return Search(network)
            case "exits":
                return techniques.Exits()
        return Technique()

    @torch.no_grad()
    def _fit_exits(self, network: Network) -> None:
        pooling, last = network.config.pooling, []
        early: dict[str, list[Tensor]] = {depth: [] for depth in network.exits}
        for _, batch in self.sample():
            [pack], trace = batch.packs, Trace()
            last.append(network.pool_windows(pack.ids, pack.layout.traced(trace), pooling))
            for depth, found in early.items():
                found.append(pooled(trace.states[int(depth)], pack.layout, pooling))
        for depth, found in early.items():
            ridge_fit(network.exits[depth], torch.cat(found), torch.cat(last))

    @torch.no_grad()
    def _fit_to_teacher(self, network: Network) -> nn.Module:
        """Fit the head, if it is still all zeros, and return a map to the teacher's vectors."""
        parts = [(self.pool.units(rows), network.pool(batch)) for rows, batch in self.sample()]
        rows, ours = np.concatenate([r for r, _ in parts]), torch.cat([v for _, v in parts])
        if network.config.head and not (head := network.head).output.weight.any():
            ridge_fit(head.output, head.features(ours), self.pool.outputs[rows].to(ours))
        widen = nn.Linear(ours.shape[1], self.pool.vectors.shape[1])
        ridge_fit(widen, normalised(ours), normalised(self.pool.vectors[rows].to(ours)))
        return widen
