"""Steps that keep a model steady: against changes to its input, and near its own recent self."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plmforge.nn.kernels import sent
from plmforge.nn.layout import Ints, Layout
from plmforge.nn.network import Network
from plmforge.nn.rows import merged
from plmforge.objectives import links
from plmforge.objectives.supervised import Supervised
from plmforge.tasks.objective import Objective, Term
from plmforge.training.strategy import Accumulate, descend
from plmforge.transfer.settings import FreeLB, Smoothness, Transfer

TINY = 1e-20


@dataclass
class Nudge:
    """What is added to one pass's embeddings, `[tokens, width]`."""

    values: Tensor
    layout: Layout
    scale: Tensor
    """The embeddings' root mean square."""

    def norms(self, x: Tensor, *, largest: bool = False) -> Tensor:
        """Of each token's window, `[tokens, 1]`."""
        windows, ones = self.layout.sequences, np.ones(self.layout.total)
        parts = x.abs().amax(1, keepdim=True) if largest else x.square().sum(1, keepdim=True)
        sizes = merged(parts, windows, ones, largest).index_select(0, sent(windows, x))
        return (sizes if largest else sizes.sqrt()).clamp(min=TINY)


@contextmanager
def nudged(
    network: Network, begin: Callable[[Nudge], Tensor], *, normalised: bool = False
) -> Iterator[dict[bytes, Nudge]]:
    """Within it, the same tokens get the same nudge in each pass. `begin` scales unit noise."""
    embedding, nudges, current = network.encoder.embedding, dict[bytes, Nudge](), list[Any]()

    def add(module: Any, _: Any, x: Tensor) -> Tensor:
        ids, layout = current
        if (key := ids.tobytes()) not in nudges:
            # Its own generator, since a pass that is run again must draw the same dropout.
            chance = torch.Generator(x.device).manual_seed(seed + len(nudges))
            noise = torch.randn(x.shape, generator=chance, device=x.device)
            scale = x.new_ones(()) if normalised else x.detach().square().mean().sqrt()
            nudges[key] = nudge = Nudge(noise, layout, scale)
            nudge.values = begin(nudge).requires_grad_()
        return x + nudges[key].values * (module.weight if normalised else 1)

    def remember(_: Any, arguments: Any) -> None:
        current[:] = arguments

    seed, place = int(torch.randint(2**62, ())), embedding.norm if normalised else embedding.tokens
    with embedding.register_forward_pre_hook(remember), place.register_forward_hook(add):
        yield nudges


@dataclass
class Steadied(Accumulate):
    settings: Transfer = field(default_factory=Transfer)
    averages: Mapping[Any, Any] = field(default_factory=dict)
    """Each network's running average."""

    def one_pass(
        self, objective: Objective, rows: Ints, terms: Mapping[str, Term]
    ) -> dict[str, Tensor]:
        assert isinstance(objective, Supervised)
        if self.settings.freelb:
            return self._ascend(objective, rows, terms["task"], self.settings.freelb)
        return self._descend(objective, rows, terms["task"])

    def _ascend(
        self, objective: Supervised, rows: Ints, term: Term, settings: FreeLB
    ) -> dict[str, Tensor]:
        """FreeLB (Zhu et al. 2020): each step up the loss also adds to the weights' gradient."""
        share = replace(term, weight=term.weight / settings.steps)

        def begin(nudge: Nudge) -> Tensor:
            return nudge.values / nudge.norms(nudge.values) * settings.step_size

        with nudged(objective.network, begin) as nudges:
            for _ in range(settings.steps):
                losses = self._descend(objective, rows, share)
                for nudge in nudges.values():
                    slope = nudge.values.grad
                    assert slope is not None
                    moved = nudge.values.detach() + slope / nudge.norms(slope) * settings.step_size
                    moved = moved * (settings.bound / nudge.norms(moved)).clamp(max=1)
                    nudge.values = moved.requires_grad_()
        return losses | {"loss": losses["loss"] * settings.steps}

    def _descend(self, objective: Supervised, rows: Ints, term: Term) -> dict[str, Tensor]:
        outputs, settings = objective.outputs(rows), self.settings
        sums, weights = {"task": objective.loss(outputs, rows)}, {"task": 1.0}
        if average := settings.average:
            with torch.no_grad():
                earlier = replace(objective, network=self.averages[objective.network]).outputs(rows)
            # Xu et al. 2020 compare logits. Jiang et al. 2020 compare probabilities.
            sums["average"], weights["average"] = (
                (
                    (outputs - earlier).square().mean(1).sum()
                    if average.kept
                    else links.divergence(outputs, earlier, objective.targets(rows))
                ),
                average.weight,
            )
        if not (smoothness := settings.smoothness):
            return descend(sums, _terms(term, weights))
        # A pass that is run again for its gradient must meet the nudges that it first met. So
        # each side of the divergence descends on its own, with the other held still.
        targets, clean = objective.targets(rows), outputs.detach()
        terms = _terms(term, weights | {"smoothness": smoothness.weight})
        with _worst_nudges(objective, rows, clean, smoothness):
            moved = objective.outputs(rows)
            descend({"smoothness": links.divergence(moved, clean, targets)}, terms)
        sums["smoothness"] = links.divergence(moved.detach(), outputs, targets)
        return descend(sums, terms)


def _terms(term: Term, weights: Mapping[str, float]) -> dict[str, Term]:
    return {name: replace(term, weight=term.weight * weight) for name, weight in weights.items()}


@contextmanager
def _worst_nudges(
    objective: Supervised, rows: Ints, outputs: Tensor, settings: Smoothness
) -> Iterator[None]:
    """SMART (Jiang et al. 2020): one step from noise towards what changes the answers most."""

    def begin(nudge: Nudge) -> Tensor:
        return nudge.values * nudge.scale * settings.noise

    with nudged(objective.network, begin, normalised=settings.normalised) as nudges:
        change = links.divergence(objective.outputs(rows), outputs, objective.targets(rows))
        slopes = torch.autograd.grad(change, [nudge.values for nudge in nudges.values()])
        for nudge, slope in zip(nudges.values(), slopes, strict=True):
            step = slope / nudge.norms(slope, largest=True) * nudge.scale * settings.step_size
            nudge.values = nudge.values.detach() + step
        yield
