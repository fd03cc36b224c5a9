"""`serve` beside FastAPI around transformers' pipeline, and under overload. It needs wrk."""

from pathlib import Path

from benchmarks.harness import Harness, Result, print_table
from benchmarks.inference import teacher
from benchmarks.throughput import MODELS

LEAST_RATIO, LEAST_SHARE_OF_OFFLINE, MOST_ADDED_MS = 3.0, 0.6, 2.0
# The peer's processes, and its route.
PEERS = (1, "/predict"), (1, "/threaded"), (2, "/predict")
WRITER = "distilbert/distilgpt2"


def _cell(found: Result) -> str:
    return f"{found['per_second']:,.0f} ({found['p50_ms']:.1f}, {found['p99_ms']:.1f})"


def speed(harness: Harness, data: Path, seconds: float) -> None:
    rows, model = [], teacher(harness, data, "banking77")
    for tokens in None, 128:
        case = {"data": str(data), "model": model, "tokens": tokens, "seconds": seconds}
        peers = [
            harness.run("serving.peer", base=MODELS["MiniLM"], workers=n, route=route, **case)
            for n, route in PEERS
        ]
        best = {
            k: max((p[k] for p in peers), key=lambda f: f["per_second"]) for k in ("many", "alone")
        }
        title = f"{tokens} tokens" if tokens else "banking77"
        rows.append([title, "pipeline", _cell(best["many"]), "", "", _cell(best["alone"]), ""])
        for precision in "int8", "fp32":
            own = harness.run("serving.ours", precision=precision, **case)
            many, alone, offline = own["many"], own["alone"], own["offline"]
            ratio, share = (many["per_second"] / f["per_second"] for f in (best["many"], offline))
            added = own["added_ms"]
            cells = _cell(many), f"{ratio:.1f}", f"{share:.0%}", _cell(alone), f"{added:.2f}"
            rows.append([title, f"plmforge, {precision}", *cells])
    targets = f"{LEAST_RATIO}", f"{LEAST_SHARE_OF_OFFLINE:.0%}", "", f"{MOST_ADDED_MS}"
    header = ["Texts", "Server", "32 clients", "Ratio", "Of offline", "1 client", "Added ms"]
    print_table(header, [*rows, ["Target", "", "", *targets]])
    written = harness.run("serving.completions", data=str(data), model=WRITER, seconds=seconds)
    print_table(["Completions, 1 client", "32 clients"], [[_cell(written[n]) for n in ("1", "32")]])


def overload(harness: Harness, data: Path) -> None:
    model = teacher(harness, data, "banking77")
    found = harness.run("serving.overload", data=str(data), model=model, seconds=300)
    print_table(
        [*found["outcomes"], "MB, each minute"],
        [[*map(str, found["outcomes"].values()), str(found["memory_mb"])]],
    )
    exits = [
        harness.run("serving.fuzz", model=each, examples=100)["exit"] for each in (model, WRITER)
    ]
    if found["outcomes"].keys() - {"200", "429", "abandoned"} or found["exit"] or any(exits):
        raise SystemExit("The server failed.")
