"""The texts that a student learns from, with the teacher's answers to them."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from plmforge.checkpoints.bundle import Bundle
from plmforge.inference.model import Model
from plmforge.nn.layout import Ints
from plmforge.nn.weights import TOKENS
from plmforge.support.console import progress
from plmforge.tasks.batches import runs
from plmforge.text.windows import Windows

# The chance that a token is dropped, swapped for a near word, or swapped for any of the text's.
DROPPED, NEAR, ANY = 0.1, 0.15, 0.05
NEIGHBOURS, MOST_CANDIDATES = 8, 50_000
SLICE_TOKENS = 8192
MOST_TEXTS, MOST_VECTORS = 400_000, 2_000_000


@dataclass(frozen=True)
class Pool:
    texts: Windows
    labelled: Ints
    """Each text's row among the labelled ones, or -1."""
    vectors: Tensor
    outputs: Tensor
    """The teacher's, for as many of the first texts as there was time for. Or for each token."""

    @property
    def per_token(self) -> bool:
        return len(self.outputs) > len(self.texts)

    @property
    def answered(self) -> int:
        return min(len(self.outputs), len(self.texts))

    def units(self, rows: Ints) -> Ints:
        """The rows of `vectors` and `outputs` for some answered texts."""
        return self.texts.text_tokens(rows) if self.per_token else rows

    def state(self) -> dict[str, Tensor]:
        texts = self.texts
        parts = texts.ids, texts.segments, texts.lengths, np.diff(texts.window_edges), self.labelled
        tensors = [*map(torch.tensor, parts), self.vectors, self.outputs]
        return {str(index): tensor for index, tensor in enumerate(tensors)}

    @classmethod
    def restored(cls, state: dict[str, Tensor]) -> Pool:
        *parts, labelled, vectors, outputs = (state[str(i)].clone() for i in range(len(state)))
        return cls(
            Windows.of(*(part.numpy() for part in parts)), labelled.numpy(), vectors, outputs
        )


def teach(
    teacher: Model, texts: Windows, labelled: Ints, copies: int, seed: int, deadline: float
) -> Pool:
    """Ask the teacher about `texts`, and then about augmented copies, until the deadline."""
    parts: list[Windows] = []
    answers: list[tuple[np.ndarray, np.ndarray]] = []
    began = time.monotonic()
    copies = min(copies, MOST_TEXTS // len(texts))
    with progress("Asking the teacher") as show:
        for part in _slices(teacher.bundle, texts, copies, seed):
            if answers and (
                time.monotonic() > deadline or sum(len(v) for v, _ in answers) > MOST_VECTORS
            ):
                break
            parts.append(part)
            vectors, outputs = teacher.outputs(part, np.arange(len(part)))
            answers.append((vectors.astype(np.float16), outputs))
            by_clock = (time.monotonic() - began) / max(deadline - began, 1e-3)
            show(min(1.0, max(by_clock, sum(map(len, parts)) / len(texts) / (copies + 1))))
    said = [torch.from_numpy(np.concatenate(side)) for side in zip(*answers, strict=True)]
    count = sum(map(len, parts))
    # A text that the teacher never reached still teaches through its label.
    rest = count + np.flatnonzero(labelled[count:] >= 0)
    labels = np.full(count, -1)
    labels[: len(labelled)] = labelled[:count]
    everything = Windows.joined([*parts, texts.select(rest)])
    return Pool(everything, np.r_[labels, labelled[rest]], *said)


def _slices(teacher: Bundle, texts: Windows, copies: int, seed: int) -> Iterator[Windows]:
    parts = [np.arange(run.start, run.stop) for run in runs(texts.sizes, SLICE_TOKENS)]
    yield from map(texts.select, parts)
    if copies:
        augment = Augmenter(teacher, texts, seed)
        yield from (augment(texts.select(rows)) for _ in range(copies) for rows in parts)


class Augmenter:
    """Drops and swaps tokens (Jiao et al. 2020; Tang et al. 2019)."""

    def __init__(self, teacher: Bundle, texts: Windows, seed: int) -> None:
        tokenizer = teacher.described.tokenizer
        self.special = np.array(
            [i for n in (1, 2) for p in tokenizer.template(n) for i in p.ids or ()]
        )
        self.ordinary = texts.ids[~np.isin(texts.ids, self.special)]
        self.chance = np.random.default_rng(seed)
        table = torch.from_numpy(teacher.arrays("fp32")[TOKENS])[: tokenizer.size]
        table = functional.normalize(table - table.mean(0))
        self.used = np.unique(texts.ids)
        options = np.setdiff1d(
            np.union1d(self.used, np.arange(len(table))[:MOST_CANDIDATES]), self.special
        )
        others = table[options.tolist()].T
        # The nearest is the token itself.
        nearest = [
            (rows @ others).topk(min(NEIGHBOURS + 1, len(options))).indices[:, 1:]
            for rows in table[self.used.tolist()].split(1024)
        ]
        self.near = options[torch.cat(nearest).numpy()]

    def __call__(self, texts: Windows) -> Windows:
        ids, chance = texts.ids.copy(), self.chance
        draws = np.where(np.isin(ids, self.special), 1, chance.random(len(ids)))
        near, swapped = draws < NEAR, (draws >= NEAR) & (draws < NEAR + ANY)
        picks = chance.integers(self.near.shape[1], size=near.sum())
        ids[near] = self.near[np.searchsorted(self.used, ids[near]), picks]
        ids[swapped] = chance.choice(self.ordinary, swapped.sum())
        kept = (draws < NEAR + ANY) | (draws >= NEAR + ANY + DROPPED)
        lengths = np.add.reduceat(kept.astype(np.int64), texts.token_edges[:-1])
        return Windows.of(ids[kept], texts.segments[kept], lengths, np.diff(texts.window_edges))
