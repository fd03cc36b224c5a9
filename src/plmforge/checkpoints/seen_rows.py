"""Which texts a model was trained on, kept as salted hashes."""

import secrets
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from plmforge.checkpoints.model import Checkpoint
from plmforge.text.duplicates import row_hashes
from plmforge.text.windows import Text

if TYPE_CHECKING:
    from torch import Tensor

INCOMPLETE = "incomplete"
"""Marks a memory that begins after the model's first training."""


def was_trained_on(private: Mapping[str, Any], texts: Sequence[Text]) -> NDArray[np.bool_]:
    if "salt" not in private:
        return np.zeros(len(texts), bool)
    return np.isin(row_hashes(texts, bytes(private["salt"].tolist())), private["trained_rows"])


def remember_rows(
    base: Checkpoint, trained: Sequence[Text], dev: Sequence[Text]
) -> dict[str, Tensor]:
    """Add a run's rows to those that its base model had already used."""
    import torch

    salt = base.private.get("salt", torch.tensor(list(secrets.token_bytes(16)), dtype=torch.uint8))
    private = {"salt": salt} | {k: t for k, t in base.private.items() if k == INCOMPLETE}
    for name, texts in ("trained_rows", trained), ("dev_rows", dev):
        hashes = row_hashes(texts, salt.numpy().tobytes())
        private[name] = torch.from_numpy(np.union1d(hashes, base.private.get(name, hashes)))
    return private
