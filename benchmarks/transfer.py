"""What each way to transfer gains and costs, and a short run of each other published system."""

from pathlib import Path
from statistics import fmean, stdev

from benchmarks import task_sets
from benchmarks.accuracy import MODEL
from benchmarks.harness import Harness, print_table
from benchmarks.sets import prepare

METHODS = (
    "features adapters lora prompt-tuning freelb smart sift self-ensemble pseudo-labels bam "
    "mt-dnn-kd"
).split()
SEEDS = 0, 1, 2
SHOTS = {"sst2": 32, "banking77": 2}


def folders(data: Path, name: str, work: Path, seed: int) -> dict[str, str]:
    """Each seed has other rows. The rest of the training text is the unlabelled corpus."""
    return {
        "folder": prepare(data, name, work, shots=SHOTS[name], seed=seed),
        "unlabelled": prepare(data, name, work),
    }


def methods(harness: Harness, data: Path, machine: dict, names: tuple = tuple(SHOTS)) -> None:
    columns = []
    for name in names:
        runs = [
            harness.run(
                "transfer.methods",
                names=["", *METHODS],
                model=MODEL,
                seed=seed,
                **folders(data, name, harness.work, seed),
                **machine,
            )
            for seed in SEEDS
        ]
        column = [f"{fmean(run['']['score'] for run in runs):.1f}"]
        for method in METHODS:
            gains = [run[method]["score"] - run[""]["score"] for run in runs]
            cost = fmean(run[method]["seconds"] / run[""]["seconds"] for run in runs)
            column.append(
                f"{fmean(gains):+.1f} ± {stdev(gains) / len(gains) ** 0.5:.1f} ({cost:.1f}×)"
            )
        columns.append(column)
    rows = zip(["None", *(f"`{method}`" for method in METHODS)], *columns, strict=True)
    print_table(["Method", *(f"{n}, {SHOTS[n]} rows a class" for n in names)], [*map(list, rows)])


def systems(harness: Harness, data: Path) -> None:
    def rows_of(name: str, task: str, count: int) -> str:
        return task_sets.prepare(data, name, task, harness.work, count)

    sst2 = prepare(data, "sst2", harness.work, shots=16)
    runs = {
        "stilts": {"data": str(data)},
        "several": {
            "target": rows_of("ncbi_disease", "ner", 100),
            "other": rows_of("bc5cdr", "ner", 200),
        },
        "cloze": {"folder": sst2},
        "zero_shot": {"folder": sst2},
        "subspaces": {"folder": rows_of("stsb", "embedding", 100)},
        "summaries": {"data": str(data)},
        "clusters": {"folder": rows_of("goemotions", "multilabel", 1000)},
    }
    found = [
        row for name, own in runs.items() for row in harness.run(f"transfer.{name}", **own)["rows"]
    ]
    table = [
        [f"`{name}`", task, f"{ours:.1f}", beside, f"{theirs:.1f}"]
        for name, task, ours, beside, theirs in found
    ]
    print_table(["System", "Data and metric", "Score", "Baseline", "Its score"], table)
