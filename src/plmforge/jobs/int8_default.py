"""Gives a new model int8 weights, if they leave its answers as they are."""

from collections.abc import Mapping

import numpy as np

from plmforge.checkpoints.bundle import Bundle
from plmforge.checkpoints.one_head import one_task_bundle
from plmforge.compression import int8, shapes
from plmforge.inference.model import Model
from plmforge.jobs.splits import Splits
from plmforge.nn.config import NetworkConfig
from plmforge.recipes.pretraining import nominal_speed
from plmforge.support.console import note
from plmforge.support.hardware import Hardware
from plmforge.tasks.task import Scores, Task, softmax
from plmforge.text.windows import Ints, Windows

CHECKED_TOKENS, CHECKED_LENGTH, SAMPLE_TEXTS = 4000, 128, 500
# The accuracy that the model itself expects to lose, and the mean shift of its probabilities.
MOST_LOSS, MOST_SHIFT = 0.002, 0.02
# For other outputs: their error beside their spread, and one minus a vector's cosine.
MOST_ERROR, MOST_TURN = 0.08, 0.01


def seconds_to_round(network: NetworkConfig, hardware: Hardware) -> float:
    tokens = int8.CALIBRATION_TOKENS + 2 * CHECKED_TOKENS
    return 0.5 + 2 * tokens * shapes.work(network) / nominal_speed(hardware)


def with_int8(bundle: Bundle, tasks: Mapping[str, Splits], hardware: Hardware) -> Bundle:
    def sample(splits: Splits, rows: Ints, length: int | None) -> Windows:
        inputs = [splits.texts[row] for row in rows[:: 1 + len(rows) // SAMPLE_TEXTS]]
        return bundle.described.tokenize(splits.task.passages(inputs)[0], length)

    train = Windows.joined([sample(splits, splits.train, None) for splits in tasks.values()])
    rounded = int8.quantised(bundle, train, np.arange(len(train)), hardware.device)
    for name in bundle.described.config.tasks or [next(iter(tasks))]:
        # The openings of many long texts show more than the whole of a few.
        dev = sample(tasks[name], tasks[name].dev, CHECKED_LENGTH)
        dev = dev.select(int8.sample_rows(dev, np.arange(len(dev)), CHECKED_TOKENS))
        parts = (
            one_task_bundle(b, name) if b.described.config.tasks else b for b in (bundle, rounded)
        )
        exact, rough = (
            Model(each, "cpu", "auto", hardware.threads).calibrated(dev) for each in parts
        )
        if harm := _harm(tasks[name].task, exact, rough):
            note(f"int8 would shift this model's scores by {harm:.1%}, so it will run in fp32.")
            return bundle
    return rounded


def _harm(task: Task, exact: Scores, rough: Scores) -> float:
    """The shift in the scores, or 0 if it is too small to matter."""
    if task.config.kind == "embedding":
        shift = 1 - float((exact * rough).sum(1).mean())
        return shift * (shift > MOST_TURN)
    if task.config.squash != "Softmax":
        shift = float((exact - rough).std() / max(exact.std(), 1e-9))
        return shift * (shift > MOST_ERROR)
    exact, rough = softmax(exact), softmax(rough)
    loss = (exact.max(1) - exact[np.arange(len(exact)), rough.argmax(1)]).mean()
    shift = float(np.abs(exact - rough).sum(1).mean() / 2)
    return shift * bool(loss > MOST_LOSS or shift > MOST_SHIFT)
