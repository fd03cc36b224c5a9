"""Update rules beside AdamW, whose kernel torch supplies."""

import torch
from torch import Tensor

# Odd quintics that, in turn, push singular values of up to 2 toward 1 (Amsel et al. 2025). Two more
# would reach the weakest directions too, but cost more time than they gain.
POLAR_STEPS = ((4.0669, -2.8612, 0.5184), (3.9096, -2.8234, 0.5250), (3.2856, -2.4153, 0.4853))


def orthogonalise(matrices: Tensor) -> Tensor:
    """Roughly `U @ V.T` of each matrix's singular value decomposition, `[count, rows, columns]`."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-20)
    for step, (a, b, c) in enumerate(POLAR_STEPS):
        gram = x @ x.mT
        if step == 0:  # The Gram matrix bounds the largest singular value more tightly.
            scale = 1.9**2 / (gram.norm(dim=(1, 2), keepdim=True) + 1e-20)
            x, gram = x * scale.sqrt(), gram * scale
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def muon(
    weights: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    lr: float,
    momentum: float,
    decay: float,
    dtype: torch.dtype,
) -> None:
    """Muon (Jordan et al. 2024) on matrices of one shape, at AdamW's scale (Liu et al. 2025)."""
    torch._foreach_lerp_(means, grads, 1 - momentum)
    ahead = torch.stack(torch._foreach_lerp(grads, means, momentum))
    updates = orthogonalise(ahead.to(dtype)).float()
    torch._foreach_mul_(weights, 1 - lr * decay)
    torch._foreach_add_(weights, updates.unbind(), alpha=-lr * 0.2 * max(weights[0].shape) ** 0.5)


def lamb(
    weight: Tensor,
    grad: Tensor,
    moments: tuple[Tensor, Tensor],
    step: Tensor,
    lr: float,
    betas: tuple[float, float],
    decay: float,
) -> None:
    """LAMB (You et al. 2020): Adam's direction, at a length in proportion to the tensor's own."""
    mean, square = moments
    mean.lerp_(grad, 1 - betas[0])
    square.mul_(betas[1]).addcmul_(grad, grad, value=1 - betas[1])
    spread = (square / (1 - betas[1] ** step)).sqrt_().add_(1e-6)
    update = (mean / (1 - betas[0] ** step)).div_(spread).add_(weight, alpha=decay)
    size, length = weight.norm(), update.norm()
    # As in the authors' code, biases and norms take Adam's step as it is.
    trust = torch.where((size > 0) & (length > 0) & (weight.ndim > 1), size / length, 1.0)
    weight.sub_(update.mul_(trust * lr))
