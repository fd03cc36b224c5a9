"""A student's first weights, cut from those of a trained model."""

from dataclasses import replace

import torch

from plmforge.checkpoints.model import Checkpoint
from plmforge.compression.settings import Shape
from plmforge.nn.config import HeadConfig, NetworkConfig
from plmforge.nn.layout import Ints
from plmforge.nn.network import Network
from plmforge.nn.weights import LAYERS, TOKENS, Weights, randomise, relayered
from plmforge.text.vocabularies.restriction import restrict_vocabulary


def with_network(model: Checkpoint, network: NetworkConfig, weights: Weights) -> Checkpoint:
    kept = {name: weights[name] for name in Network.shapes(network)}
    return replace(model, config=model.config.but(network=network), weights=kept)


def work(config: NetworkConfig) -> int:
    """Multiplications for one token in the layers' matrices."""
    shapes = Network.shapes(config.but(encoder=config.encoder.but(shared=None))).items()
    return sum(
        shape.numel()
        for index in config.encoder.order
        for name, shape in shapes
        if name.startswith(f"{LAYERS}{index}.") and len(shape) > 1
    )


def shaped(model: Checkpoint, shape: Shape) -> Checkpoint:
    """All of `shape` but its vocabulary. The layers share nothing, and there are no shortcuts."""
    config = model.config.network.but(exits=None, survivors=(), mix=())
    full, width = len(config.encoder.order), config.encoder.width
    count = min(full, shape.layers or max(1, round(full * shape.depth)))
    depths = [d * full // count if shape.takes == "spread" else d for d in range(count)]
    config, weights = relayered(config, model.weights, depths)
    heads = shape.heads or config.encoder.layers[0].attention.heads
    narrow = shape.width or round(width * shape.breadth / (2 * heads)) * 2 * heads or 2 * heads
    if (shape.width or shape.breadth < 1) and narrow < width:
        config, weights = _narrowed(config, weights, narrow, heads)
    if shape.rank:
        config, weights = _factored(config, weights, max(1, round(shape.rank * width)))
    if shape.survivors and count > 1:
        config = config.but(survivors=(shape.survivors ** (1 / (count - 1)),) * (count - 1))
    return with_network(model, config, weights)


def principal_directions(table: torch.Tensor, count: int) -> torch.Tensor:
    """`[width, count]`."""
    return torch.linalg.eigh(table.T.cov()).eigenvectors[:, -count:].contiguous()  # type: ignore[no-any-return]


def _narrowed(
    config: NetworkConfig, weights: Weights, width: int, heads: int
) -> tuple[NetworkConfig, Weights]:
    """New layers, on the embeddings' principal components."""
    encoder = config.encoder
    layers = tuple(
        layer.but(
            mixer=layer.mixer.but(heads=heads, head_width=max(2, width // heads // 2 * 2)),
            feed_forward=layer.feed_forward.but(
                width=max(1, layer.feed_forward.width * width // encoder.width)
            ),
        )
        for layer in encoder.layers
    )
    embedding = encoder.embedding.but(width=min(width, encoder.embedding.width))
    config = with_new_head(
        config.but(encoder=encoder.but(width=width, layers=layers, embedding=embedding)), config
    )
    randomise(network := Network(config))
    basis = principal_directions(weights[TOKENS].float(), embedding.width)
    tables = tuple(f"encoder.embedding.{name}." for name in ("tokens", "positions", "features"))
    projected = {name: w.float() @ basis for name, w in weights.items() if name.startswith(tables)}
    return config, network.state_dict() | projected


def with_new_head(config: NetworkConfig, like: NetworkConfig) -> NetworkConfig:
    """A plain head for the task of `like`."""
    per_token = like.pooling == "none"
    head = like.head and HeadConfig(outputs=like.head.outputs, normed=like.head.normed)
    return NetworkConfig(encoder=config.encoder, pooling="none" if per_token else "mean", head=head)


def _factored(config: NetworkConfig, weights: Weights, rank: int) -> tuple[NetworkConfig, Weights]:
    """Each matrix becomes its best approximation of that rank (Eckart and Young 1936)."""
    layers = tuple(
        layer.but(mixer=layer.mixer.but(rank=rank), feed_forward=layer.feed_forward.but(rank=rank))
        for layer in config.encoder.layers
    )
    config = config.but(encoder=config.encoder.but(layers=layers))
    for name in Network.shapes(config):
        module, _, leaf = name.rpartition(".second.")
        if module and leaf == "bias":
            weights[name] = weights[f"{module}.bias"]
        elif module:
            left, values, right = torch.linalg.svd(weights[f"{module}.weight"].float(), False)
            weights[name] = left[:, :rank] * values[:rank].sqrt()
            weights[f"{module}.first.weight"] = values[:rank, None].sqrt() * right[:rank]
    return config, weights


def with_vocabulary(model: Checkpoint, used: Ints, size: int) -> Checkpoint:
    tokenizer, rows = restrict_vocabulary(model.tokenizer, used, size)
    network = model.config.network
    encoder = network.encoder.but(embedding=network.encoder.embedding.but(vocabulary=len(rows)))
    weights = model.weights | {TOKENS: model.weights[TOKENS][rows]}
    return replace(with_network(model, network.but(encoder=encoder), weights), tokenizer=tokenizer)
