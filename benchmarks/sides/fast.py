"""plmforge's side of the inference and compression benchmarks."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from sklearn.metrics import accuracy_score, f1_score

import plmforge
from benchmarks.harness import Result
from benchmarks.sets import hits, load, prepare
from benchmarks.sides.timing import latency, texts_of, throughput


def _dev(data: str, name: str, out: str) -> Path | None:
    if not any(Path(data, name).glob("dev.*")):
        return None
    return Path(prepare(Path(data), name, Path(out).parent.parent), "dev.jsonl")


def teacher(data: str, name: str, model: str, out: str, **options) -> Result:
    if not Path(out).exists():
        train = next(Path(data, name).glob("train.*"))
        plmforge.train(train, dev=_dev(data, name, out), model=model, out=out, **options)
    return {}


def compress(data: str, name: str, model: str, out: str, **options) -> Result:
    train, began = next(Path(data, name).glob("train.*")), time.perf_counter()
    small = plmforge.compress(
        model, train, dev=_dev(data, name, out), out=out, overwrite=True, **options
    )
    return {"seconds": time.perf_counter() - began, "report": small.report["compression"]}


def measure(model: str, folder: str, rows: int, seconds: float, cut: bool, **options) -> Result:
    """With `cut`, it reads one window of each text, as the peers do."""
    window = plmforge.load(model).config.window if cut else None
    loaded, test = plmforge.load(model, max_length=window, **options), load(folder, "test")[:rows]

    def classify(texts: list) -> list[str]:
        return [prediction["label"] for prediction in loaded.predict(texts)]

    labels, speed = throughput(classify, texts_of(test), seconds)
    wait = latency(classify, texts_of(test))
    return {"texts_per_second": speed, "latency_ms": wait, "hits": hits(labels, test)}


def score(model: str, folder: str, **options) -> Result:
    test = load(folder, "test")
    predictions = plmforge.load(model, **options).predict(texts_of(test))
    true, labels = ([row["label"] for row in rows] for rows in (test, predictions))
    return {
        "hits": hits(labels, test),
        "accuracy": 100 * accuracy_score(true, labels),
        "macro_f1": 100 * f1_score(true, labels, average="macro"),
    }


def cold_start(model: str, text: str) -> Result:
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        command = [sys.executable, "-m", "plmforge", "predict", model, "--text", text]
        subprocess.run(command, check=True)
        seconds.append(time.perf_counter() - began)
    return {"seconds": median(seconds)}


def engine(model: str, folder: str, rows: int, seconds: float, name: str) -> Result:
    """The product's own network and passes in fp32, on a runtime that it does not use."""
    loaded, texts = plmforge.load(model, precision="fp32"), texts_of(load(folder, "test")[:rows])
    if name == "OpenVINO":
        from benchmarks.sides.runtimes import open_in_openvino

        with tempfile.TemporaryDirectory() as out:
            graph = plmforge.export(model, format="onnx", precision="fp32", out=Path(out, "onnx"))
            classify = open_in_openvino(model, graph / "model.onnx")
        return {"texts_per_second": throughput(classify, texts, seconds)[1]}
    loaded._answering = loaded.on_torch
    if name == "torch, compiled":
        import torch

        for layer in loaded.on_torch.network.encoder.layers:
            options = {"freezing": True}
            layer.feed_forward = torch.compile(layer.feed_forward, dynamic=True, options=options)
        loaded.predict(texts)
    return {"texts_per_second": throughput(loaded.predict, texts, seconds)[1]}
