"""Test accuracy and time: plmforge's defaults beside tuned peers, all on MiniLM."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

from benchmarks.harness import Harness, Result, print_table
from benchmarks.sets import prepare

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SEEDS = 3
# If either side runs this long, both get one seed.
LONG_RUN_SECONDS = 300
SHOTS = 8
SETFIT_RATES, SETFIT_ITERATIONS = (2e-5, 6e-5, 2e-4), 5


@dataclass(frozen=True)
class Plan:
    """How the Trainer is tuned. Its rate is the best of three on dev, after a run on few rows."""

    name: str
    share: float
    """The part of the training rows that every side gets."""
    search_share: float
    epochs: int
    batch_size: int
    rates: tuple[float, ...] = (3e-5, 1e-4, 3e-4)


PLANS = [
    Plan("banking77", 1, 0.25, 6, 32, (1e-4, 3e-4, 6e-4)),
    Plan("sst2", 1, 0.25, 3, 32),
    Plan("mrpc", 1, 0.25, 3, 32),
    Plan("chemprot", 0.5, 0.125, 4, 16),
    Plan("polarity", 0.25, 0.125, 3, 16),
]


def run(harness: Harness, data: Path, precision: str, names: list[str]) -> None:
    rows = []
    for plan in PLANS:
        if plan.name in names:
            rows += _compare(harness, data, plan, precision)
    if "few-shot" in names:
        rows += _few_shot(harness, data)
    print_table(["Data", "Method", "Seeds", "Seconds", "Accuracy", "Against the peer"], rows)


def _compare(harness: Harness, data: Path, plan: Plan, precision: str) -> list[list[str]]:
    def trainer(folder: str, lr: float, seed: int, **more: bool) -> Result:
        settings = {"epochs": plan.epochs, "batch_size": plan.batch_size, "precision": precision}
        return harness.run(
            "trainer.accuracy", folder=folder, model=MODEL, lr=lr, seed=seed, **settings, **more
        )

    few = prepare(data, plan.name, harness.work, share=plan.search_share)
    folder = prepare(data, plan.name, harness.work, share=plan.share)
    lr = max(plan.rates, key=lambda lr: trainer(few, lr, 0, search=True)["dev_accuracy"])
    seconds = trainer(folder, lr, 0)["seconds"]
    our_seconds = harness.run("product.accuracy", folder=folder, seed=0)["seconds"]
    seeds = range(1 if max(seconds, our_seconds) > LONG_RUN_SECONDS else SEEDS)
    peer, ours = [], []
    for seed in seeds:
        peer.append(trainer(folder, lr, seed))
        ours.append(harness.run("product.accuracy", folder=folder, seed=seed))
    methods = {f"Trainer, {plan.epochs} epochs at {lr:g}": peer, "plmforge": ours}
    if plan.name == "banking77":
        limit = int(seconds / 10)
        methods[f"plmforge, --time {limit}s"] = [
            harness.run("product.accuracy", folder=folder, seed=seed, limit=limit)
            for seed in range(SEEDS)
        ]
    methods["Frozen, logistic regression"] = [
        harness.run("sentence.frozen", folder=folder, model=MODEL)
    ]
    title = plan.name if plan.share == 1 else f"{plan.name}, {plan.share:.0%} of rows"
    return [_row(title, method, results, peer) for method, results in methods.items()]


def _few_shot(harness: Harness, data: Path) -> list[list[str]]:
    """Each seed draws other examples. Only the peers get a dev split to tune on."""

    def setfit(folder: str, seed: int, lr: float) -> Result:
        settings = {"lr": lr, "iterations": SETFIT_ITERATIONS}
        return harness.run("sentence.setfit", folder=folder, model=MODEL, seed=seed, **settings)

    folders = [prepare(data, "banking77", harness.work, shots=SHOTS, seed=s) for s in range(SEEDS)]
    lr = max(SETFIT_RATES, key=lambda lr: setfit(folders[0], 0, lr)["dev_accuracy"])
    if setfit(folders[0], 0, lr)["seconds"] > LONG_RUN_SECONDS:
        folders = folders[:1]
    peer, ours, frozen = [], [], []
    for seed, folder in enumerate(folders):
        peer.append(setfit(folder, seed, lr))
        ours.append(harness.run("product.accuracy", folder=folder, seed=seed, dev=False))
        frozen.append(harness.run("sentence.frozen", folder=folder, model=MODEL))
    methods = {f"SetFit at {lr:g}": peer, "plmforge": ours, "Frozen, logistic regression": frozen}
    return [_row(f"banking77, {SHOTS} a class", m, results, peer) for m, results in methods.items()]


def _row(title: str, method: str, results: list[Result], peer: list[Result]) -> list[str]:
    """The difference comes with its paired standard error over the test rows."""
    ours, theirs = (
        [100 * fmean(map(int, row)) for row in zip(*(r["hits"] for r in side), strict=True)]
        for side in (results, peer)
    )
    gains = [a - b for a, b in zip(ours, theirs, strict=True)]
    against = f"{fmean(gains):+.1f} ± {stdev(gains) / len(gains) ** 0.5:.1f}"
    seconds = fmean(result["seconds"] for result in results)
    figures = [f"{len(results)}", f"{seconds:.0f}", f"{fmean(ours):.1f}"]
    return [title, method, *figures, "" if results is peer else against]
