"""Writes a folder that onnxruntime and tokenizers can use alone."""

from pathlib import Path

import tokenizers

from plmforge.checkpoints.bundle import Bundle
from plmforge.checkpoints.card import write_card
from plmforge.checkpoints.export import DECISIONS, limits_of, readable_length
from plmforge.checkpoints.files import write_json
from plmforge.checkpoints.model import TaskConfig
from plmforge.graphs.standalone import Stage, write_standalone


def write_onnx(bundle: Bundle, folder: Path, precision: str) -> list[str]:
    """Write the model, and return what the graph will do differently."""
    described, config, fallback = bundle.described, bundle.described.config, bundle.fallback
    stages = [
        _stage(bundle, precision),
        *([_stage(fallback.bundle, precision)] if fallback else []),
    ]
    write_standalone(folder / "model.onnx", stages, config.unit_vectors)
    tokenizer = tokenizers.Tokenizer.from_str(described.tokenizer.to_json())
    tokenizer.enable_truncation(length := readable_length(config))
    tokenizer.enable_padding()  # The graph never reads a masked place, so any id will do.
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    task, content = config.task, {"max_length": length, "precision": precision}
    write_json(
        folder / "config.json",
        content | (task.model_dump(include={"labels", "clusters", *DECISIONS}) if task else {}),
    )
    limits = limits_of(config, "The graph")
    if config.max_length != length:
        limits.append(f"The tokenizer cuts a text at {length} tokens, where plmforge reads on.")
    if config.network.words:
        limits.append("The graph gives vectors, and does not fill masks.")
    write_card(described, folder, "onnx", limits)
    return limits


def _stage(bundle: Bundle, precision: str) -> Stage:
    config, arrays = bundle.described.config, bundle.arrays(precision)
    task, sureness = config.task or TaskConfig(), bundle.fallback.sureness if bundle.fallback else 0
    return Stage(config.network, arrays, task.temperature, task.shifts, task.squash, sureness)
