"""Runs one measurement at a time in a fresh process, and remembers the finished ones."""

import hashlib
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from filelock import FileLock

ROOT = Path(__file__).parent.parent
# The tests hold the same lock, so that they never run beside a timing.
LOCK = Path(tempfile.gettempdir(), "plmforge-timing.lock")

Result = dict[str, Any]


class Harness:
    def __init__(self, work: Path) -> None:
        self.work = work
        (work / "results").mkdir(parents=True, exist_ok=True)

    def run(self, side: str, repeat: int = 0, **arguments: Any) -> Result:
        """Call `module.function` of `sides/`, and add the process's `peak_mb` to its result.

        A stored result is reused. Delete its file under `results/` to measure it again.
        """
        call = json.dumps(arguments, sort_keys=True)
        digest = hashlib.sha256(f"{call}{repeat}".encode()).hexdigest()[:12]
        stored = self.work / "results" / f"{side}-{digest}.json"
        if not stored.exists():
            with FileLock(LOCK), tempfile.NamedTemporaryFile("r") as answer:
                print(f"running {side} {call}", file=sys.stderr, flush=True)
                command = [sys.executable, "-m", __name__, side, call, answer.name]
                process = subprocess.Popen(command, cwd=ROOT, stdout=sys.stderr)
                _, status, usage = os.wait4(process.pid, 0)
                if status:
                    raise SystemExit(f"{side} failed")
                peak_mb = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
                result = {**json.load(answer), "peak_mb": peak_mb, "arguments": arguments}
            stored.write_text(json.dumps(result))
        return json.loads(stored.read_text())


class Meter:
    """Real tokens a second, padding aside, over the steps that follow a warm-up."""

    def __init__(self, seconds: float, warm_up_steps: int = 1) -> None:
        self.seconds, self.steps_to_skip = seconds, warm_up_steps
        self.tokens, self.steps, self.start, self.elapsed = 0, 0, 0.0, 0.0

    def step(self, tokens: int) -> bool:
        """Record a finished step. Returns whether the measurement is over."""
        if self.steps_to_skip:
            self.steps_to_skip -= 1
            self.start = time.perf_counter()
            return False
        self.tokens, self.steps = self.tokens + tokens, self.steps + 1
        self.elapsed = time.perf_counter() - self.start
        return self.elapsed >= self.seconds

    def result(self) -> Result:
        return {"tokens_per_second": self.tokens / self.elapsed, "steps": self.steps}


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for cells in header, ["---"] * len(header), *rows:
        print("| " + " | ".join(cells) + " |")
    print(flush=True)


if __name__ == "__main__":
    side, call, answer = sys.argv[1:]
    module, function = side.split(".")
    measure = getattr(importlib.import_module(f"benchmarks.sides.{module}"), function)
    Path(answer).write_text(json.dumps(measure(**json.loads(call))))
