"""Finding wrong labels, and choosing the rows to label next."""

from pathlib import Path
from statistics import fmean

from benchmarks.harness import Harness, print_table

WAYS = "none", "random", "lowest score", "uncertain"


def run(harness: Harness, data: Path) -> None:
    rows = []
    for name in "banking77", "sst2":
        found = harness.run("labels.errors", data=str(data), name=name)
        rows += [
            [name, split, *(str(found[split][key]) for key in ("wrong", "listed", "found"))]
            for split in ("train", "test")
        ]
    print_table(["Data", "Rows", "Changed", "Listed", "Changed and listed"], rows)
    runs = [harness.run("labels.picks", data=str(data), seed=seed) for seed in range(2)]
    print_table([*WAYS], [[f"{100 * fmean(run[way] for run in runs):.1f}" for way in WAYS]])
