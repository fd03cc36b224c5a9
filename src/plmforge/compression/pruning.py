"""Removes the heads, neurons and layers that a model can best do without, or zeroes weights."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from plmforge.checkpoints.model import Checkpoint
from plmforge.compression.shapes import with_network
from plmforge.nn.config import GatedFeedForwardConfig
from plmforge.nn.layout import Batch
from plmforge.nn.network import Network
from plmforge.nn.weights import LAYERS, Weights, relayered

# A head also pays for its attention, which is not in int8.
HEAD_SURCHARGE = 1.3
NEURON_MULTIPLE = 16
RIDGE = 0.05


@dataclass
class Usage:
    """What flows into a block's last matrix."""

    worth: Tensor
    """Of each head or neuron: the squared change in the outputs were it replaced by its mean."""
    moments: Tensor
    """Products of the inputs, with a constant 1 after them, `[inputs + 1, inputs + 1]`."""


def _last_matrices(depth: int) -> list[str]:
    parts = "mixer.output", "feed_forward.down"
    return [f"{LAYERS}{index}.{part}" for index in range(depth) for part in parts]


def measure_usage(network: Network, batches: Iterable[Batch], depth: int) -> dict[str, Usage]:
    """First-order estimates (Molchanov et al. 2019), along random directions of the outputs.

    They need no labels, and so suit any task.
    """
    usage: dict[str, Usage] = {}
    seen: list[tuple[str, Tensor]] = []

    def watch(name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
        seen.append((name, inputs[0]))

    network.requires_grad_(False).encoder.embedding.norm.requires_grad_(True)
    hooks = [
        network.get_submodule(name).register_forward_pre_hook(partial(watch, name))
        for name in _last_matrices(depth)
    ]
    for pack in (pack for batch in batches for pack in batch.packs):
        outputs = network.head(network.pool_windows(pack.ids, pack.layout, network.config.pooling))
        grads = torch.autograd.grad(outputs, [x for _, x in seen], torch.randn_like(outputs))
        for (name, x), grad in zip(seen, grads, strict=True):
            x, layer = x.detach(), network.config.encoder.layers[int(name.split(".")[2])]
            units = layer.attention.heads if name.endswith("output") else x.shape[1]
            worth = ((x - x.mean(0)) * grad).unflatten(1, (units, -1)).sum(2).square().sum(0)
            x = functional.pad(x, (0, 1), value=1.0)
            total = usage.setdefault(name, Usage(worth * 0, x.new_zeros(x.shape[1], x.shape[1])))
            total.worth += worth
            total.moments.addmm_(x.T, x)
        seen.clear()
    for hook in hooks:
        hook.remove()
    return {name: Usage(found.worth.cpu(), found.moments.cpu()) for name, found in usage.items()}


def pruned(model: Checkpoint, usage: dict[str, Usage], work: float) -> Checkpoint:
    """The layers that `usage` covers, with the units that are worth most for `work` products."""
    depth = len(usage) // 2
    config, weights = relayered(model.config.network, model.weights, range(depth))
    encoder, costs = config.encoder, {}
    for index, layer in enumerate(encoder.layers):
        heads, neurons = _last_matrices(index + 1)[-2:]
        costs[heads] = 4 * encoder.width * layer.attention.head_width * HEAD_SURCHARGE
        costs[neurons] = (
            2 + isinstance(layer.feed_forward, GatedFeedForwardConfig)
        ) * encoder.width
    counts = _counts(usage, costs, work)
    layers = []
    for index, layer in enumerate(encoder.layers):
        heads, neurons = _last_matrices(index + 1)[-2:]
        _keep(weights, heads, ("query", "key", "value"), usage[heads], counts[heads])
        _keep(weights, neurons, ("up",), usage[neurons], counts[neurons])
        feed_forward = layer.feed_forward.but(width=counts[neurons])
        layers.append(
            layer.but(mixer=layer.mixer.but(heads=counts[heads]), feed_forward=feed_forward)
        )
    return with_network(model, config.but(encoder=encoder.but(layers=tuple(layers))), weights)


def _counts(usage: dict[str, Usage], costs: dict[str, float], work: float) -> dict[str, int]:
    ratios = {name: usage[name].worth / costs[name] for name in costs}
    order = torch.cat(list(ratios.values())).argsort(descending=True, stable=True)
    owners = torch.cat([torch.full((len(r),), i) for i, r in enumerate(ratios.values())])[order]
    affordable = torch.tensor(list(costs.values()))[owners].cumsum(0) <= work
    counts = {}
    for name, count in zip(costs, owners[affordable].bincount(minlength=len(costs)), strict=True):
        multiple = 1 if name.endswith("output") else NEURON_MULTIPLE
        counts[name] = min(len(ratios[name]), max(1, round(int(count) / multiple)) * multiple)
    return counts


def _keep(weights: Weights, last: str, firsts: tuple[str, ...], usage: Usage, count: int) -> None:
    """Cut one block. Its last matrix is refitted to make up for the rest, by least squares."""
    inputs, has_bias = len(usage.moments) - 1, f"{last}.bias" in weights
    units = usage.worth.topk(count).indices.sort().values
    kept = torch.arange(inputs).view(len(usage.worth), -1)[units].flatten()
    for name in (
        f"{last.rpartition('.')[0]}.{n}.{leaf}" for n in firsts for leaf in ("weight", "bias")
    ):
        if name in weights:  # A gated block has two halves.
            weights[name] = weights[name].unflatten(0, (-1, inputs))[:, kept].flatten(0, 1)
    matrix = weights[f"{last}.weight"].float()
    lost = matrix.index_fill(1, kept, 0)
    known = torch.cat([kept, torch.tensor([inputs])]) if has_bias else kept
    moments = usage.moments[known]
    ridge = (
        RIDGE * usage.moments.diagonal()[:inputs].mean().clamp(min=1e-12) * torch.eye(len(known))
    )
    change = torch.linalg.solve(moments[:, known] + ridge, moments[:, :inputs] @ lost.T).T
    weights[f"{last}.weight"] = matrix[:, kept] + change[:, : len(kept)]
    if has_bias:
        weights[f"{last}.bias"] = weights[f"{last}.bias"] + change[:, -1]


def sparsified(judged: Checkpoint, values: Checkpoint, share: float, block: int) -> Checkpoint:
    """`values`, with zeros where `judged` has its smallest weights, or blocks of them."""
    sizes = {
        name: functional.avg_pool2d(weight.abs()[None].float(), block, ceil_mode=True)[0]
        for name, weight in judged.weights.items()
        if name.startswith(LAYERS) and weight.ndim > 1
    }
    # A matrix's blocks are so alike that one ranking of them all would empty whole matrices.
    groups = [[name] for name in sizes] if block > 1 else [list(sizes)]
    weights = dict(values.weights)
    for names in groups:
        ranked = torch.cat([sizes[name].flatten() for name in names])
        lost = min(round(share * len(ranked)), len(ranked) - 1)
        limit = ranked.kthvalue(lost).values if lost else -1
        for name in names:
            rows, columns = weights[name].shape
            kept = (sizes[name] > limit).repeat_interleave(block, 0).repeat_interleave(block, 1)
            weights[name] = weights[name] * kept[:rows, :columns]
    return replace(values, weights=weights)
