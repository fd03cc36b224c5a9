"""`load`: open a model for use in Python."""

from plmforge.checkpoints.folder import read_checkpoint
from plmforge.checkpoints.model import ModelConfig
from plmforge.inference.model import Model
from plmforge.support.atomic import PathLike
from plmforge.support.hardware import set_up


def load(
    model: PathLike,
    *,
    max_length: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
) -> Model:
    """Open a folder, or a Hub name with an optional `@revision`.

    `max_length` cuts texts to that many tokens. Without it, long texts are read in windows.
    """
    checkpoint = read_checkpoint(model)
    if max_length is not None:
        fields = dict(checkpoint.config) | {"max_length": max_length}
        checkpoint.config = ModelConfig.parse(fields, "Settings")
    if precision == "auto" and checkpoint.config.task is None:
        # Vectors are stored and compared across machines, so they must not depend on this one.
        precision = "fp32"
    return Model(checkpoint, set_up(device, precision, threads))
