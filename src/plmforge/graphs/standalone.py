"""One graph from a padded batch to the final answer, with its weights inside."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import numpy_helper

from plmforge.graphs.derive import symbolic
from plmforge.graphs.layout import GraphLayout, packed
from plmforge.graphs.symbols import INT, Arrays, Builder, Symbol
from plmforge.nn import rows
from plmforge.nn.config import NetworkConfig

# Protocol buffers end at 2 GB.
MOST_BYTES_INSIDE = 1_900_000_000


@dataclass(frozen=True)
class Stage:
    network: NetworkConfig
    arrays: Arrays
    temperature: float = 1.0
    shifts: Sequence[float] = ()
    squash: str | None = "Softmax"
    sureness: float = 0.0
    """A text, or one with a token, whose best score is lower goes on to the next stage."""


def write_standalone(path: Path, stages: Sequence[Stage], unit_vectors: bool) -> None:
    """Its output is `scores` if the first stage has a head, and otherwise `embedding`."""
    graph = Builder()
    ids, mask, segments = (
        graph.input(name, INT, "batch", "length")
        for name in ("input_ids", "attention_mask", "token_type_ids")
    )
    config = stages[0].network
    segments = segments.op("Min", config.encoder.embedding.features.get("segment", 1) - 1)
    ids, layout = packed(ids, mask.nonzero()), GraphLayout.of_mask(mask, {"segment": segments})
    outputs: dict[str, tuple[Symbol, Sequence[int | str]]]
    if config.head and config.pooling == "none":
        places = mask.op("Reshape", [-1]).op("CumSum", 0).op("Sub", 1).op("Max", 0)
        scores = _scores(stages, ids, layout).take(places.op("Reshape", mask.op("Shape")))
        outputs = {"scores": (scores, ("batch", "length", config.head.outputs))}
    elif config.head:
        outputs = {"scores": (_scores(stages, ids, layout), ("batch", config.head.outputs))}
    else:
        vectors = symbolic(graph, config, stages[0].arrays).pool_windows(
            ids, layout, config.pooling
        )
        vectors = vectors.op("LpNormalization", axis=1, p=2) if unit_vectors else vectors
        outputs = {"embedding": (vectors, ("batch", config.encoder.width))}
    model = graph.finish(outputs)
    for tensor in model.graph.initializer:
        if tensor.name in graph.used:
            arrays, name = graph.used[tensor.name]
            tensor.CopyFrom(numpy_helper.from_array(arrays[name], tensor.name))
    large = sum(len(tensor.raw_data) for tensor in model.graph.initializer) > MOST_BYTES_INSIDE
    onnx.save(model, path, save_as_external_data=large, location=f"{path.name}_data")


def _scores(stages: Sequence[Stage], ids: Symbol, layout: GraphLayout) -> Symbol:
    stage, *later = stages
    network = symbolic(ids.graph, stage.network, stage.arrays, f"stage{len(later)}.")
    vectors = network.pool_windows(ids, layout, stage.network.pooling, may_leave=True)
    logits = network.head(vectors) * (1 / stage.temperature)
    logits = logits.op("Add", stage.shifts) if stage.shifts else logits
    scores: Symbol = logits.op(stage.squash) if stage.squash else logits
    if not later:
        return scores
    best, per_token = scores.op("ReduceMax", [1], keepdims=0), stage.network.pooling == "none"
    best = best.take(layout.slots).op("ReduceMin", [1], keepdims=0) if per_token else best
    unsure = best.op("Less", stage.sureness).nonzero()
    tokens, shorter = layout.only(unsure)
    places = tokens if per_token else unsure
    return rows.revised(scores, places, lambda: _scores(later, ids.take(tokens), shorter))  # type: ignore[arg-type, return-value]
