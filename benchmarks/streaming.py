"""`predict` on one and on ten times the rows, and the time that `--help` takes."""

import csv
import subprocess
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import median

from filelock import FileLock

from benchmarks.harness import LOCK, Harness, print_table
from benchmarks.sets import load, prepare

ROWS = 5000
HELP_TARGET_SECONDS = 0.3


def run(harness: Harness, data: Path) -> None:
    folder, model = prepare(data, "banking77", harness.work), str(harness.work / "streaming-model")
    harness.run("product.fit_head", folder=folder, out=model)
    rows = []
    for count in ROWS, 10 * ROWS:
        path = harness.work / f"{count}.csv"
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, ["text", "label"])
            writer.writeheader()
            writer.writerows(islice(cycle(load(folder, "train")), count))
        result = harness.run("product.stream", model=model, data=str(path))
        rows.append(
            [f"{count:,}", f"{count / result['seconds']:,.0f}", f"{result['peak_mb']:,.0f}"]
        )
    print_table(["Rows", "Texts/s", "Peak MB"], rows)

    times = []
    with FileLock(LOCK):
        for _ in range(9):
            start = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "plmforge", "--help"], capture_output=True, check=True
            )
            times.append(time.perf_counter() - start)
    print(f"--help: {median(times):.2f} s (target: under {HELP_TARGET_SECONDS} s)")
