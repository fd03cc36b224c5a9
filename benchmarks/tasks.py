"""Test scores and times on the tasks beyond classification: the defaults beside tuned peers."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from benchmarks.accuracy import MODEL
from benchmarks.harness import Harness, Result, print_table
from benchmarks.task_sets import prepare

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SEARCH_SHARE, DIVERGED = 4, 10


@dataclass(frozen=True)
class Plan:
    """The peer's rate is the best of three on dev, after a run on a quarter of the rows."""

    name: str
    task: str
    rows: int
    """The most training rows that either side gets."""
    epochs: int
    batch_size: int
    rates: tuple[float, ...] = (5e-5, 1.5e-4, 4e-4)
    model: str = MODEL


PLANS = [
    Plan("wnut17", "ner", 3400, 5, 16),
    Plan("stsb", "regression", 1500, 4, 16, model=RERANKER),
    Plan("goemotions", "multilabel", 3000, 4, 32),
    Plan("stsb", "embedding", 1500, 4, 16, (1e-5, 3e-5, 1e-4)),
    Plan("cranfield", "retrieval", 256, 3, 32, (2e-5, 6e-5, 2e-4)),
    Plan("squad2, answerable", "qa", 600, 2, 12, model=RERANKER),
    Plan("dream", "choice", 150, 3, 8, (2e-5, 6e-5, 2e-4), RERANKER),
    Plan("cranfield", "rerank", 500, 2, 16, (1e-5, 3e-5, 1e-4), RERANKER),
    Plan("ncbi_disease", "ner", 1500, 3, 16),
]


def peer(harness: Harness, data: Path, plan: Plan, machine: dict, seeds: int) -> list[Result]:
    side = "embedding_peer" if plan.task in ("embedding", "retrieval") else "task_peers"

    def trained(rows: int, lr: float, seed: int, **more: bool) -> Result:
        folder = prepare(data, plan.name, plan.task, harness.work, rows)
        settings = {"epochs": plan.epochs, "batch_size": plan.batch_size, "lr": lr, "seed": seed}
        names = {"folder": folder, "task": plan.task, "model": plan.model}
        return harness.run(f"{side}.accuracy", **names, **settings, **machine, **more)

    trials = {
        lr: trained(plan.rows // SEARCH_SHARE, lr, 0, search=True)["dev"] for lr in plan.rates
    }
    # Short runs that tie have not begun to learn, and the highest rate begins first.
    ranked = sorted(trials, key=lambda lr: (round(trials[lr], 1), lr), reverse=True)
    # A rate that suits the short run may diverge in the long one.
    holds = (lr for lr in ranked if trained(plan.rows, lr, 0)["dev"] > trials[lr] - DIVERGED)
    lr = next(holds, ranked[0])
    return [trained(plan.rows, lr, seed) for seed in range(seeds)]


def ours(harness: Harness, data: Path, plan: Plan, machine: dict, seed: int) -> Result:
    folder = prepare(data, plan.name, plan.task, harness.work, plan.rows)
    names = {"folder": folder, "task": plan.task, "model": plan.model, "out": f"{folder}-{seed}"}
    return harness.run("tasks.accuracy", seed=seed, **names, **machine)


def run(harness: Harness, data: Path, machine: dict, seeds: int) -> None:
    """`machine` has the device and the precision."""
    import numpy as np

    from benchmarks.task_scores import difference, score

    table = []
    for plan in PLANS:
        theirs = peer(harness, data, plan, machine, seeds)
        sides = theirs, [ours(harness, data, plan, machine, seed) for seed in range(seeds)]
        units = [[result["units"] for result in side] for side in sides]
        scores = [fmean(score(plan.task, np.array(run)) for run in side) for side in units]
        seconds = [fmean(result["seconds"] for result in side) for side in sides]
        table.append(
            [
                f"{plan.task}: {plan.name}, {plan.rows:,}",
                f"{plan.epochs} at {theirs[0]['arguments']['lr']:g}",
                *(f"{value:.1f}" for value in scores),
                "{:+.1f} ± {:.1f}".format(*difference(plan.task, units[1], units[0])),
                *(f"{value:.0f}" for value in seconds),
                f"{seconds[1] / seconds[0]:.2f}",
            ]
        )
    header = ["Task, rows", "Peer's epochs and rate", "Peer", "plmforge", "Gain"]
    print_table([*header, "Peer, s", "plmforge, s", "Share of time"], table)
