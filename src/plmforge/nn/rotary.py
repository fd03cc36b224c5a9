"""Rotary positions (Su et al. 2021): queries and keys turn by angles that grow with position."""

from functools import singledispatch
from typing import Any

import torch
from torch import Tensor, nn

from plmforge.nn.config import RotaryConfig
from plmforge.nn.layout import Layout


def _turn(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """Each number in the first half of a head forms a plane with its twin in the second."""
    turned = x * cos
    (first, second), (new_first, new_second) = x.chunk(2, -1), turned.chunk(2, -1)
    new_first.addcmul_(second, sin, value=-direction)
    new_second.addcmul_(first, sin, value=direction)
    return turned


class _Turn(torch.autograd.Function):
    """The gradient is the opposite turn, which needs no copy of the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos, sin
        return _turn(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.angles
        return _turn(grad, cos, sin, -1), None, None


class Rotary(nn.Module):
    def __init__(self, config: RotaryConfig, width: int) -> None:
        super().__init__()
        self.base, self.width = config.base, width

    def frequencies(self) -> Tensor:
        """Radians from one position to the next in each plane, `[width / 2]`."""
        steps = torch.arange(0, self.width, 2, device="cpu").float()
        powers: Tensor = self.base ** (steps / self.width)
        return powers.reciprocal()

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        """`[rows, heads, width]`."""
        return rotate(x, layout, self)


@singledispatch
def rotate(x: Tensor, layout: Layout, rotary: Rotary) -> Tensor:
    name = ("rotary", rotary.base, rotary.width, x.dtype)
    if name not in layout.plans:
        positions = torch.zeros(len(x), 1, 1)
        positions[: layout.total, 0, 0] = torch.from_numpy(layout.positions)
        angles = positions.to(x.device) * rotary.frequencies().to(x.device)
        layout.plans[name] = angles.cos().repeat(1, 1, 2).to(x), angles.sin().to(x)
    turned: Tensor = _Turn.apply(x, *layout.plans[name])
    return turned
