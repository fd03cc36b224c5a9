"""The model card. It travels with the model, so it holds no training text and no paths."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from plmforge.checkpoints.model import Checkpoint

OPEN = 'plmforge.load("path/to/this/folder")'
USAGE = {
    ("plmforge", "text-classification"): f'{OPEN}.predict(["some text"])',
    ("plmforge", "fill-mask"): f'{OPEN}.predict(["some [MASK]"])',
    ("plmforge", "feature-extraction"): f'{OPEN}.embed(["some text"])',
}
ONNX_USAGE = """import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy, onnxruntime, tokenizers

batch = tokenizers.Tokenizer.from_file("tokenizer.json").encode_batch(["some text"])
inputs = {
    "input_ids": numpy.array([row.ids for row in batch]),
    "attention_mask": numpy.array([row.attention_mask for row in batch]),
    "token_type_ids": numpy.array([row.type_ids for row in batch]),
}
[result] = onnxruntime.InferenceSession("model.onnx").run(None, inputs)"""


def _plain(text: str) -> str:
    """Users' words as Markdown that shows them and does nothing else."""
    return re.sub(r"([\\`*_\[\]<>|&!#~:])", r"\\\1", " ".join(text.split()))


def write_card(
    checkpoint: Checkpoint, folder: Path, library: str, limits: Sequence[str] = ()
) -> None:
    origin, task, record = checkpoint.origin, checkpoint.config.task, checkpoint.record
    fills = checkpoint.config.network.words
    use = "text-classification" if task else "fill-mask" if fills else "feature-extraction"
    header = {
        "library_name": library,
        "pipeline_tag": use,
        "base_model": origin and origin.commit and origin.name.partition("@")[0],
    }
    source = "scratch"
    if origin:
        commit = f" at commit {_plain(origin.commit)}" if origin.commit else ""
        licence = _plain(origin.licence or "not stated")
        source = f"{_plain(origin.name)}{commit}, whose licence is {licence}"
    usage = USAGE.get((library, use), f'{library}.pipeline("{use}", "path/to/this/folder")')
    code = ONNX_USAGE if library == "onnx" else f"import {library}\n\n{usage}"
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in header.items() if value),
        "---",
        f"# Text {'classifier' if task else 'encoder'}\n",
        f"Made with plmforge from {source}.\n",
        f"```python\n{code}\n```",
    ]
    if student := record.get("compression", {}).get("student_base"):
        licence = _plain(student["licence"] or "not stated")
        lines.append(f"\nIts student started from {_plain(student['name'])} (licence {licence}).")
    if "metrics" in record:
        unit = "rows" if task else "tokens"
        lines += [f"\n## Scores\n\nOn {record[unit]['dev']:,} held-out {unit}.\n"]
        lines += ["| Metric | Score |", "|---|---|"]
        lines += [
            f"| {_plain(k)} | {v:.4f} |" for k, v in record["metrics"].items() if v is not None
        ]
    if task:
        lines += ["\n## Labels\n", ", ".join(map(_plain, task.labels))]
    if limits:
        lines += ["\n## Differences from the source model\n", *(f"- {limit}" for limit in limits)]
    (folder / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
