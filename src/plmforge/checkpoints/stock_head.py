"""Rewrites our classifier as one that transformers' stock classes compute.

Theirs reads the first token, then applies dense, activation and output layers. Ours pools, then
applies a norm and an output layer. Fixed weights make the first compute the second, so an export
needs no custom code.
"""

import torch
from torch import Tensor

from plmforge.nn.config import Activation, NetworkConfig
from plmforge.nn.network import Network

# Makes the mean drown the residual that is added to it. The norm that follows removes the factor.
MEAN_GAIN = 2.0**20
# tanh(x) is x to within fp32 rounding near zero.
TANH_SHRINK = 2.0**-12

Weights = dict[str, Tensor]


def with_stock_head(
    config: NetworkConfig, weights: Weights, activation: Activation
) -> tuple[NetworkConfig, Weights]:
    if config.head is None or config.head.hidden:
        return config, weights
    config, weights = _with_pooling_layer(config, weights)
    assert config.head
    width = config.encoder.width
    # ReLU and GELU are linear far above zero, and a norm's output is never below -√width.
    scale, shift = (TANH_SHRINK, 0.0) if activation == "tanh" else (1.0, width**0.5 + 6)
    output, bias = weights["head.output.weight"], weights["head.output.bias"]
    weights |= {
        "head.dense.weight": torch.eye(width) * scale,
        "head.dense.bias": torch.full((width,), shift),
        "head.output.weight": output / scale,
        "head.output.bias": bias - shift * output.sum(1),
    }
    return config.but(pooling="first", head=config.head.but(hidden=activation)), weights


def _with_pooling_layer(config: NetworkConfig, weights: Weights) -> tuple[NetworkConfig, Weights]:
    """Append a layer that leaves the normalised pooled vector in the first token.

    With zero queries and keys, attention is uniform, and so takes the mean.
    """
    order, width = config.encoder.order, config.encoder.width
    layers = (*(config.encoder.layers[index] for index in order), config.encoder.layers[0])
    deeper = config.but(encoder=config.encoder.but(layers=layers, order=tuple(range(len(layers)))))
    fixed = {"mixer_norm.weight": torch.ones(width), "feed_forward_norm.weight": torch.ones(width)}
    if config.pooling == "mean":
        fixed["mixer.value.weight"] = torch.eye(width)
        fixed["mixer.output.weight"] = torch.eye(width) * MEAN_GAIN
    result = {}
    for name, shape in Network.shapes(deeper).items():
        if not name.startswith("encoder.layers."):
            result[name] = weights[name]
            continue
        depth, part = name.removeprefix("encoder.layers.").split(".", 1)
        if int(depth) < len(order):
            # Shared layers are written out, since a family's pattern has no room for one more.
            result[name] = weights[f"encoder.layers.{order[int(depth)]}.{part}"].clone()
        else:
            result[name] = fixed.get(part, torch.zeros(shape))
    return deeper, result
