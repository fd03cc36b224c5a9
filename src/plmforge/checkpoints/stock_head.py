"""Rewrites our classifier as one that transformers' stock classes compute.

Theirs reads the first token, then applies dense, activation and output layers. Ours pools, then
applies a norm and an output layer. Fixed weights make the first compute the second, so an export
needs no custom code.
"""

import torch

from plmforge.nn.config import Activation, NetworkConfig
from plmforge.nn.weights import LAYERS, Weights, relayered

# Makes the mean drown the residual that is added to it. The norm that follows removes the factor.
MEAN_GAIN = 2.0**20
# tanh(x) is x to within fp32 rounding near zero.
TANH_SHRINK = 2.0**-12
# Makes the epsilon of a norm count for nothing.
NORM_GAIN = 2.0**10


def with_stock_head(
    config: NetworkConfig, weights: Weights, activation: Activation
) -> tuple[NetworkConfig, Weights]:
    if config.head is None or config.head.hidden or not config.head.normed:
        return config, weights
    width, norm = config.encoder.width, config.encoder.norm
    if activation == "linear":  # This head can pool by the mean, and has a norm of its own.
        weights |= {"head.dense.weight": torch.eye(width) * NORM_GAIN}
        weights |= {"head.norm.weight": torch.ones(width), "head.norm.bias": torch.zeros(width)}
        return config.but(head=config.head.but(hidden=activation, bias=False, norm=norm)), weights
    config, weights = _with_pooling_layer(config, weights)
    assert config.head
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
    depth, width = len(config.encoder.order), config.encoder.width
    config, weights = relayered(config, weights, [*range(depth), 0])
    fixed = {"mixer_norm.weight": torch.ones(width), "feed_forward_norm.weight": torch.ones(width)}
    if config.pooling == "mean":
        fixed["mixer.value.weight"] = torch.eye(width)
        fixed["mixer.output.weight"] = torch.eye(width) * MEAN_GAIN
    for name, tensor in weights.items():
        if (part := name.removeprefix(f"{LAYERS}{depth}.")) != name:
            weights[name] = fixed.get(part, torch.zeros_like(tensor))
    return config, weights
