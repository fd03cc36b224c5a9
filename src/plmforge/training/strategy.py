"""How one step's gradient is made. The loop knows only that a strategy leaves it in place."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from plmforge.nn.layout import Ints
from plmforge.tasks.batches import runs
from plmforge.tasks.objective import Objective

Strategy = Callable[[Ints], Tensor]
"""Runs the forward and backward passes for one step's rows, and returns the loss."""


@dataclass(frozen=True)
class Accumulate:
    """Splits a step into passes of bounded size. Their gradients sum to that of one pass."""

    network: nn.Module
    objective: Objective
    pass_tokens: int

    def __call__(self, rows: Ints) -> Tensor:
        terms, sizes = self.objective.terms(rows), self.objective.sizes
        rows = rows[np.argsort(-sizes[rows], kind="stable")]
        several = sizes[rows].sum() > self.pass_tokens
        for weight in self.network.parameters():
            # A sum of many bf16 gradients would lose the small ones.
            weight.grad_dtype = torch.float32 if several else weight.dtype
        losses = []
        for run in runs(sizes[rows], self.pass_tokens):
            sums = self.objective.loss_sums(rows[run])
            parts = [
                total * (terms[name].weight / terms[name].count) for name, total in sums.items()
            ]
            loss = torch.stack(parts).sum()
            torch.autograd.backward(loss)
            losses.append(loss.detach())
        return torch.stack(losses).sum()
