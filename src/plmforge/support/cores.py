"""How many threads to compute on."""

import os

import joblib

from plmforge.support.errors import InputError


def thread_count(asked: int | None) -> int:
    """By default, the physical cores, within a container's quota and `OMP_NUM_THREADS`."""
    if asked is None:
        limit = os.environ.get("OMP_NUM_THREADS", "")
        asked = joblib.cpu_count(only_physical_cores=True)
        asked = min(asked, int(limit) or asked) if limit.isdecimal() else asked
    if not 1 <= asked <= 1024:
        raise InputError(f"--threads is {asked}. Give a number from 1 to 1024.")
    os.environ.setdefault("RAYON_NUM_THREADS", str(asked))
    return asked
