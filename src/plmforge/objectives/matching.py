"""Losses that pull what a student computes on its way towards what its teacher does."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from plmforge.nn.blocks import pair_scores
from plmforge.nn.config import TransformerConfig
from plmforge.nn.layout import Ints, Layout, Trace
from plmforge.support.errors import InputError
from plmforge.support.values import Value
from plmforge.tasks.objective import Term

Weight = Annotated[float, Field(ge=0)]


class Matching(Value):
    """The weight of each loss. Each student layer follows the teacher's at the same fraction."""

    cosine: Weight = 0
    """1 − the cosine of the last states (Sanh et al. 2019)."""
    first_tokens: Weight = 0
    """The squared distance of the first token's unit vectors, below the top (Sun et al. 2019)."""
    states: Weight = 0
    """The squared error of the embedding and of each layer (Jiao et al. 2020)."""
    attention: Weight = 0
    """The squared error of attention scores, before the softmax (Jiao et al. 2020)."""
    relations: Weight = 0
    """The divergence of the last layer's attention and value relations (Wang et al. 2020)."""

    def terms(self, lengths: Ints) -> dict[str, Term]:
        return {
            name: Term(len(lengths) if name == "first_tokens" else int(lengths.sum()), weight)
            for name, weight in self
            if weight
        }


class Matcher(nn.Module):
    """Holds the learned map from a narrow student's states to its teacher's."""

    def __init__(self, student: TransformerConfig, teacher: TransformerConfig) -> None:
        super().__init__()
        if any(layer.mixer.kind != "attention" for layer in (*student.layers, *teacher.layers)):
            raise InputError("Layers can be matched only if both models use attention.")
        ours, theirs = len(student.order), len(teacher.order)
        self.pairs = [(depth, math.ceil(depth * theirs / ours)) for depth in range(ours + 1)]
        same = student.width == teacher.width
        self.widen = nn.Identity() if same else nn.Linear(student.width, teacher.width)

    def forward(
        self, wanted: Matching, ours: Trace, theirs: Trace, lengths: Ints
    ) -> dict[str, Tensor]:
        layout, sums = Layout.of(lengths), {}

        def states(
            pair: tuple[int, int], rows: Ints | slice = slice(None)
        ) -> tuple[Tensor, Tensor]:
            return self.widen(ours.states[pair[0]][rows].float()), theirs.states[pair[1]][
                rows
            ].float()

        if wanted.cosine:
            sums["cosine"] = (1 - functional.cosine_similarity(*states(self.pairs[-1]))).sum()
        if wanted.first_tokens:
            below = self.pairs[1:-1] or self.pairs[1:]
            units = (map(functional.normalize, states(pair, layout.starts)) for pair in below)
            sums["first_tokens"] = _mean([(a - b).square().sum() for a, b in units])
        if wanted.states:
            gaps = (a - b for a, b in map(states, self.pairs))
            sums["states"] = _mean([gap.square().mean(1).sum() for gap in gaps])
        if wanted.attention:
            sums["attention"] = _mean(
                [
                    _compare(ours.attention[a - 1][:2], theirs.attention[b - 1][:2], layout, False)
                    for a, b in self.pairs[1:]
                ]
            )
        if wanted.relations:
            a, b = ours.attention[-1], theirs.attention[-1]
            of_values = _compare((a[2], a[2]), (b[2], b[2]), layout, True)
            sums["relations"] = _compare(a[:2], b[:2], layout, True) + of_values
        return sums


def _mean(values: list[Tensor]) -> Tensor:
    return torch.stack(values).mean()


def _compare(
    ours: tuple[Tensor, Tensor], theirs: tuple[Tensor, Tensor], layout: Layout, as_shares: bool
) -> Tensor:
    """The gap between two sets of scores, summed over tokens and averaged over heads."""
    # Models with other numbers of heads are cut into the same number (Wang et al. 2021).
    heads = math.gcd(ours[0].shape[1:].numel(), theirs[0].shape[1])

    def cut(x: Tensor) -> Tensor:
        return x[: layout.total].float().view(layout.total, heads, -1)

    student, teacher = (pair_scores(cut(a), cut(b), layout) for a, b in (ours, theirs))
    total = ours[0].new_zeros((), dtype=torch.float32)
    for (a, real), (b, _) in zip(student, teacher, strict=True):
        keys = real[:, None, None]
        if as_shares:
            a, b = (x.masked_fill(~keys, -1e30).log_softmax(-1) for x in (a, b))
            gaps = (b.exp() * (b - a)).sum(-1)
        else:
            gaps = ((a - b).square() * keys).sum(-1) / keys.sum(-1)
        total = total + (gaps.mean(1) * real).sum()
    return total
