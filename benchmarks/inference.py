"""Inference with the same weights: throughput and latency beside three int8 runtimes."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import Harness, Result, print_table
from benchmarks.sets import prepare
from benchmarks.throughput import MODELS

PEERS = ["OpenVINO", "ONNX Runtime", "CTranslate2"]


@dataclass(frozen=True)
class Case:
    teacher: str
    texts: str
    rows: int
    """The test rows that are timed. A quarter as many dev rows tune the peers."""
    batch_sizes: tuple[int, ...]
    target: float | None = None


# The base model, and the options that differ from `train`'s defaults.
TEACHERS = {
    "banking77": ("MiniLM", {}),
    "sst2": ("BERT-base", {"epochs": 1}),
    "chemprot": ("MiniLM", {"epochs": 2}),
    "mrpc": ("MiniLM", {"epochs": 2}),
}
CASES = {
    "banking77": Case("banking77", "banking77", 3080, (8, 16, 32, 64), 1.25),
    "sst2": Case("sst2", "sst2", 320, (2, 4, 8), 1.25),
    "long": Case("banking77", "polarity", 96, (1, 2, 4), 1.0),
    "long, BERT-base": Case("sst2", "polarity", 12, (1,), 1.0),
    "chemprot": Case("chemprot", "chemprot", 600, (2, 4, 8)),
    "mrpc": Case("mrpc", "mrpc", 600, (2, 4, 8)),
}


def teacher(harness: Harness, data: Path, name: str) -> str:
    out, (base, options) = str(harness.work / "teachers" / name), TEACHERS[name]
    harness.run("fast.teacher", data=str(data), name=name, model=MODELS[base], out=out, **options)
    return out


def peers(
    harness: Harness, data: Path, case: Case, seconds: float, repeat: int = 0, names: list = PEERS
) -> dict[str, Result]:
    model, converted = teacher(harness, data, case.teacher), harness.work / "peers" / case.teacher
    shared = {"model": model, "converted": str(converted)}
    harness.run("runtimes.convert", folder=prepare(data, case.teacher, harness.work), **shared)
    shared["folder"], results = prepare(data, case.texts, harness.work), {}
    for peer in names:
        rows = max(4, case.rows // 4)
        tuned = harness.run("runtimes.tune", peer=peer, rows=rows, sizes=case.batch_sizes, **shared)
        tuned = {key: tuned[key] for key in ("streams", "batch_size", "alone")}
        if seconds:
            timed = {"rows": case.rows, "tuned": tuned, "seconds": seconds}
            results[peer] = harness.run("runtimes.measure", repeat, peer=peer, **timed, **shared)
    return results


def ours(
    harness: Harness, data: Path, model: str, case: Case, seconds: float, repeat: int = 0, **more
) -> Result:
    folder = prepare(data, case.texts, harness.work)
    timed = {"rows": case.rows, "seconds": seconds, "cut": case.texts == "polarity"}
    return harness.run("fast.measure", repeat, model=model, folder=folder, **timed, **more)


def accuracy(hits: str) -> float:
    return 100 * hits.count("1") / len(hits)


def run(harness: Harness, data: Path, seconds: float, repeats: int) -> None:
    speeds, losses = [], []
    for case in filter(lambda case: case.target, CASES.values()):
        model, rounds = teacher(harness, data, case.teacher), []
        for repeat in range(repeats):
            theirs = peers(harness, data, case, seconds, repeat)
            rounds.append(theirs | {"ours": ours(harness, data, model, case, seconds, repeat)})
        speed = {side: max(r[side]["texts_per_second"] for r in rounds) for side in rounds[0]}
        wait = {side: min(r[side]["latency_ms"] for r in rounds) for side in rounds[0]}
        title = f"{TEACHERS[case.teacher][0]}, {case.texts}"
        cells = [f"{speed[side]:,.1f} ({wait[side]:.1f})" for side in speed]
        ratio = speed["ours"] / max(speed[peer] for peer in PEERS)
        speeds.append([title, *cells, f"{ratio:.2f}", f"{case.target}"])
        if case.teacher == case.texts:
            folder = prepare(data, case.texts, harness.work)
            scores = [
                harness.run("fast.score", model=model, folder=folder, **options)["accuracy"]
                for options in ({"precision": "fp32"}, {})
            ]
            losses.append([title, *(f"{score:.2f}" for score in scores)])
    print_table(["Texts/s (ms for one text)", *PEERS, "plmforge", "Ratio", "Target"], speeds)
    print_table(["Test accuracy", "fp32", "int8, the default"], losses)


def engines(harness: Harness, data: Path, seconds: float) -> None:
    """The same network in fp32 on each runtime that could have been chosen."""
    model, folder = teacher(harness, data, "banking77"), prepare(data, "banking77", harness.work)
    shared = {"model": model, "folder": folder, "rows": 1000, "seconds": seconds}
    others = ["torch", "torch, compiled", "OpenVINO"]
    found = {name: harness.run("fast.engine", name=name, **shared) for name in others}
    found["ONNX Runtime"] = harness.run("fast.measure", cut=False, precision="fp32", **shared)
    print_table([*found], [[f"{result['texts_per_second']:,.0f}" for result in found.values()]])
