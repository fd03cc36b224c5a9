"""SBERT-WK (Wang and Kuo 2020): a sentence vector from how each token changes between layers."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from plmforge.nn.layout import Ints, Layout
from plmforge.nn.rows import merged
from plmforge.nn.transformer import Transformer

REACH = 2
TINY = 1e-6


def subspace_pooled(encoder: Transformer, ids: Ints, layout: Layout) -> Tensor:
    """`[sequences, width]`. It reads the upper two thirds of the layers, as the paper does."""
    depths = range(min(encoder.depth // 3, max(0, encoder.depth - 2)), encoder.depth + 1)
    states = torch.stack(encoder(ids, layout, depths=depths), 1).float()
    vectors, importance = unified(states)
    shares = importance.cpu().double().numpy() + TINY**2
    # The closing token changes far more than any word, and would be nearly all of the vector.
    shares[(layout.starts + layout.lengths - 1)[layout.lengths > 1]] = 0
    totals = np.bincount(layout.sequences, shares)
    return merged(vectors, layout.sequences, shares / totals[layout.sequences], by_maximum=False)


def unified(states: Tensor) -> tuple[Tensor, Tensor]:
    """From `[tokens, depths, width]`: each token's one vector, and how much the token counts."""
    unit, count = functional.normalize(states, dim=2).double(), states.shape[1]
    cosines, novelty, alignment = unit @ unit.mT, [], []
    for depth in range(count):
        near = [d for d in range(count) if 0 < abs(d - depth) <= REACH]
        shared, gram = cosines[:, near, depth], cosines[:, near][:, :, near]
        within = torch.linalg.solve(gram + TINY * torch.eye(len(near)).to(gram), shared)
        # What is left of a unit vector outside the span of its neighbours.
        novelty.append((1 - (within * shared).sum(1)).clamp(min=TINY**2).sqrt())
        alignment.append(1 / shared.mean(1).clamp(min=TINY))
    new, apart = (functional.normalize(torch.stack(w, 1), p=1) for w in (novelty, alignment))
    importance = cosines.diagonal(1, 1, 2).var(1, correction=0)
    return torch.einsum("td,tdw->tw", (new + apart).to(states) / 2, states), importance
