"""How one step's gradient is made. The loop knows only that a strategy leaves it in place."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor, nn

from plmforge.nn.layout import Ints
from plmforge.nn.transformer import Transformer
from plmforge.support.console import note
from plmforge.support.errors import InputError
from plmforge.tasks.batches import runs
from plmforge.tasks.objective import Objective, Term

Strategy = Callable[[Objective, Ints], dict[str, Tensor]]
"""Runs the passes for one step's rows. Returns each term's mean, and their sum as `loss`."""


@dataclass
class Accumulate:
    """Splits a step into passes of bounded size. Their gradients sum to that of one pass."""

    network: nn.Module
    pass_tokens: int

    def __post_init__(self) -> None:
        self._weights = list(self.network.parameters())
        self._wide: bool | None = None

    def __call__(self, objective: Objective, rows: Ints) -> dict[str, Tensor]:
        rows = rows[np.argsort(-objective.sizes[rows], kind="stable")]
        while True:
            try:
                return self.passes(objective, rows)
            except torch.OutOfMemoryError:
                pass  # The error holds the failed pass's memory until this block ends.
            self.network.zero_grad()
            self._economise(objective.sizes[rows])

    def passes(self, objective: Objective, rows: Ints) -> dict[str, Tensor]:
        terms, parts = objective.terms(rows), runs(objective.sizes[rows], self.pass_tokens)
        self.sum_in_fp32(len(parts) > 1)
        parts = [slice(None)] if any(term.joint for term in terms.values()) else parts
        losses: dict[str, Tensor] = {}
        for run in parts:
            for name, part in self.one_pass(objective, rows[run], terms).items():
                losses[name] = losses[name] + part if name in losses else part
        return losses

    def one_pass(
        self, objective: Objective, rows: Ints, terms: Mapping[str, Term]
    ) -> dict[str, Tensor]:
        return descend(objective.loss_sums(rows), terms)

    def sum_in_fp32(self, wanted: bool) -> None:
        """A sum of many bf16 gradients would lose the small ones."""
        if wanted != self._wide:
            self._wide = wanted
            for weight in self._weights:
                weight.grad_dtype = torch.float32 if wanted else weight.dtype

    def _economise(self, sizes: Ints) -> None:
        stacks = [m for m in self.network.modules() if isinstance(m, Transformer)]
        if (used := min(self.pass_tokens, int(sizes.sum()))) > sizes.max():
            self.pass_tokens = used // 2
            note(f"Memory ran out. Steps are now split into passes of {self.pass_tokens:,} tokens.")
        elif not all(stack.recompute for stack in stacks):
            note("Memory ran out. Layers are now run again in the backward pass.")
            for stack in stacks:
                stack.recompute = True
        else:
            raise InputError(
                f"The device has no memory to train on one text of {sizes.max():,} tokens. Use a "
                "smaller model, or shorter texts."
            )


def descend(sums: Mapping[str, Tensor], terms: Mapping[str, Term]) -> dict[str, Tensor]:
    """The backward pass of some loss sums. Returns their parts of the step's means."""
    means = {name: total / terms[name].count for name, total in sums.items()}
    loss = reduce(torch.add, (mean * terms[name].weight for name, mean in means.items()))
    torch.autograd.backward(loss)
    return {name: part.detach() for name, part in {"loss": loss, **means}.items()}
