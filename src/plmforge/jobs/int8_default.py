"""Gives a new classifier int8 weights, if they leave its answers as they are."""

import numpy as np

from plmforge.checkpoints.bundle import Bundle
from plmforge.compression import int8, shapes
from plmforge.inference.model import Model
from plmforge.jobs.splits import Splits
from plmforge.nn.config import NetworkConfig
from plmforge.recipes.pretraining import nominal_speed
from plmforge.support.console import note
from plmforge.support.hardware import Hardware
from plmforge.text.windows import Ints, Windows

CHECKED_TOKENS, CHECKED_LENGTH, SAMPLE_TEXTS = 4000, 128, 500
# The accuracy that the model itself expects to lose, and the mean shift of its probabilities.
MOST_LOSS, MOST_SHIFT = 0.002, 0.02


def seconds_to_round(network: NetworkConfig, hardware: Hardware) -> float:
    tokens = int8.CALIBRATION_TOKENS + 2 * CHECKED_TOKENS
    return 0.5 + 2 * tokens * shapes.work(network) / nominal_speed(hardware)


def with_int8(bundle: Bundle, splits: Splits, hardware: Hardware) -> Bundle:
    def sample(rows: Ints, length: int | None) -> Windows:
        texts = (splits.texts[row] for row in rows[:: 1 + len(rows) // SAMPLE_TEXTS])
        return bundle.described.tokenize(texts, length)

    # The openings of many long texts show more than the whole of a few.
    train, dev = sample(splits.train, None), sample(splits.dev, CHECKED_LENGTH)
    rounded = int8.quantised(bundle, train, np.arange(len(train)), hardware.device)
    rows = int8.sample_rows(dev, np.arange(len(dev)), CHECKED_TOKENS)
    exact, rough = (
        Model(each, "cpu", "auto", hardware.threads).window_scores(dev, rows)
        for each in (bundle, rounded)
    )
    loss = (exact.max(1) - exact[np.arange(len(rows)), rough.argmax(1)]).mean()
    shift = np.abs(exact - rough).sum(1).mean() / 2
    if loss <= MOST_LOSS and shift <= MOST_SHIFT:
        return rounded
    note(f"int8 would shift this model's scores by {shift:.1%}, so it will run in fp32.")
    return bundle
