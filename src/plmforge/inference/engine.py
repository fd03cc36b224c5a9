"""What runs a network, and the choice of it."""

import shutil
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from plmforge.checkpoints.bundle import Bundle
from plmforge.nn.layout import Ints
from plmforge.support.errors import InputError, unknown
from plmforge.text.windows import Windows

Vectors = NDArray[np.float32]

PRECISIONS = ("auto", "int8", "fp32", "bf16")


class Engine(Protocol):
    def encode(self, texts: Windows, windows: Ints, purpose: str) -> list[Vectors]:
        """The result of each pass, in the order of `windows`, which must be longest first.

        `purpose` is a pooling, which gives a row for each window, or `answer`, whose rows are
        only for the head, or `none`, which gives a row for each token.
        """

    def head(self, vectors: Vectors, name: str = "head") -> Vectors: ...


def runs_on_graphs(bundle: Bundle, device: str, precision: str) -> bool:
    """Whether to use ONNX Runtime on the CPU. Otherwise torch runs the model."""
    if precision not in PRECISIONS:
        raise unknown("precision", precision, PRECISIONS)
    if precision == "int8":
        if not bundle.int8:
            raise InputError(
                "This model has no int8 weights. Make them with "
                "`plmforge compress MODEL DATA --method quantization`."
            )
        if device not in ("auto", "cpu"):
            raise InputError(f"int8 runs on the CPU, and --device is {device}.")
        return True
    if precision == "bf16" or device != "auto":
        return precision != "bf16" and device == "cpu"
    # A compressed model was judged on the CPU. Asking torch about GPUs takes seconds.
    if "compression" in bundle.described.record or not shutil.which("nvidia-smi"):
        return True
    import torch

    return not torch.cuda.is_available()


def encode_texts(engine: Engine, texts: Windows, rows: Ints, purpose: str, most: bool) -> Vectors:
    """One vector for each of `rows`: the mean of its windows by their lengths, or their maximum."""
    windows, _ = texts.windows_of(rows)
    order = np.argsort(-texts.lengths[windows], kind="stable")
    ranked = np.concatenate(engine.encode(texts, windows[order], purpose))
    vectors = np.empty_like(ranked)
    vectors[order] = ranked
    return merge_windows(vectors, texts, rows, most)


def merge_windows(vectors: Vectors, texts: Windows, rows: Ints, most: bool = False) -> Vectors:
    windows, owners = texts.windows_of(rows)
    if len(windows) == len(rows):
        return vectors
    firsts = np.searchsorted(owners, np.arange(len(rows)))
    if most:
        return np.maximum.reduceat(vectors, firsts)
    shares = (texts.lengths[windows] / texts.sizes[rows][owners]).astype(np.float32)
    return np.add.reduceat(vectors * shares[:, None], firsts)


def encode_tokens(engine: Engine, texts: Windows, purpose: str) -> Vectors:
    """`[tokens, width]`. A text's windows follow one another, special tokens and all."""
    order = np.argsort(-texts.lengths, kind="stable")
    ranked = np.concatenate(engine.encode(texts, order, purpose))
    states = np.empty_like(ranked)
    states[texts.tokens_of(order)] = ranked
    return states
