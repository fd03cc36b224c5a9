"""Texts a second for taggers and sentence encoders. A peer's figure is its best of a small grid."""

import time
from itertools import product
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import plmforge
from benchmarks import task_scores
from benchmarks.harness import Result
from benchmarks.sets import load
from benchmarks.sides import runtimes
from benchmarks.sides.embedding_peer import embedding_units
from benchmarks.sides.tasks import units_of
from benchmarks.sides.timing import throughput

ROWS, BATCH_SIZES = 600, (4, 16, 32)


def _texts(folder: str, split: str = "test") -> list[str]:
    rows = load(folder, split)
    return [row.get("text") or " ".join(row["tokens"]) for row in rows[:: -(-len(rows) // ROWS)]]


def convert(model: str, folder: str, converted: str) -> Result:
    return runtimes.convert(model, folder, converted, _texts(folder, "train")[:128])


def _quality(embed, folder: str) -> float:
    def unit(texts: list[str]) -> np.ndarray:
        vectors = embed(texts)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return task_scores.score(
        "embedding", embedding_units(unit, "embedding", load(folder, "test"), [])
    )


def peer(name: str, task: str, model: str, folder: str, converted: str) -> Result:
    """A tagger's peer stops at each token's best tag, and builds no entities."""
    tokenizer, texts, speeds = runtimes.open_tokenizer(model), _texts(folder), {}
    head = load_file(Path(model, "model.safetensors")).get("head.output.weight")
    opener = runtimes.PEERS.get(name, lambda c, s: runtimes.openvino_run(c, s, "fp32.onnx"))
    runs = {streams: opener(Path(converted), streams) for streams in {1, runtimes.THREADS}}

    def answer(texts: list[str], streams: int, size: int):
        feeds, order = runtimes.batches(tokenizer, texts, size)
        if task == "ner":
            return [
                np.einsum("btd,cd->btc", states, head).argmax(2) for states in runs[streams](feeds)
            ]
        return np.concatenate(runs[streams](feeds))[order.argsort()]

    for setting in product(runs, BATCH_SIZES):
        answer(texts[:64], *setting)
        began = time.perf_counter()
        answer(texts[::3], *setting)
        speeds[setting] = -time.perf_counter() + began
    best = max(speeds, key=speeds.get)
    result = {"texts_per_second": throughput(lambda t: answer(t, *best), texts, 3)[1]}
    return result | (
        {} if task == "ner" else {"score": _quality(lambda t: answer(t, *best), folder)}
    )


def sentence_transformers(model: str, folder: str, backend: str = "torch") -> Result:
    from sentence_transformers import SentenceTransformer

    encode = SentenceTransformer(model, device="cpu", backend=backend).encode
    return {
        "texts_per_second": throughput(encode, _texts(folder), 3)[1],
        "score": _quality(encode, folder),
    }


def ours(task: str, model: str, folder: str, precision: str = "auto") -> Result:
    loaded = plmforge.load(model, device="cpu", precision=precision)
    speed = throughput(loaded.predict if task == "ner" else loaded.embed, _texts(folder), 3)[1]
    return {
        "texts_per_second": speed,
        "score": task_scores.score(task, units_of(loaded, task, folder, "test")),
    }


def compress(model: str, data: list[str], out: str, **options) -> Result:
    report = plmforge.compress(model, data, out=out, overwrite=True, **options).report
    return {"seconds": report["seconds"], "candidates": report["compression"]["candidates"]}
