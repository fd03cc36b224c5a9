"""Applies a family's table, in either direction."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from plmforge.checkpoints import bert_config, modernbert_config
from plmforge.checkpoints.families import FAMILIES, Family
from plmforge.nn.config import NetworkConfig
from plmforge.nn.network import Network
from plmforge.support.errors import InputError, listing

DIALECTS = {
    "bert": (bert_config.read, bert_config.write),
    "modernbert": (modernbert_config.read, modernbert_config.write),
}


def find_family(model_type: object, source: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InputError(f"{source} is of type {model_type!r}. plmforge has {listing(FAMILIES)}.")
    return FAMILIES[model_type]


def read_config(family: Family, content: Mapping[str, Any], source: object) -> NetworkConfig:
    """The network with every head that the family can have. A file holds only some of them."""
    return DIALECTS[family.dialect][0](family, content, source)


def write_config(family: Family, network: NetworkConfig, padding_id: int) -> dict[str, Any]:
    refusal = InputError(
        f"transformers' {family.architecture} cannot hold this model's shape. It exports with "
        "--format onnx."
    )
    shortcuts = network.exits or network.survivors
    if not network.encoder.is_plain or shortcuts or network.mix or network.read_at:
        raise refusal
    content = DIALECTS[family.dialect][1](family, network, padding_id)
    try:
        held = read_config(family, content, "The exported config")
    except InputError:
        raise refusal from None
    if (
        held.encoder != network.encoder
        or network.words not in (None, held.words)
        or any(held.heads.get(name) != head for name, head in network.heads.items())
    ):
        raise refusal
    return content


def tensor_names(family: Family, config: NetworkConfig) -> dict[str, str]:
    """Our name for each tensor, and its name in a transformers model with a head.

    Tensors of ours that share a name there are the rows of one tensor, in order.
    """
    modules = dict(family.encoder)
    for index in range(len(config.encoder.layers)):
        for ours, theirs in family.layer.items():
            modules[f"layers.{index}.{ours}"] = f"{family.layer_stem.format(index)}.{theirs}"
    modules = {f"encoder.{ours}": f"{family.prefix}.{theirs}" for ours, theirs in modules.items()}
    modules |= family.heads
    parts = {name: name.rpartition(".") for name in Network.shapes(config)}
    return {name: f"{modules[module]}.{leaf}" for name, (module, _, leaf) in parts.items()}


def _groups(family: Family, config: NetworkConfig) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for ours, theirs in tensor_names(family, config).items():
        groups[theirs].append(ours)
    return groups


def their_shapes(family: Family, config: NetworkConfig) -> dict[str, torch.Size]:
    shapes = Network.shapes(config)
    return {
        theirs: torch.Size([sum(shapes[name][0] for name in ours), *shapes[ours[0]][1:]])
        for theirs, ours in _groups(family, config).items()
    }


def to_theirs(
    family: Family, config: NetworkConfig, weights: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    return {
        theirs: torch.cat([weights[name] for name in ours]) if ours[1:] else weights[ours[0]]
        for theirs, ours in _groups(family, config).items()
    }


def to_ours(
    family: Family, config: NetworkConfig, tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    return {
        name: part.clone() if ours[1:] else part
        for theirs, ours in _groups(family, config).items()
        for name, part in zip(ours, tensors[theirs].chunk(len(ours)), strict=True)
    }
