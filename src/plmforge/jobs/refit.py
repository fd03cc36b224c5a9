"""A very small set cannot spare its held-out rows. Once scored, it is trained on again, whole."""

import math
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from plmforge.checkpoints.model import Checkpoint
from plmforge.jobs.fine_tune import FineTune
from plmforge.jobs.splits import Splits
from plmforge.recipes.fine_tuning import FineTuning
from plmforge.support.console import note, quiet
from plmforge.support.hardware import Hardware

MOST_ROWS, MOST_ROWS_PER_CLASS = 5000, 25


def needs_refit(scored: Checkpoint, splits: Splits, began: float, deadline: float) -> bool:
    record, now = scored.record, time.monotonic()
    settings, classes = record["settings"], len(splits.counts) * splits.classifies
    scarce = len(splits.texts) <= min(MOST_ROWS, MOST_ROWS_PER_CLASS * classes)
    in_time = deadline - now > 1.5 * max(now - began, record["loop_seconds"])
    # A threshold holds only for the very weights that it was set on.
    repeatable = record.get("threshold") is None and record["stopped"] not in ("diverged", "time")
    once = not any(settings[name] for name in ("teachers", "pseudo_labels", "several", "cloze"))
    return bool(settings["refit"] and scarce and in_time and repeatable and once)


def refit(
    scored: Checkpoint,
    base: Checkpoint,
    splits: Splits,
    hardware: Hardware,
    scratch: Path,
    deadline: float,
) -> Checkpoint:
    """Train for as long as the best weights took. The scores and the calibration stay."""
    note(f"Rows are few, so training again on all {len(splits.texts):,}. The score predates it.")
    settings = FineTuning(**scored.record["settings"])
    epochs = scored.record["best_step"] / math.ceil(len(splits.train) / settings.batch_size)
    settings = settings.but(epochs=epochs, keep="last", evaluations=1)
    everything = replace(splits, train=np.arange(len(splits.texts)))
    with quiet():  # Its dev scores are on rows that it trains on.
        run = FineTune(base, {"": everything}, settings, dict(settings), hardware)
        again = run.run(scratch / "refit.safetensors", deadline, overwrite=True)
    if again.record["stopped"]:
        return scored
    record = scored.record | {"refit_rows": len(splits.texts)}
    config = again.config.but(task=scored.config.task)
    return replace(again, config=config, record=record, judged=scored.judged)
