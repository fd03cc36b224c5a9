"""The model card. It travels with the model, so it holds no training text and no paths."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from plmforge.checkpoints.model import Checkpoint

USAGE = {
    ("plmforge", True): 'plmforge.load("path/to/this/folder").predict(["some text"])',
    ("transformers", True): 'transformers.pipeline("text-classification", "path/to/this/folder")',
    ("transformers", False): 'transformers.AutoModel.from_pretrained("path/to/this/folder")',
}


def _plain(text: str) -> str:
    """Users' words as Markdown that shows them and does nothing else."""
    return re.sub(r"([\\`*_\[\]<>|&!#~:])", r"\\\1", " ".join(text.split()))


def write_card(
    checkpoint: Checkpoint, folder: Path, library: str, limits: Sequence[str] = ()
) -> None:
    origin, task, record = checkpoint.origin, checkpoint.config.task, checkpoint.record
    header = {
        "library_name": library,
        "pipeline_tag": "text-classification" if task else "feature-extraction",
        "base_model": origin.commit and origin.name.partition("@")[0],
    }
    commit = f" at commit {_plain(origin.commit)}" if origin.commit else ""
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in header.items() if value),
        "---",
        f"# Text {'classifier' if task else 'encoder'}\n",
        f"Made with plmforge from {_plain(origin.name)}{commit}, whose licence is "
        f"{_plain(origin.licence or 'not stated')}.\n",
        f"```python\nimport {library}\n\n{USAGE[library, bool(task)]}\n```",
    ]
    if "metrics" in record:
        lines += [f"\n## Scores\n\nOn {record['rows']['dev']:,} held-out rows.\n"]
        lines += ["| Metric | Score |", "|---|---|"]
        lines += [
            f"| {_plain(k)} | {v:.4f} |" for k, v in record["metrics"].items() if v is not None
        ]
    if task:
        lines += ["\n## Labels\n", ", ".join(map(_plain, task.labels))]
    if limits:
        lines += ["\n## Differences from the source model\n", *(f"- {limit}" for limit in limits)]
    (folder / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
