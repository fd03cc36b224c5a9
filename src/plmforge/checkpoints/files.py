"""Reading and writing the kinds of file that models are made of."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from plmforge.support.errors import InputError, reading

MAX_JSON_BYTES = 64 << 20
# In order of preference. Each may be sharded, with an index beside its name.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def read_json(path: Path, kind: type = dict) -> Any:
    """The file's content, or an empty `kind` if there is no such file."""
    if not path.exists():
        return kind()
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_JSON_BYTES >> 20} MB for a config.")
    with reading(path):
        content = json.loads(path.read_bytes())
    if not isinstance(content, kind):
        raise InputError(f"{path} should hold a JSON {'object' if kind is dict else 'array'}.")
    return content


def write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_tensors(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        with reading(path):
            return load_file(path)
    try:
        # With `weights_only`, a pickle can build tensors and nothing else.
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise InputError(
            f"{path} is damaged, or holds more than tensors. It was not run."
        ) from error
    if not (isinstance(content, dict) and all(map(torch.is_tensor, content.values()))):
        raise InputError(f"{path} should hold named tensors only.")
    return content


def write_tensors(path: Path, tensors: Mapping[str, Tensor], **metadata: str) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    try:
        save_file(plain, path, metadata or {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"{path} cannot be written: {error}") from error


def read_weights(folder: Path) -> dict[str, Tensor]:
    for name in WEIGHT_FILES:
        if (folder / name).exists():
            return read_tensors(folder / name)
        if index := read_json(folder / f"{name}.index.json"):
            with reading(folder / f"{name}.index.json"):
                # Only the last part of a name counts, so an index cannot point out of the folder.
                shards = sorted({folder / Path(file).name for file in index["weight_map"].values()})
            if lost := [shard.name for shard in shards if not shard.exists()]:
                raise InputError(f"{folder} lacks the shard {lost[0]}.")
            return {name: t for shard in shards for name, t in read_tensors(shard).items()}
    raise InputError(f"{folder} has no weights: it needs {' or '.join(WEIGHT_FILES)}.")
