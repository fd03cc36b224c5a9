"""plmforge, with its defaults unless an argument says otherwise."""

import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from benchmarks.harness import Meter, Result
from benchmarks.sets import hits, load
from plmforge.jobs.load import load as load_model
from plmforge.jobs.predict import predict
from plmforge.jobs.train import train
from plmforge.training.loop import Loop


class MeasuredEnough(Exception):
    pass


def throughput(
    folder: str, model: str, precision: str, batch_size: int, max_length: int, seconds: float
) -> Result:
    """The steps of a real `train` call, which trains every layer with the model's own dropout."""
    meter, step = Meter(seconds), Loop._step

    def measured_step(loop: Loop) -> None:
        tokens = loop.strategy.objective.sizes[loop.order[loop.progress.step]].sum()
        step(loop)
        if meter.step(int(tokens)):
            raise MeasuredEnough

    with tempfile.TemporaryDirectory() as out, patch.object(Loop, "_step", measured_step):
        try:
            train(
                load(folder, "train"),
                dev=load(folder, "dev")[:8],
                out=Path(out, "model"),
                model=model,
                precision=precision,
                device="cpu",
                batch_size=batch_size,
                max_length=max_length,
                epochs=100,
                set={"warm_start": False},
            )
        except MeasuredEnough:
            return meter.result()
    raise SystemExit("Training ended before the measurement did")


def accuracy(folder: str, seed: int, dev: bool = True, limit: float | None = None) -> Result:
    """`folder` holds the prepared splits. Without `dev`, the product holds out its own."""
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        model = train(
            Path(folder, "train.jsonl"),
            dev=Path(folder, "dev.jsonl") if dev else None,
            out=Path(out, "model"),
            seed=seed,
            time=limit,
            device="cpu",
        )
        seconds = time.perf_counter() - start
    test = load(folder, "test")
    labels = [prediction["label"] for prediction in model.predict(test)]
    return {"seconds": seconds, "hits": hits(labels, test), "history": model.report["history"]}


def fit_head(folder: str, out: str) -> Result:
    train(load(folder, "train")[:500], out=out, epochs=0, overwrite=True, set={"refit": False})
    return {"labels": len(load_model(out).labels)}


def stream(model: str, data: str) -> Result:
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        predict(model, data, out=Path(out, "labels.jsonl"), device="cpu")
        return {"seconds": time.perf_counter() - start}
