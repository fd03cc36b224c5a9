"""AdamW (Loshchilov and Hutter 2019) on fp32 master weights, with clipping.

On a CPU the update is bound by memory, so it touches each tensor as few times as it can, and only
the embedding rows that the step used.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from plmforge.nn.network import Network
from plmforge.nn.slots import Table
from plmforge.training.settings import LoopSettings

BETAS, EPS = (0.9, 0.999), 1e-8
SPARSE_FROM_ROWS = 1024


@dataclass
class _Slot:
    weight: nn.Parameter
    master: Tensor
    """The weight's own memory, unless the network computes in a lower precision."""
    mean: Tensor
    square: Tensor
    decays: bool


class AdamW:
    """Casts `network` to `dtype`, and keeps the fp32 weights."""

    def __init__(self, network: Network, dtype: torch.dtype, settings: LoopSettings) -> None:
        self._settings = settings
        tables = {id(m.weight): m for m in network.modules() if isinstance(m, Table)}
        for table in tables.values():
            table.sparse = table.weight.is_cpu and len(table.weight) >= SPARSE_FROM_ROWS
        self._slots = {
            name: _Slot(
                weight,
                weight.data,
                _zeros_like(weight),
                _zeros_like(weight),
                decays=weight.ndim > 1 and id(weight) not in tables,
            )
            for name, weight in network.named_parameters()
        }
        self._steps = next(network.parameters()).new_zeros(())
        network.compute_in(dtype)

    def weights(self) -> dict[str, Tensor]:
        return {name: slot.master for name, slot in self._slots.items()}

    def state(self) -> dict[str, Tensor]:
        state = {"steps": self._steps}
        for name, slot in self._slots.items():
            state |= {
                f"{part}.{name}": getattr(slot, part) for part in ("master", "mean", "square")
            }
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
        for slot in self._slots.values():
            slot.weight.data.copy_(slot.master)

    @torch.no_grad()
    def step(self, lr: float) -> bool:
        """Use and clear the gradients. If they are not finite, change nothing and return False."""
        work = []
        for slot in self._slots.values():
            if (grad := slot.weight.grad) is not None:
                work.append((slot, grad.coalesce() if grad.is_sparse else grad))
                slot.weight.grad = None
        squares = [_squared_norm(grad.values() if grad.is_sparse else grad) for _, grad in work]
        norm = math.sqrt(torch.stack(squares).sum())
        if not math.isfinite(norm):
            return False
        self._steps += 1
        excess = max(1.0, norm / self._settings.clip)
        if self._steps.is_cpu:
            # One tensor at a time, so that its casts happen while it is still in the cache.
            batches = [[item] for item in work]
        else:
            batches = [[item for item in work if item[0].decays == d] for d in (True, False)]
        for batch in filter(None, batches):
            self._update(batch, lr, excess)
        return True

    def _update(self, batch: list[tuple[_Slot, Tensor]], lr: float, excess: float) -> None:
        slot, grad = batch[0]
        decay = self._settings.weight_decay * slot.decays
        if grad.is_sparse:
            rows, tables = grad.indices()[0], (slot.master, slot.mean, slot.square)
            master, mean, square = parts = [table.index_select(0, rows) for table in tables]
            self._kernel([master], [grad.values()], [mean], [square], lr, decay, excess)
            for table, part in zip(tables, parts, strict=True):
                table.index_copy_(0, rows, part)
            return
        slots = [slot for slot, _ in batch]
        masters, grads = [s.master for s in slots], [grad.float() for _, grad in batch]
        means, squares = [s.mean for s in slots], [s.square for s in slots]
        self._kernel(masters, grads, means, squares, lr, decay, excess)
        if cast := [slot for slot in slots if slot.weight.dtype != torch.float32]:
            torch._foreach_copy_([s.weight.data for s in cast], [s.master for s in cast])

    def _kernel(
        self,
        masters: list[Tensor],
        grads: list[Tensor],
        means: list[Tensor],
        squares: list[Tensor],
        lr: float,
        decay: float,
        excess: float,
    ) -> None:
        scale = None
        if excess > 1 and self._steps.is_mps:
            torch._foreach_mul_(grads, 1 / excess)
        elif excess > 1:
            scale = torch.full_like(self._steps, excess)  # The kernel divides by it as it goes.
        torch._fused_adamw_(
            masters,
            grads,
            means,
            squares,
            [],
            [self._steps] * len(masters),
            lr=lr,
            beta1=BETAS[0],
            beta2=BETAS[1],
            weight_decay=decay,
            eps=EPS,
            amsgrad=False,
            maximize=False,
            grad_scale=scale,
        )


def _zeros_like(weight: Tensor) -> Tensor:
    if weight.is_cpu:
        # NumPy's zeros take no memory until written, and most embedding rows never are.
        return torch.from_numpy(np.zeros(weight.shape, np.float32))
    return torch.zeros_like(weight)


def _squared_norm(grad: Tensor) -> Tensor:
    flat = grad.reshape(-1).float()
    return flat @ flat
