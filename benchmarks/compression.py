"""Compression: the default within its budget, and every method on one plot."""

from pathlib import Path

import numpy as np

from benchmarks import inference
from benchmarks.harness import ROOT, Harness, Result, print_table
from benchmarks.inference import CASES, PEERS, accuracy
from benchmarks.sets import prepare

# The set, the seed and the time. Without a time, every setting is the default.
RUNS = [("banking77", 0, None), ("sst2", 0, None)]
RUNS += [(name, seed, 100) for seed in (1, 2, 3) for name in ("banking77", "chemprot", "mrpc")]
METHODS = (
    "quantization quantization-aware pruning block-pruning lottery-ticket low-rank distilbert "
    "patient-kd tinybert minilm bert-of-theseus adabert bert-48 bert-192 minibert "
    "weight-squeezing power-bert early-exit"
).split()
METHOD_SECONDS = 50
PLOT = ROOT / "docs" / "accuracy-and-speed.svg"


def _compress(
    harness: Harness, data: Path, name: str, tag: str, seconds: float, **options
) -> Result:
    out, model = str(harness.work / "compressed" / tag), inference.teacher(harness, data, name)
    made = harness.run("fast.compress", data=str(data), name=name, model=model, out=out, **options)
    timed = inference.ours(harness, data, out, CASES[name], seconds)
    scored = harness.run("fast.score", model=out, folder=prepare(data, name, harness.work))
    [chosen] = [each for each in made["report"]["candidates"] if each["chosen"]]
    return made | timed | scored | {"chosen": chosen, "out": out}


def _default(harness: Harness, data: Path, run: tuple, seconds: float) -> Result:
    name, seed, limit = run
    return _compress(harness, data, name, f"{name}-{seed}", seconds, seed=seed, time=limit)


def budget(harness: Harness, data: Path, seconds: float) -> None:
    rows = []
    for run in RUNS:
        (name, seed, _), found = run, _default(harness, data, run, seconds)
        # OpenVINO is timed where the inference suite has it, and is the slowest there.
        names = PEERS if CASES[name].target else PEERS[1:]
        peers = inference.peers(harness, data, CASES[name], seconds, names=names)
        model, folder = inference.teacher(harness, data, name), prepare(data, name, harness.work)
        source, metric = (
            harness.run("fast.score", model=model, folder=folder),
            found["report"]["metric"],
        )
        fastest, check = (
            max(p["texts_per_second"] for p in peers.values()),
            found["chosen"]["check"],
        )
        rows.append(
            [
                f"{name}, {seed}",
                f"{found['seconds']:.0f}",
                found["chosen"]["name"],
                f"{found['texts_per_second'] / fastest:.1f}",
                f"{check['high']:.2f}" if check else "",
                f"{source[metric]:.2f}",
                f"{source[metric] - found[metric]:.2f}",
            ]
        )
    header = ["Data, seed", "Seconds", "Model saved", "× fastest peer", "Bound"]
    print_table([*header, "Source on test", "Drop on test"], sorted(rows))
    model = _default(harness, data, RUNS[0], seconds)["out"]
    cold = harness.run("fast.cold_start", model=model, text="My card still has not arrived")
    print(f"Cold `predict` on the first of them: {cold['seconds']:.2f} s.\n", flush=True)


def methods(harness: Harness, data: Path, seconds: float) -> None:
    found = {"auto": _default(harness, data, RUNS[0], seconds)}
    for method in METHODS:
        # Only early exit has a choice to make. The others' results are wanted, win or lose.
        options = {"time": METHOD_SECONDS, "max_drop": 2 if method == "early-exit" else 100}
        found[method] = _compress(
            harness, data, "banking77", method, seconds, method=method, **options
        )
    rows = [
        [
            name,
            r["chosen"]["name"],
            f"{r['accuracy']:.1f}",
            f"{r['texts_per_second']:,.0f}",
            f"{r['chosen']['bytes'] / 1e6:.1f}",
        ]
        for name, r in found.items()
    ]
    print_table(["Method", "Model saved", "Test accuracy", "Texts/s", "MB"], rows)
    _plot(found, inference.peers(harness, data, CASES["banking77"], seconds))


def _plot(ours: dict[str, Result], peers: dict[str, Result]) -> None:
    from adjustText import adjust_text
    from matplotlib import pyplot, rcParams

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "plmforge"})
    figure, axes = pyplot.subplots(figsize=(9, 6), layout="constrained")
    # The error is on a log scale, so that the models near the source can be told apart.
    axes.set_xscale("log")
    axes.set_yscale("function", functions=(_spread_top, _gather_top))
    labels = []
    for title, results, marker in ("plmforge", ours, "o"), ("Peers, in int8", peers, "s"):
        points = {name: (r["texts_per_second"], accuracy(r["hits"])) for name, r in results.items()}
        axes.scatter(*zip(*points.values(), strict=True), marker=marker, label=title, s=24)
        labels += [axes.text(*point, name, fontsize=9) for name, point in points.items()]
    speeds, scores = [300, 1000, 3000, 10_000, 30_000], [60, 70, 80, 85, 90, 92, 93, 94, 95]
    axes.set_xticks(speeds, [f"{speed:,}" for speed in speeds])
    axes.set_yticks([s for s in scores if s > min(r["accuracy"] for r in ours.values()) - 6])
    axes.set(xlabel="Texts a second, on 2 cores", ylabel="Test accuracy on banking77, %")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    adjust_text(
        labels, expand=(1.2, 1.4), arrowprops={"arrowstyle": "-", "color": "grey", "lw": 0.5}
    )
    figure.savefig(PLOT, metadata={"Date": None})


def _spread_top(accuracy):
    return -np.log(np.clip(100 - accuracy, 1e-3, None))


def _gather_top(height):
    return 100 - np.exp(-height)
