"""plmforge beside tuned transformers on one GPU: `python -m benchmarks.gpu`. It needs no network.

Every side warms up and compiles at once, in a process of its own. Then they are timed in turn.
"""

import json
import multiprocessing
import sys
import tempfile
import traceback
from pathlib import Path

import torch

from benchmarks.harness import print_table
from benchmarks.sides import gpu as sides
from benchmarks.sides.gpu import CASES, PRETRAINING, Turn

PEERS, OURS = ("eager", "compiled", "graphs"), ("default", "compiled")
WORKERS = [
    *((f"peer_{job}", mode) for job in ("training", "inference") for mode in PEERS),
    *((f"our_{job}", mode) for job in ("training", "inference", "pretraining") for mode in OURS),
]


def work(side: str, mode: str, folder: Path, barrier, lock) -> None:
    results = {}
    for index, case in enumerate(CASES):
        turn = Turn(barrier, lock)
        try:
            results[case] = getattr(sides, side)(folder, index, mode, turn)
        except Exception:
            print(side, mode, case, traceback.format_exc(limit=-6), file=sys.stderr)
        turn.leave()
    (folder / f"{side}-{mode}.json").write_text(json.dumps(results))


def main() -> None:
    context = multiprocessing.get_context("spawn")
    barrier, lock = context.Barrier(len(WORKERS), timeout=300), context.Lock()
    with tempfile.TemporaryDirectory() as name:
        sides.write_inputs(folder := Path(name))
        print("Relative errors of bf16 against transformers in fp32:", sides.check(folder))
        peak = sides.matrix_rate()
        print(f"{torch.cuda.get_device_name()}: {peak / 1e12:.0f} TFLOP/s in bf16.\n", flush=True)
        torch.cuda.empty_cache()
        workers = [context.Process(target=work, args=(*w, folder, barrier, lock)) for w in WORKERS]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        found = {w: json.loads((folder / f"{w[0]}-{w[1]}.json").read_text()) for w in WORKERS}
    rows = []
    for job in "training", "inference":
        for case in CASES:
            theirs = [found[f"peer_{job}", mode].get(case, 0) for mode in PEERS]
            ours = [found[f"our_{job}", mode].get(case, 0) for mode in OURS]
            ratios = [f"{speed / max(*theirs, 1):.2f}" for speed in ours]
            rows.append([job, case, *(f"{speed / 1e3:,.0f}" for speed in theirs + ours), *ratios])
    speeds = [*(f"transformers, {m}" for m in PEERS), *(f"plmforge, {m}" for m in OURS)]
    print_table(["Thousand tokens/s", "Lengths", *speeds, *(f"Ratio, {m}" for m in OURS)], rows)
    rows = [
        [f"{recipe}, {length}", mode, f"{speed / 1e3:,.0f}", f"{speed * operations / peak:.0%}"]
        for case, (recipe, length) in zip(CASES, PRETRAINING, strict=False)
        for mode in OURS
        for speed, operations in [found["our_pretraining", mode].get(case, (0, 0))]
    ]
    print_table(["Base-size pre-training", "Mode", "Thousand tokens/s", "Of the matrix rate"], rows)


if __name__ == "__main__":
    main()
