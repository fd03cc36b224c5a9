"""Training throughput: the same model, batch size and dropout, with every layer trained."""

from pathlib import Path
from statistics import fmean

from benchmarks.harness import Harness, print_table
from benchmarks.sets import prepare

MODELS = {
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "BERT-base": "google-bert/bert-base-uncased",
}
# The data set, its batch size, and the ratio to reach. The goal is 2.5 on all.
CASES = [("banking77", 32, 2.0), ("mrpc", 32, 1.5), ("polarity", 16, 1.5)]


def run(harness: Harness, data: Path, precisions: list[str], seconds: float, repeats: int) -> None:
    rows = []
    for precision in precisions:
        for title, model in MODELS.items():
            for name, batch_size, target in CASES:
                case = {
                    "folder": prepare(data, name, harness.work),
                    "model": model,
                    "precision": precision,
                    "batch_size": batch_size,
                    "max_length": 256,
                    "seconds": seconds,
                }
                results: dict[str, list] = {"sdpa": [], "ours": [], "eager": []}
                for repeat in range(repeats):
                    for side, runs in results.items():
                        runs.append(
                            harness.run("product.throughput", repeat, **case)
                            if side == "ours"
                            else harness.run("trainer.throughput", repeat, attention=side, **case)
                        )
                speed = {s: fmean(r["tokens_per_second"] for r in results[s]) for s in results}
                memory = {s: max(r["peak_mb"] for r in results[s]) for s in results}
                peer = max("sdpa", "eager", key=speed.__getitem__)
                rows.append(
                    [
                        f"{title}, {precision}",
                        f"{name}, {batch_size}",
                        f"{speed[peer]:,.0f}",
                        f"{speed['ours']:,.0f}",
                        f"{speed['ours'] / speed[peer]:.2f}",
                        f"{target}",
                        f"{memory[peer]:,.0f}",
                        f"{memory['ours']:,.0f}",
                    ]
                )
    speeds = ["Trainer, tokens/s", "plmforge, tokens/s", "Ratio", "Target"]
    print_table(["Model", "Data, batch", *speeds, "Trainer, MB", "plmforge, MB"], rows)
