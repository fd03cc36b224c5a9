"""The one training loop: schedule, time budget, early stopping, best weights and resume."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from plmforge.support.console import note, progress, warn
from plmforge.support.hardware import Hardware
from plmforge.tasks.objective import Score
from plmforge.training.optimizer import Optimizer
from plmforge.training.readings import Readings
from plmforge.training.resume import RunStore, deferred_interrupts
from plmforge.training.schedule import Course, learning_rate
from plmforge.training.settings import LoopSettings
from plmforge.training.strategy import Strategy

SCORING_SHARE = 0.1
CURVE_POINTS = 50

Validate = Callable[[], tuple[Score, Tensor]]
"""Scores the network on the dev split. The tensor, its outputs, is kept with the best weights."""
Observer = Callable[[str, int, Mapping[str, float]], None]
"""Is told the split, the step, and the numbers of each step and each score."""


@dataclass
class Progress:
    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    allowance: float | None = None
    """Seconds that the loop may take in all."""
    step_seconds: float = 0.0
    evaluations: int = 1
    history: list[dict[str, Any]] = field(default_factory=list)
    """Each score on the dev split, from that of the starting weights on."""
    best: int = 0
    stale: int = 0
    stopped: str | None = None
    chosen: dict[str, float] = field(default_factory=dict)
    """Settings that were chosen before the loop began, which a resumed run must still know."""
    curve: list[list[float]] = field(default_factory=list)
    """For each stretch of the run: its last step, the sum of its losses, and their count."""

    def record(self) -> dict[str, Any]:
        return {
            "history": self.history,
            "training_loss": [[step, round(total / count, 4)] for step, total, count in self.curve],
            "best_step": self.history[self.best]["step"],
            "stopped": self.stopped,
            "loop_seconds": round(self.seconds, 1),
        }


@dataclass(frozen=True)
class Outcome:
    weights: dict[str, Tensor]
    outputs: Tensor
    progress: Progress


class Loop:
    def __init__(
        self,
        network: nn.Module,
        strategy: Strategy,
        course: Course,
        validate: Validate,
        settings: LoopSettings,
        hardware: Hardware,
        store: RunStore,
    ) -> None:
        self.network, self.strategy, self.validate = network, strategy, validate
        self.settings, self.store, self.device = settings, store, hardware.device
        self.course = course
        self.observe: Observer | None = None
        self.adjust: Callable[[Loop, float], None] = lambda loop, done: None
        """May change the network, given the share done, before each step and each score."""
        self.optimizer = Optimizer(network, hardware.dtype, settings)
        self.progress = Progress()
        self._best: dict[str, Tensor] = {}
        self._readings = Readings()

    def start(
        self,
        score: Score,
        outputs: Tensor,
        allowance: float | None,
        score_seconds: float,
        scoring_share: float = SCORING_SHARE,
    ) -> None:
        """Begin a new run. The starting weights are kept unless training beats their score."""
        torch.manual_seed(self.settings.seed)
        self.progress.allowance = allowance
        affordable = math.inf if allowance is None else scoring_share * allowance / score_seconds
        self.progress.evaluations = int(max(1, min(self.settings.evaluations, affordable)))
        self._record(score, outputs)

    def resume(self) -> None:
        tensors, state = self.store.load()
        self.progress = Progress(**state)
        self.optimizer.restore(tensors)
        self._best = {k[5:]: t.clone() for k, t in tensors.items() if k.startswith("best.")}
        torch.set_rng_state(tensors["random.cpu"].clone())
        # A run that moved to another kind of device starts that device's generator afresh.
        if self.device.type != "cpu" and (key := f"random.{self.device.type}") in tensors:
            torch.get_device_module(self.device).set_rng_state(tensors[key].clone(), self.device)
        total = f" of {self.course.steps:,}" if self.course.steps else ""
        note(f"Resuming at step {self.progress.step:,}{total}.")

    def run(self, *, keep_state: bool = False) -> Outcome:
        """With `keep_state`, the finished run is saved too, so that repeating it takes no time."""
        state = self.progress
        began = time.monotonic() - state.seconds
        save_at = time.monotonic() + self.settings.checkpoint_seconds
        with deferred_interrupts() as interrupted, progress("Training") as show:
            while not state.stopped and self._done() < 1:
                step_began = time.monotonic()
                self._step()
                now = time.monotonic()
                # The clock is read only here, so the last step is always followed by a score.
                state.seconds, state.step_seconds = now - began, now - step_began
                done = min(1.0, self._done())
                scores, ends = done >= len(state.history) / state.evaluations, interrupted.is_set()
                self._read(latest_too=scores or ends or now >= save_at)
                if scores and not state.stopped:
                    self._evaluate()
                show(done)
                if ends or now >= save_at:
                    save_at = self._save()
                if ends:
                    note(f"Saved step {state.step:,}. Repeat the command to resume.")
                    raise KeyboardInterrupt
        if not state.stopped and state.step < (self.course.steps or 0):
            state.stopped = "time"
            note(f"The time allowed {state.step:,} of {self.course.steps:,} steps.")
        if keep_state:
            self._save()
        outputs = self._best.pop("outputs")
        return Outcome(self._best, outputs, state)

    def _done(self, ahead: float = 0.0) -> float:
        """The share of the run that has passed, by steps or by the clock, `ahead` steps on."""
        state = self.progress
        steps = math.inf if self.course.steps is None else self.course.steps
        by_steps = (state.step + ahead) / steps if steps else 1.0
        if state.allowance is None:
            return by_steps
        seconds = state.seconds + ahead * state.step_seconds
        return max(by_steps, seconds / state.allowance if state.allowance > 0 else 1.0)

    def _step(self) -> None:
        state = self.progress
        if not self.network.training:
            self.network.train()
        self.adjust(self, done := self._done(ahead=0.5))
        objective, rows = self.course.lesson(state.step, done)
        losses, lr = self.strategy(objective, rows), learning_rate(self.settings, done)
        state.step, state.tokens = state.step + 1, state.tokens + int(objective.sizes[rows].sum())
        self._readings.add(self._clock() | {"lr": lr}, losses | {"norm": self.optimizer.step(lr)})

    def _clock(self) -> dict[str, float]:
        state = self.progress
        return {"step": state.step, "tokens": state.tokens, "seconds": round(state.seconds, 3)}

    def _read(self, *, latest_too: bool) -> None:
        for values in self._readings.take(latest_too=latest_too):
            if self.progress.stopped == "diverged":
                continue
            if math.isfinite(values.pop("norm") + values["loss"]):
                self._add_to_curve(values["step"], values["loss"])
                self._tell("train", values)
            else:
                self.progress.step = int(values["step"]) - 1
                self._diverged()

    def _add_to_curve(self, step: float, loss: float) -> None:
        curve = self.progress.curve
        ended = not curve or self._done() * CURVE_POINTS > len(curve)
        _, total, count = (0, 0, 0) if ended else curve.pop()
        curve.append([step, total + loss, count + 1])

    def _tell(self, split: str, values: dict[str, float]) -> None:
        if self.observe:
            self.observe(split, int(values.pop("step")), values)

    def _diverged(self) -> None:
        self.progress.stopped = "diverged"
        warn(
            f"Training stopped at step {self.progress.step + 1:,}: the loss is no longer finite. "
            "The best weights so far are kept. Try a lower --lr."
        )

    def _evaluate(self) -> None:
        state = self.progress
        self.network.eval()
        self.adjust(self, self._done())
        score, outputs = self.validate()
        if not math.isfinite(score.loss):
            self._diverged()
            return
        # The starting weights do not count here: scores often dip while the rate is high.
        earlier = state.history[1:]
        improved = all(score.loss < e["loss"] for e in earlier) or (
            score.metric is not None and all(score.metric > e["metric"] for e in earlier)
        )
        state.stale = 0 if improved else state.stale + 1
        self._record(score, outputs)
        epoch = state.step / self.course.steps_per_epoch
        if score.metric is None:
            note(f"Step {state.step:,}, epoch {epoch:.2f}: held-out loss {score.loss:.3f}.")
        else:
            note(f"Epoch {epoch:.1f}: {score.metric:.2%} on dev, loss {score.loss:.3f}.")
        if state.stale >= self.settings.patience and self._done() < 1:
            state.stopped = "no improvement"
            note("Stopped early: the dev score no longer improves.")

    def _record(self, score: Score, outputs: Tensor) -> None:
        state = self.progress
        best = state.history[state.best] if state.history else None
        keep_last = self.settings.keep == "last"
        if best is None or keep_last or score.beats(Score(best["metric"], best["loss"])):
            state.best = len(state.history)
            for name, tensor in {**self.optimizer.weights(), "outputs": outputs}.items():
                if name not in self._best:
                    self._best[name] = torch.empty_like(tensor, device="cpu")
                self._best[name].copy_(tensor)
        state.history.append({"step": state.step, **asdict(score)})
        self._tell("dev", self._clock() | {"loss": score.loss, **score.terms})

    def _save(self) -> float:
        """Write a checkpoint, and return the time at which the next one is due."""
        began = time.monotonic()
        tensors = self.optimizer.state() | {f"best.{k}": t for k, t in self._best.items()}
        tensors["random.cpu"] = torch.get_rng_state()
        if self.device.type != "cpu":
            generator = torch.get_device_module(self.device).get_rng_state(self.device)
            tensors[f"random.{self.device.type}"] = generator
        self.store.save(tensors, asdict(self.progress))
        now, interval = time.monotonic(), self.settings.checkpoint_seconds
        # A large model is saved less often, so that saving takes a small share of the time.
        return now + (interval and max(interval, 40 * (now - began)))
