"""The losses of every task with a head. Each is linear in its target, so targets can be mixed."""

import torch
from torch import Tensor
from torch.nn import functional

from plmforge.nn.kernels import sent
from plmforge.tasks.task import Targets

NEVER = -1e4


def _log_chances(outputs: Tensor, targets: Targets) -> Tensor:
    if targets.allowed is not None:
        outputs = outputs.masked_fill(sent(~targets.allowed, outputs), NEVER)
    if targets.groups is None:
        return outputs.log_softmax(1)
    groups = sent(targets.groups, outputs)
    blank = outputs.new_zeros(targets.groups[-1] + 1, outputs.shape[1])
    index = groups[:, None].expand_as(outputs)
    tops = blank.scatter_reduce(0, index, outputs.detach(), "amax", include_self=False)
    shifted = outputs - tops.index_select(0, groups)
    return shifted - blank.index_add(0, groups, shifted.exp()).log().index_select(0, groups)


def expected(outputs: Tensor, targets: Targets) -> Tensor:
    """The probabilities, or values, that `outputs` stand for."""
    if targets.link == "squared":
        return outputs
    return outputs.sigmoid() if targets.link == "sigmoid" else _log_chances(outputs, targets).exp()


def _total(losses: Tensor, targets: Targets) -> Tensor:
    return (losses if targets.weights is None else losses * sent(targets.weights, losses)).sum()


def loss_sum(outputs: Tensor, targets: Targets, wanted: Tensor | None = None) -> Tensor:
    wanted = sent(targets.wanted, outputs) if wanted is None else wanted
    if targets.link == "squared":
        return _total((outputs - wanted).square() / 2, targets)
    if targets.link == "sigmoid":
        return _total(functional.softplus(outputs) - wanted * outputs, targets)
    return _total(-wanted * _log_chances(outputs, targets), targets)


def divergence(ours: Tensor, theirs: Tensor, targets: Targets) -> Tensor:
    """KL divergence in both directions, summed. For values it is the squared difference."""
    return _total((expected(ours, targets) - expected(theirs, targets)) * (ours - theirs), targets)


def imitation(outputs: Tensor, taught: Tensor, targets: Targets, temperature: float) -> Tensor:
    """KL divergence from a teacher, both softened (Hinton et al. 2015)."""
    outputs, taught = outputs / temperature, taught / temperature
    with torch.no_grad():
        wanted = expected(taught, targets)
        least = loss_sum(taught, targets, wanted)
    return (loss_sum(outputs, targets, wanted) - least) * temperature**2
