"""Reading and writing the kinds of file that models are made of."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from plmforge.support.errors import InputError, reading

if TYPE_CHECKING:
    from torch import Tensor

INT8_FILE, GRAPHS_FILE, FALLBACK_FOLDER = "int8.safetensors", "graphs.safetensors", "fallback"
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


class StoredArrays(Mapping[str, NDArray[Any]]):
    """A safetensors file, from which an array is read only when it is asked for."""

    def __init__(self, path: Path) -> None:
        with reading(path):
            self._file = safe_open(path, "np")
        self._names = dict.fromkeys(self._file.keys())

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._names:
            raise KeyError(name)
        return np.asarray(self._file.get_tensor(name))

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def write_arrays(path: Path, arrays: Mapping[str, NDArray[Any]], **metadata: str) -> None:
    plain = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    try:
        save_file(plain, path, metadata or {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"{path} cannot be written: {error}") from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    import torch
    from safetensors.torch import load_file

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
    """NumPy has no bf16, so such tensors are widened."""
    from torch import bfloat16

    wide = {name: t.float() if t.dtype == bfloat16 else t for name, t in tensors.items()}
    write_arrays(path, {name: t.detach().cpu().numpy() for name, t in wide.items()}, **metadata)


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
