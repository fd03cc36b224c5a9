"""A task's labelled rows as an `Objective`, and their score."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from plmforge.checkpoints.model import TaskConfig
from plmforge.nn.kernels import sent
from plmforge.nn.layout import Ints
from plmforge.nn.network import Network
from plmforge.objectives import links
from plmforge.tasks import calibration
from plmforge.tasks.batches import by_length, make_batch
from plmforge.tasks.embedding import COSINE_SCALE, Retrieval
from plmforge.tasks.objective import Score, Term
from plmforge.tasks.task import Encoded, Metrics, Tallies, Targets, Task

# The passes of a contrastive batch whose activations are kept. The others run twice.
KEPT_PASSES = 8


@dataclass(frozen=True)
class Supervised:
    network: Network
    task: Task
    encoded: Encoded
    truths: Sequence[Any]
    metric: str
    pass_tokens: int = 2048
    rewrite: Callable[[Ints, Tensor], Tensor] | None = None
    """Changes the training targets of some rows, as a teacher does."""

    @property
    def sizes(self) -> Ints:
        return self.encoded.sizes

    def terms(self, rows: Ints) -> Mapping[str, Term]:
        tags = self.task.config.kind == "ner"
        return {"task": Term(int(self.sizes[rows].sum()) if tags else len(rows))}

    def part(self, rows: Ints) -> tuple[Encoded, list[Any]]:
        return self.encoded.select(rows), [self.truths[row] for row in rows]

    def targets(self, rows: Ints) -> Targets:
        return self.task.targets(*self.part(rows))

    def outputs(self, rows: Ints) -> Tensor:
        """`[units, outputs]`, not yet calibrated."""
        texts = self.encoded.select(rows).texts
        logits: Tensor = self.network(make_batch(texts, np.arange(len(texts)), self.pass_tokens))
        return logits

    def loss(self, outputs: Tensor, rows: Ints) -> Tensor:
        targets = self.targets(rows)
        wanted = self.rewrite(rows, sent(targets.wanted, outputs)) if self.rewrite else None
        return links.loss_sum(outputs, targets, wanted)

    def loss_sums(self, rows: Ints) -> Mapping[str, Tensor]:
        return {"task": self.loss(self.outputs(rows), rows)}

    @torch.no_grad()
    def features(self, rows: Ints, finish: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        """What the output layer reads, `[units, width]`, or what `finish` makes of that."""
        network, texts = self.network, self.encoded.select(rows).texts
        places, parts = [], []
        for own, batch in by_length(texts, np.arange(len(texts)), self.pass_tokens):
            places.append(texts.text_tokens(own) if self.task.config.per_token else own)
            parts.append(finish(network.head.features(network.pool(batch))))
        return torch.cat(parts).index_select(0, sent(np.concatenate(places).argsort(), parts[0]))

    def validate(self, rows: Ints) -> tuple[Score, Tensor]:
        outputs = self.features(rows, self.network.head.output)
        return self.score(outputs, rows), outputs

    def _tuned(self, outputs: Tensor, rows: Ints) -> tuple[Task, Tallies]:
        raw, (encoded, truths) = outputs.cpu().numpy(), self.part(rows)
        task = replace(self.task, config=self.task.tuned(raw, encoded, truths, self.metric))
        return task, task.tallies(task.calibrated(raw), encoded, truths)

    def dev_loss(self, outputs: Tensor, rows: Ints) -> float:
        return float(links.loss_sum(outputs, self.targets(rows))) / self.terms(rows)["task"].count

    def score(self, outputs: Tensor, rows: Ints) -> Score:
        if not outputs.isfinite().all():
            return Score(0.0, np.inf)
        task, tallies = self._tuned(outputs, rows)
        return Score(task.score(tallies, self.metric), self.dev_loss(outputs, rows))

    def concluded(self, outputs: Tensor, rows: Ints) -> tuple[TaskConfig, Metrics]:
        """The finished model's task, and its metrics."""
        task, tallies = self._tuned(outputs, rows)
        return task.config, task.metrics(tallies)


@dataclass(frozen=True)
class Classifying(Supervised):
    counts: Ints = field(kw_only=True)
    """Training rows in each class."""
    calibrates: bool = True
    min_precision: float | None = None

    @cached_property
    def classes(self) -> Ints:
        return np.asarray(self.truths)

    def score(self, outputs: Tensor, rows: Ints) -> Score:
        tallies = np.column_stack([self.classes[rows], outputs.argmax(1).cpu().numpy()])
        # Two checkpoints share most mistakes, so they differ by about half a standard error.
        noise = float(np.equal(*tallies.T).std() / len(rows) ** 0.5 / 2)
        return Score(self.task.score(tallies, self.metric), self.dev_loss(outputs, rows), noise)

    def dev_loss(self, outputs: Tensor, rows: Ints) -> float:
        """It is taken after calibration, so that mere confidence does not count."""
        return calibration.fit_temperature(outputs, self.classes[rows])[1]

    def concluded(self, outputs: Tensor, rows: Ints) -> tuple[TaskConfig, Metrics]:
        config = self.task.config
        if self.calibrates:
            temperature, _ = calibration.fit_temperature(outputs, self.classes[rows])
            config = config.but(temperature=temperature)
        task = replace(self.task, config=config)
        tallies = task.tallies(task.calibrated(outputs.cpu().numpy()), *self.part(rows))
        return calibration.with_threshold(task, tallies, self.min_precision)


@dataclass(frozen=True)
class Contrasting(Supervised):
    """Its loss compares a step's rows with one another, so the step is never split."""

    def terms(self, rows: Ints) -> Mapping[str, Term]:
        return {"task": Term(len(rows), joint=True)}

    def outputs(self, rows: Ints) -> Tensor:
        texts = self.encoded.select(rows).texts
        order = np.argsort(-texts.sizes, kind="stable")
        vectors = self.network.pool(make_batch(texts, order, self.pass_tokens), KEPT_PASSES)
        return functional.normalize(vectors.index_select(0, sent(order.argsort(), vectors)))

    @cached_property
    def _matches(self) -> dict[str, set[str]]:
        matches = defaultdict[str, set[str]](set)
        for (query, document, *_), gain in zip(self.encoded.inputs, self.truths, strict=True):
            matches[query] |= {query, document} if gain > 0 else {query}
        return matches

    def loss(self, outputs: Tensor, rows: Ints) -> Tensor:
        encoded, truths = self.part(rows)
        firsts, seconds = (encoded.members[encoded.starts + side] for side in (0, 1))
        queries, gains = outputs.index_select(0, sent(firsts, outputs)), np.array(truths)
        if not isinstance(self.task, Retrieval):
            # CoSENT (Su 2022): a pair with the higher score must have the higher cosine.
            cosines = (queries * outputs.index_select(0, sent(seconds, outputs))).sum(1)
            gaps = COSINE_SCALE * (cosines[:, None] - cosines)
            gaps = gaps.masked_fill(sent(gains[:, None] >= gains, gaps), links.NEVER)
            return functional.pad(gaps.flatten(), (0, 1)).logsumexp(0) * len(rows)
        # Each query finds its document among the step's (Henderson et al. 2017). Its other
        # matches, from any row, are no negatives.
        names = dict(zip(encoded.members, (s for t in encoded.inputs for s in t), strict=True))
        documents = np.unique(np.delete(encoded.members, encoded.starts))
        wanted = documents == seconds[:, None]
        others = [[names[d] not in self._matches[names[q]] for d in documents] for q in firsts]
        targets = Targets(
            "softmax", wanted * (gains[:, None] > 0.0).astype(float), None, wanted | others
        )
        cosines = queries @ outputs.index_select(0, sent(documents, outputs)).T
        return links.loss_sum(COSINE_SCALE * cosines, targets)

    def dev_loss(self, outputs: Tensor, rows: Ints) -> float:
        """One minus the metric, since the loss depends on how rows are batched."""
        task, tallies = self._tuned(outputs, rows)
        return 1 - task.score(tallies, self.metric)
