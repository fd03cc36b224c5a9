"""Measure plmforge beside its peers. An interrupted run continues where it stopped."""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks import (
    accuracy,
    compression,
    generation,
    inference,
    labels,
    pretraining,
    recipes,
    serving,
    streaming,
    task_speed,
    tasks,
    throughput,
    transfer,
)
from benchmarks.harness import ROOT, Harness

SUITES = ["throughput", "accuracy", "streaming"]
SUITES += ["time-to-loss", "masked-throughput", "preparation", "recipes", "adaptation"]
SUITES += ["inference", "engines", "budget", "methods", "distillation"]
SUITES += ["tasks", "embed", "task-budget", "transfer", "systems"]
SUITES += ["generation", "seq2seq", "translation", "writers", "serving", "overload", "labels"]
SETS = [*(plan.name for plan in accuracy.PLANS), "few-shot"]
# Asked in another process: a child's peak memory starts from its parent's, so this one stays small.
HAS_BF16 = (
    "import torch; from plmforge.support.hardware import has_fast_bf16; "
    "print(has_fast_bf16(torch.device('cpu')))"
)

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("data", type=Path, help="a folder with one subfolder for each data set")
parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS, help="for accuracy")
parser.add_argument("--seconds", type=float, default=20, help="of each throughput run")
parser.add_argument("--repeats", type=int, default=2, help="of each throughput run")
parser.add_argument("--work", type=Path, default=ROOT / "benchmarks/work", help="keeps results")
options = parser.parse_args()

harness = Harness(options.work.resolve())
has_bf16 = subprocess.check_output([sys.executable, "-c", HAS_BF16], text=True).strip() == "True"
precisions = ["bf16", "fp32"] if has_bf16 else ["fp32"]
if "throughput" in options.suites:
    throughput.run(harness, options.data, precisions, options.seconds, options.repeats)
if "accuracy" in options.suites:
    accuracy.run(harness, options.data, precisions[0], options.sets)
if "streaming" in options.suites:
    streaming.run(harness, options.data)
if "time-to-loss" in options.suites:
    pretraining.time_to_loss(harness, options.data, precisions[0])
if "masked-throughput" in options.suites:
    pretraining.throughput(harness, options.data, precisions[0], options.seconds, options.repeats)
if "preparation" in options.suites:
    pretraining.preparation(harness, options.data)
if "recipes" in options.suites:
    recipes.run(harness, options.data, precisions[0])
if "adaptation" in options.suites:
    recipes.adaptation(harness, options.data)
if "inference" in options.suites:
    inference.run(harness, options.data, options.seconds, options.repeats)
if "engines" in options.suites:
    inference.engines(harness, options.data, options.seconds)
if "budget" in options.suites:
    compression.budget(harness, options.data, options.seconds)
if "methods" in options.suites:
    compression.methods(harness, options.data, options.seconds)
if "distillation" in options.suites:
    recipes.distillation(harness, options.data)
machine = {"device": "cpu", "precision": precisions[0]}
if "tasks" in options.suites:
    tasks.run(harness, options.data, machine, seeds=1)
if "embed" in options.suites:
    task_speed.embed(harness, options.data)
if "task-budget" in options.suites:
    task_speed.budget(harness, options.data)
if "transfer" in options.suites:
    transfer.methods(harness, options.data, machine)
if "systems" in options.suites:
    transfer.systems(harness, options.data)
if "generation" in options.suites:
    generation.speed(harness, options.data, precisions[0])
if "seq2seq" in options.suites:
    generation.fine_tuning(harness, options.data, precisions[0])
if "translation" in options.suites:
    generation.from_scratch(harness, options.data, precisions[0])
if "writers" in options.suites:
    generation.systems(harness, options.data)
if "serving" in options.suites:
    serving.speed(harness, options.data, options.seconds)
if "overload" in options.suites:
    serving.overload(harness, options.data)
if "labels" in options.suites:
    labels.run(harness, options.data)
