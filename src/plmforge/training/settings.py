"""The settings of one training run."""

import re
from typing import Annotated, Literal

from pydantic import Field

from plmforge.support.errors import InputError
from plmforge.support.values import Value

Share = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class LoopSettings(Value):
    epochs: Annotated[float, Field(ge=0, le=1e6)]
    batch_size: Annotated[int, Field(ge=1)]
    lr: Positive
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup: Share = 0.1
    """The share of the run over which the rate rises."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    clip: Positive = 1.0
    """The largest gradient norm."""
    pass_tokens: Annotated[int, Field(ge=1)] = 2048
    """A step with more tokens is split into passes, which leaves its gradient the same."""
    evaluations: Annotated[int, Field(ge=1)] = 4
    """How often the dev split is scored, the end included."""
    patience: Annotated[int, Field(ge=1)] = 3
    """Stop after this many scores in a row that improve neither the metric nor the loss."""
    keep: Literal["best", "last"] = "best"
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 30


def parse_duration(value: str | float) -> float:
    """Seconds, from a number or from text such as `90s`, `5 min` or `1h30m`."""
    part = r"(\d+(?:\.\d+)?) ?(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?)(?![a-z]) ?"
    text = str(value).strip().lower()
    text += "s" if text.replace(".", "", 1).isdigit() else ""
    if re.fullmatch(f"(?:{part}){{1,4}}", text):
        seconds = sum(float(number) * SECONDS[unit[0]] for number, unit in re.findall(part, text))
        if seconds > 0:
            return seconds
    raise InputError(f"--time is {value!r}. Give a duration such as 90s, 5m or 1h30m.")
