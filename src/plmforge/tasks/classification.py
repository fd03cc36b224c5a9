"""One label for each text: its loss, its score and its predictions."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from plmforge.nn.kernels import sent
from plmforge.nn.layout import Ints
from plmforge.nn.network import Network
from plmforge.support.errors import InputError, listing
from plmforge.tasks.batches import by_length, make_batch
from plmforge.tasks.calibration import fit_temperature
from plmforge.tasks.metrics import score
from plmforge.tasks.objective import Score, Term
from plmforge.text.examples import Examples
from plmforge.text.windows import Windows

MAX_CLASSES = 20_000


@dataclass(frozen=True)
class Classification:
    network: Network
    texts: Windows
    classes: Ints
    """Each text's class."""
    counts: Ints
    """Training rows in each class."""
    metric: str = "accuracy"
    label_smoothing: float = 0.0
    balanced: bool = False
    pass_tokens: int = 2048

    @property
    def sizes(self) -> Ints:
        return self.texts.sizes

    @cached_property
    def class_weights(self) -> NDArray[np.float64]:
        """They average 1 over the training rows. Balanced, each class has the same total."""
        if not self.balanced:
            return np.ones(len(self.counts))
        return np.asarray(self.counts.sum() / np.count_nonzero(self.counts) / self.counts.clip(1))

    def terms(self, rows: Ints) -> Mapping[str, Term]:
        return {"classification": Term(count=len(rows))}

    def loss_sums(self, rows: Ints) -> Mapping[str, Tensor]:
        logits, classes = (
            self.network(make_batch(self.texts, rows, self.pass_tokens)),
            self.classes[rows],
        )
        # A class kept from an earlier model has no rows to defend it, so it is left out.
        present = np.flatnonzero(self.counts)
        losses = functional.cross_entropy(
            logits.index_select(1, sent(present, logits)),
            sent(np.searchsorted(present, classes), logits),
            label_smoothing=self.label_smoothing,
            reduction="none",
        )
        return {"classification": losses @ sent(self.class_weights[classes], losses)}

    @torch.no_grad()
    def features(self, rows: Ints) -> Tensor:
        """What the output layer reads, `[rows, width]`."""
        network = self.network
        vectors = next(network.parameters()).new_empty(len(rows), network.config.encoder.width)
        for places, batch in by_length(self.texts, rows, self.pass_tokens):
            vectors[places] = network.pool(batch)
        return network.head.features(vectors)

    def score(self, logits: Tensor, rows: Ints) -> Score:
        """The loss is taken after calibration, so that mere confidence does not count."""
        true = self.classes[rows]
        predicted = logits.argmax(1).cpu().numpy()
        # Two checkpoints share most mistakes, so they differ by about half a standard error.
        noise = float((predicted == true).std() / len(rows) ** 0.5 / 2)
        return Score(score(self.metric, true, predicted), fit_temperature(logits, true)[1], noise)

    @torch.no_grad()
    def validate(self, rows: Ints) -> tuple[Score, Tensor]:
        logits = self.network.head.output(self.features(rows))
        return self.score(logits, rows), logits


def check_classes(examples: Examples, classes: Sequence[str], *, task_given: bool) -> None:
    """Refuse labels that would train without complaint and give a meaningless model."""
    column = f"{examples.name}: column {examples.columns.label!r}"
    if len(classes) < 2:
        raise InputError(f"{column} has one class, {listing(classes)}. Add rows of another.")
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"{column} has {len(classes):,} classes, over the limit of {MAX_CLASSES:,}. "
            "Check --label-column."
        )
    if not task_given and (kind := _other_kind(Counter(examples.labels))):
        raise InputError(
            f"{column} seems to hold {kind}. plmforge trains one label for each text. Check "
            "--label-column, or add --task classification to take each value as a class."
        )


def _other_kind(counts: Counter[str]) -> str | None:
    numbers = [label for label in counts if re.fullmatch(r"-?\d+([.,]\d+)?", label)]
    fractions = [label for label in numbers if not label.isdigit()]
    if len(numbers) == len(counts) > 20 and len(fractions) > len(counts) / 2:
        return f"measurements, such as {listing(fractions[:3])}"
    if len(counts) > max(10, counts.total() / 2):
        return f"a different value in most rows, such as {listing(list(counts)[:3])}"
    parts = {label: re.split(r"\s*[,;|]\s*", label.strip("[]")) for label in counts}
    alone = {names[0] for names in parts.values() if len(names) == 1}
    joined = [label for label, names in parts.items() if len(names) > 1 and alone >= set(names)]
    if sum(counts[label] for label in joined) > 0.02 * counts.total():
        return f"several labels in a row, such as {listing(joined[:1])}"
    return None
