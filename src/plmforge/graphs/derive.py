"""A network's graphs."""

from typing import Any

import torch

from plmforge.graphs import operations  # noqa: F401 - it teaches `nn/` to take symbols.
from plmforge.graphs.layout import GraphLayout
from plmforge.graphs.symbols import FLOAT, INT, Arrays, Builder, Symbol
from plmforge.nn.config import NetworkConfig
from plmforge.nn.network import Network


def symbolic(graph: Builder, config: NetworkConfig, arrays: Arrays, prefix: str = "") -> Any:
    """A network without values, whose methods add to `graph`."""
    with torch.device("meta"):
        network = Network(config).eval()
    graph.adopt(network, arrays, prefix)
    return network


def derive(config: NetworkConfig, arrays: Arrays, purpose: str) -> tuple[bytes, list[str]]:
    """A graph of packed tokens, and the names of the arrays that it reads.

    `purpose` is a pooling, `none` for each token's vector, `answer` for the vectors that the head
    reads, or a head's module. A matrix is in int8 if `arrays` holds it so.
    """
    graph = Builder()
    network, width = symbolic(graph, config, arrays), config.encoder.width
    result: Symbol
    if purpose.startswith("head"):
        head = network.get_submodule(purpose)
        result, width = head(graph.input("vectors", FLOAT, "texts", width)), len(head.output.bias)
    else:
        ids, positions, sequences, segments = (
            graph.input(name, INT, "tokens")
            for name in ("ids", "positions", "sequences", "segment")
        )
        lengths = graph.input("lengths", INT, "windows")
        layout = GraphLayout(lengths, positions, sequences, {"segment": segments})
        if purpose == "none":
            [result] = network.encoder(ids, layout)
        else:
            pooling = config.pooling if purpose == "answer" else purpose
            result = network.pool_windows(ids, layout, pooling, may_leave=purpose == "answer")
    return graph.finish({"result": (result, ["rows", width])}).SerializeToString(), [*graph.used]
