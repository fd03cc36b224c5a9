"""Gradients, the optimiser, the schedule, stopping and resume."""

import copy
import itertools
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import plmforge
from plmforge import InputError
from plmforge.objectives.supervised import Classifying
from plmforge.tasks.objective import Score
from plmforge.training import loop, resume
from plmforge.training.optimizer import Optimizer
from plmforge.training.schedule import Order, learning_rate
from plmforge.training.settings import EpochSettings, parse_duration
from plmforge.training.strategy import Accumulate
from tests.helpers import classifying, command, make_rows, run_command, write_csv

ROWS = make_rows(100)
SETTINGS = EpochSettings(epochs=2, batch_size=4, lr=1e-2, clip=0.05, weight_decay=0.1)
# Without a warm start the last weights are the best, so any slip in resuming would show.
RUN = {"epochs": 3, "batch_size": 8, "lr": 1e-3, "set": {"warm_start": False}}


def make_task(classifier, lengths, **options):
    texts = [("soup goal " * (length // 2),) for length in lengths]
    return classifying(classifier, texts, np.arange(len(lengths)) % 3, [5, 2, 1], **options)


def watch_steps(monkeypatch, act):
    """Call `act(step number, rows, loss)` in each step, which may replace the loss."""
    original, numbers = Accumulate.__call__, itertools.count(1)

    def watched(self, objective, rows):
        losses = original(self, objective, rows)
        replaced = act(next(numbers), rows, losses["loss"])
        return losses if replaced is None else {"loss": replaced}

    monkeypatch.setattr(Accumulate, "__call__", watched)


def interrupt_at(*steps):
    return lambda step, *_: signal.raise_signal(signal.SIGINT) if step in steps else None


def assert_same_model(first, second):
    for file in "model.safetensors", "config.json":
        assert Path(first, file).read_bytes() == Path(second, file).read_bytes()


@pytest.mark.parametrize("balanced", [False, True])
def test_micro_batches_give_the_gradient_of_one_batch(classifier, balanced):
    results = []
    for pass_tokens in 10_000, 210, 20:
        task = make_task(classifier, [2, 200, 8, 8, 2], balanced=balanced, pass_tokens=pass_tokens)
        loss = Accumulate(task.network, pass_tokens)(task, np.arange(5))["loss"]
        results.append([loss, *(weight.grad for weight in task.network.parameters())])
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], atol=1e-5, rtol=1e-4)


def test_the_optimiser_matches_torch(classifier):
    task = make_task(classifier, [6, 12, 4])
    twin = make_task(classifier, [6, 12, 4])
    ours = Optimizer(task.network, torch.float32, SETTINGS)
    assert task.network.encoder.embedding.tokens.sparse
    named = dict(twin.network.named_parameters())
    decayed = [name for name, w in named.items() if w.ndim > 1 and "embedding" not in name]
    groups = [
        {"params": [named[name] for name in decayed], "weight_decay": 0.1},
        {"params": [w for name, w in named.items() if name not in decayed], "weight_decay": 0},
    ]
    theirs = torch.optim.AdamW(groups, lr=1e-3)
    for _ in range(3):
        twin.network.zero_grad()
        for side in task, twin:
            Accumulate(side.network, 1000)(side, np.arange(3))
        assert torch.nn.utils.clip_grad_norm_(named.values(), SETTINGS.clip) > SETTINGS.clip
        theirs.step()
        assert ours.step(1e-3)
    torch.testing.assert_close(ours.weights(), twin.network.state_dict(), atol=2e-5, rtol=0)


def test_bf16_keeps_updates_too_small_for_it(classifier):
    task = make_task(classifier, [6, 12, 4])
    name = "encoder.layers.0.mixer_norm.weight"
    before = copy.deepcopy(task.network.state_dict())[name]
    optimizer = Optimizer(task.network, torch.bfloat16, SETTINGS)
    for pass_tokens in 1000, 14, 1000:
        Accumulate(task.network, pass_tokens)(task, np.arange(3))
        weight = task.network.get_parameter(name)
        assert weight.grad.dtype == (torch.float32 if pass_tokens == 14 else torch.bfloat16)
        optimizer.step(1e-5)
    master = optimizer.weights()[name]
    assert (master - before).abs().median() == pytest.approx(3e-5, rel=0.2)
    assert torch.equal(weight, master.bfloat16())


@pytest.mark.parametrize("schedule", ["linear", "cosine", "constant"])
def test_schedules_match_transformers(schedule):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=SETTINGS.lr)
    name = "constant_with_warmup" if schedule == "constant" else schedule
    [factor] = transformers.get_scheduler(name, optimizer, 10, 100).lr_lambdas
    ours = [learning_rate(SETTINGS.but(schedule=schedule), step / 100) for step in range(100)]
    assert ours == pytest.approx([SETTINGS.lr * factor(step) for step in range(100)])


def test_each_epoch_uses_each_row_once():
    order = Order(None, np.arange(10, 23), SETTINGS)
    steps = [order.lesson(step, 0)[1] for step in range(8)]
    epochs = [np.concatenate(part).tolist() for part in (steps[:4], steps[4:])]
    assert order.steps == 8
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10, 23))
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_stopping_twice_changes_no_bit(base, monkeypatch, precision, capsys):
    options = {"model": base, "precision": precision, "device": "cpu", **RUN}
    report = plmforge.train(ROWS, out="whole", **options).report
    assert report["best_step"] == 30
    watch_steps(monkeypatch, interrupt_at(4, 17))
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            plmforge.train(ROWS, out="stopped", **options)
        assert not Path("stopped").exists()
    plmforge.train(ROWS, out="stopped", **options)
    assert "Resuming at step 17 of 30" in capsys.readouterr().err
    assert_same_model("whole", "stopped")
    assert sorted(path.name for path in Path().iterdir()) == ["stopped", "whole"]


def test_a_failed_save_keeps_the_checkpoint_before_it(base, monkeypatch, capsys):
    options = {**RUN, "model": base, "set": {"warm_start": False, "checkpoint_seconds": 0}}
    plmforge.train(ROWS, out="whole", **options)
    original, saves = resume.write_tensors, itertools.count(1)

    def failing(path, *arguments, **metadata):
        if next(saves) == 13:
            path.write_bytes(b"half")
            raise OSError("No space left on device")
        original(path, *arguments, **metadata)

    monkeypatch.setattr(resume, "write_tensors", failing)
    with pytest.raises(OSError, match="No space"):
        plmforge.train(ROWS, out="stopped", **options)
    plmforge.train(ROWS, out="stopped", **options)
    assert "Resuming at step 12 " in capsys.readouterr().err
    assert_same_model("whole", "stopped")


def test_a_process_killed_while_saving_resumes(base, tmp_path):
    write_csv(tmp_path / "data.csv", ROWS)
    plmforge.train("data.csv", out="whole", model=base, **{**RUN, "epochs": 10})
    arguments = ["train", "data.csv", "--out", "killed", "--model", base, "--epochs", 10]
    arguments += ["--batch-size", 8, "--lr", 1e-3, "--set", "warm_start=false"]
    process = subprocess.Popen(command(*arguments, "--set", "checkpoint_seconds=0"))
    scratch = Path("killed.plmforge-partial")
    while not ((scratch / "run.0.safetensors").exists() and any(scratch.glob(".*.draft"))):
        assert process.poll() is None
        time.sleep(0.001)
    process.kill()
    process.wait()
    with pytest.raises(InputError, match="not finished"):
        plmforge.load("killed")
    assert "Resuming" in run_command(*arguments, check=True).stderr
    assert_same_model("whole", "killed")


def test_a_changed_run_is_not_resumed(base, monkeypatch):
    watch_steps(monkeypatch, interrupt_at(3))
    with pytest.raises(KeyboardInterrupt):
        plmforge.train(ROWS, out="model", model=base, **RUN)
    edited = [ROWS[0] | {"text": "soup"}, *ROWS[1:]]
    with pytest.raises(InputError, match="differs in: data"):
        plmforge.train(edited, out="model", model=base, **RUN)
    with pytest.raises(InputError, match="differs in: lr"):
        plmforge.train(ROWS, out="model", model=base, **{**RUN, "lr": 1e-4})
    plmforge.train(edited, out="model", model=base, overwrite=True, **RUN)


def test_a_time_budget_fits_the_schedule_and_resumes_without_skipping(base, monkeypatch):
    seen, rates, step = [], [], Optimizer.step
    # On this clock, each step takes 100 seconds.
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: 100.0 * len(seen)))
    monkeypatch.setattr(Optimizer, "step", lambda self, lr: rates.append(lr) or step(self, lr))
    watch_steps(monkeypatch, lambda n, rows, _: seen.append(rows.tolist()) or interrupt_at(7)(n))
    options = {**RUN, "model": base, "epochs": 50, "time": 2000}
    with pytest.raises(KeyboardInterrupt):
        plmforge.train(ROWS, out="model", **options)
    report = plmforge.train(ROWS, out="model", **{**options}).report
    assert len(seen) == report["history"][-1]["step"] == 20
    for epoch in seen[:10], seen[10:]:
        rows = [row for rows in epoch for row in rows]
        assert len(rows) == len(set(rows)) == report["rows"]["train"]
    assert max(rates) > 0.9e-3
    assert rates[-1] < 0.05e-3


@pytest.mark.parametrize("fault", ["loss", "gradient", "rate"])
def test_divergence_stops_and_keeps_good_weights(base, monkeypatch, capsys, fault):
    if fault == "loss":
        watch_steps(monkeypatch, lambda step, _, loss: loss * torch.nan if step == 25 else None)
    if fault == "gradient":
        original, steps = Optimizer.step, itertools.count(1)

        def spoilt(self, lr):
            if next(steps) == 25:
                self._slots["live.0.head.output.bias"].weight.grad[0] = torch.inf
            return original(self, lr)

        monkeypatch.setattr(Optimizer, "step", spoilt)
    lr = 1e30 if fault == "rate" else 1e-3
    model = plmforge.train(ROWS, out="model", model=base, epochs=3, batch_size=8, lr=lr)
    assert model.report["stopped"] == "diverged"
    assert "no longer finite" in capsys.readouterr().err
    assert all(tensor.isfinite().all() for tensor in load_file("model/model.safetensors").values())
    assert plmforge.evaluate("model", make_rows(60, seed=1))["metrics"]["accuracy"] > 0.9


def test_early_stopping_keeps_the_best_weights(base, monkeypatch):
    scores, snapshots, original = iter([0.5, 0.9, 0.8, 0.7, 0.6]), [], Classifying.validate

    def scripted(self, rows):
        snapshots.append(copy.deepcopy(self.network.state_dict()))
        metric = next(scores)
        return Score(metric, 1 - metric), original(self, rows)[1]

    monkeypatch.setattr(Classifying, "validate", scripted)
    settings = {"warm_start": False, "evaluations": 10}
    model = plmforge.train(
        ROWS, out="model", model=base, precision="fp32", **RUN | {"set": settings}
    )
    assert (model.report["stopped"], model.report["best_step"]) == ("no improvement", 6)
    torch.testing.assert_close(load_file("model/model.safetensors"), snapshots[1], atol=0, rtol=0)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("90", 90), (2.5, 2.5), ("5 min", 300), ("1h30m", 5400), ("2 Hours", 7200)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "0s", "-5", "soon", "500ms", "1h30"])
def test_unclear_durations_are_refused(text):
    with pytest.raises(InputError, match="--time"):
        parse_duration(text)


def test_a_few_lucky_rows_do_not_choose_the_weights():
    best = Score(0.935, loss=0.24, noise=0.004)
    assert Score(0.932, loss=0.21, noise=0.004).beats(best)
    assert not Score(0.938, loss=0.27, noise=0.004).beats(best)
    assert not Score(0.920, loss=0.21, noise=0.004).beats(best)
    assert Score(0.950, loss=0.27, noise=0.004).beats(best)
