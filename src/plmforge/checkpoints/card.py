"""The model card. It travels with the model, so it holds no training text and no paths."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from plmforge.checkpoints.model import Checkpoint

OPEN = 'plmforge.load("path/to/this/folder")'
TEXT, PAIR = 'predict(["some text"])', 'predict([("a question", "a passage")])'
# For each task: the title, the Hub's tag, and a call.
USES = {
    "classification": ("Text classifier", "text-classification", TEXT),
    "multilabel": ("Multi-label classifier", "text-classification", TEXT),
    "regression": ("Text regressor", "text-classification", TEXT),
    "ner": ("Entity tagger", "token-classification", TEXT),
    "qa": ("Question answerer", "question-answering", PAIR),
    "choice": (
        "Multiple-choice model",
        "multiple-choice",
        'predict([{"question": "Which?", "choices": ["this", "that"]}])',
    ),
    "rerank": ("Reranker", "text-ranking", PAIR),
    "extract": ("Extractive summariser", "token-classification", TEXT),
    "seq2seq": ("Text-to-text model", "text2text-generation", 'generate(["some text"])'),
    "lm": ("Language model", "text-generation", 'generate(["some text"])'),
    "several": ("Multi-task model", "text-classification", TEXT),
    "masks": ("Text encoder", "fill-mask", 'predict(["some [MASK]"])'),
    "embedding": ("Text encoder", "feature-extraction", 'embed(["some text"])'),
}
WITHOUT_PIPELINES = {
    "seq2seq": "transformers.AutoModelForSeq2SeqLM.from_pretrained",
    "qa": "transformers.AutoModelForQuestionAnswering.from_pretrained",
    "choice": "transformers.AutoModelForMultipleChoice.from_pretrained",
    "rerank": "transformers.AutoModelForSequenceClassification.from_pretrained",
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


def _scores(record: Mapping[str, Any], title: str, use: str) -> dict[str, Any]:
    """In the Hub's form. The data set's own name would be a path."""
    scores = {name: v for name, v in record.get("metrics", {}).items() if v is not None}
    result = {
        "task": {"type": use},
        "dataset": {"name": "Held-out data", "type": "custom"},
        "metrics": [{"type": name, "value": round(value, 4)} for name, value in scores.items()],
    }
    index = [{"name": title, "results": [result]}]
    return {"metrics": [*scores], "model-index": index} if scores else {}


def write_card(
    checkpoint: Checkpoint, folder: Path, library: str, limits: Sequence[str] = ()
) -> None:
    origin, task, record = checkpoint.origin, checkpoint.config.task, checkpoint.record
    fills = checkpoint.config.network.words
    several = checkpoint.config.tasks
    kind = task.kind if task else "several" if several else "masks" if fills else "embedding"
    if checkpoint.config.generation:
        kind = "seq2seq" if checkpoint.config.network.decoder else "lm"
    title, use, call = USES[kind]
    header = {
        "library_name": library,
        "pipeline_tag": use,
        "base_model": origin and origin.commit and origin.name.partition("@")[0],
        # The Hub wants a name and a link with `other`.
        "license": origin and origin.commit and origin.licence != "other" and origin.licence,
        "tags": ["plmforge"],
        **_scores(record, title, use),
    }
    source = "scratch"
    if origin:
        commit = f" at commit {_plain(origin.commit)}" if origin.commit else ""
        licence = _plain(origin.licence or "not stated")
        source = f"{_plain(origin.name)}{commit}, whose licence is {licence}"
    opener = f"{WITHOUT_PIPELINES[kind]}(" if kind in WITHOUT_PIPELINES else None
    opener = opener or f'transformers.pipeline("{use}", '
    usage = f"{OPEN}.{call}" if library == "plmforge" else f'{opener}"path/to/this/folder")'
    code = ONNX_USAGE if library == "onnx" else f"import {library}\n\n{usage}"
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in header.items() if value),
        "---",
        f"# {title}\n",
        f"Made with plmforge from {source}.\n",
        f"```python\n{code}\n```",
    ]
    if student := record.get("compression", {}).get("student_base"):
        licence = _plain(student["licence"] or "not stated")
        lines.append(f"\nIts student started from {_plain(student['name'])} (licence {licence}).")
    if "metrics" in record:
        unit = "rows" if "rows" in record else "tokens"
        lines += [f"\n## Scores\n\nOn {record[unit]['dev']:,} held-out {unit}.\n"]
        lines += ["| Metric | Score |", "|---|---|"]
        lines += [
            f"| {_plain(k)} | {v:.4f} |" for k, v in record["metrics"].items() if v is not None
        ]
    if task and task.labels:
        lines += ["\n## Labels\n", ", ".join(map(_plain, task.labels))]
    if limits:
        lines += ["\n## Differences from the source model\n", *(f"- {limit}" for limit in limits)]
    (folder / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
