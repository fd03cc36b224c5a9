"""Holds out a dev split that shares no text, and no group, with the training rows."""

import numpy as np
from numpy.typing import NDArray

from plmforge.support.console import warn
from plmforge.support.errors import InputError
from plmforge.text.cells import label_key
from plmforge.text.duplicates import Ints, components, equal_links, near_links, plain_form
from plmforge.text.examples import Examples
from plmforge.text.times import time_order

MAX_DEV_ROWS = 5000

Mask = NDArray[np.bool_]


def dev_size(count: int) -> int:
    """A tenth of the rows, and up to a fifth of a small set, whose score would be too noisy."""
    return min(MAX_DEV_ROWS, max(count // 10, min(count // 5, 200), 1))


def find_groups(examples: Examples, classes: Ints) -> Ints:
    """Rows that must stay on one side of a split share a number."""
    count = len(examples.texts)
    links = [equal_links(map(plain_form, examples.texts))]
    if any(examples.groups):
        links.append(equal_links(map(label_key, examples.groups)))
    exact = components(count, links)
    near = components(count, [*links, *near_links(examples.texts)])
    if _rows_to_spare(near, classes) >= min(dev_size(count), _rows_to_spare(exact, classes)) / 2:
        return near
    warn(
        "Most texts are close variants of one another, so the split can keep only equal texts "
        "apart. The score may be too high: pass --dev with independent rows."
    )
    return exact


def _rows_to_spare(groups: Ints, classes: Ints) -> int:
    """The rows left when each class keeps its largest group for training."""
    size_rank = np.bincount(groups)[groups] * len(groups) + groups
    largest = np.zeros(classes.max() + 1, np.int64)
    np.maximum.at(largest, classes, size_rank)
    return int(np.count_nonzero(~np.isin(size_rank, largest)))


def hold_out(
    examples: Examples, classes: Ints, groups: Ints, seen: Mask, seed: int, least: int = 0
) -> Mask:
    """Mark the dev rows: `least` or more, if a quarter of the rows is as many.

    `seen` rows have already trained the model, so they cannot judge it.
    """
    size = max(dev_size(len(classes)), min(least, len(classes) // 4))
    allowed = ~np.isin(groups, groups[seen])
    if column := examples.columns.time:
        dev = _latest(time_order(examples.times, column), groups, allowed, size)
        if dev.mean() > 0.5:
            raise InputError(
                f"{examples.name}: most rows share the latest value of {column!r}, so holding them "
                "out leaves too few to train on. Use finer times, or --dev."
            )
    else:
        dev = _stratified(classes, groups, allowed, size, seed)
    if not dev.any():
        raise InputError(
            f"No rows of {examples.name} can be held out: it has too few distinct texts, groups "
            "or times that the model has not trained on. Add rows, or pass --dev."
        )
    return dev


def _latest(times: NDArray[np.float64], groups: Ints, allowed: Mask, size: int) -> Mask:
    """The groups that begin last."""
    begins = np.full(groups.max() + 1, np.inf)
    np.minimum.at(begins, groups, times)
    cutoff = np.sort(begins[groups])[-size]
    starts = begins[groups]
    later, tied = starts > cutoff, starts >= cutoff
    # Rows at the cutoff go together, to whichever side keeps the split nearer to its size.
    nearer = later.any() and later.sum() + tied.sum() > 2 * size
    return np.asarray((later if nearer else tied) & allowed)


def _stratified(classes: Ints, groups: Ints, allowed: Mask, size: int, seed: int) -> Mask:
    """Take groups at random while they bring the classes nearer to their shares."""
    left = np.bincount(classes)
    wanted = np.maximum(np.rint(left * size / len(classes)), left > 2)
    order = np.argsort(groups, kind="stable")
    edges = np.r_[0, np.cumsum(np.bincount(groups))]
    dev = np.zeros(len(classes), bool)
    smallest = None
    for group in np.random.default_rng(seed).permutation(np.unique(groups[allowed])):
        rows = order[edges[group] : edges[group + 1]]
        members, counts = np.unique(classes[rows], return_counts=True)
        if (left[members] <= counts).any():
            continue  # Each class keeps a row to train on.
        if smallest is None or len(rows) < len(smallest):
            smallest = rows
        if np.abs(wanted[members] - counts).sum() <= np.abs(wanted[members]).sum():
            dev[rows] = True
            wanted[members] -= counts
            left[members] -= counts
            if wanted.max() <= 0:
                break
    if not dev.any() and smallest is not None:
        dev[smallest] = True
    return dev
