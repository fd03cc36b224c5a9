"""The metrics that several tasks share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plmforge.tasks.task import Floats, Metrics
from plmforge.text.windows import Ints

RANKING = "ndcg@10", "mrr@10", "recall@10"
CUTOFF = 10


def precision_and_recall(right: Floats, given: Floats, true: Floats) -> dict[str, Floats]:
    return {
        "f1": 2 * right / np.maximum(given + true, 1),
        "precision": right / np.maximum(given, 1),
        "recall": right / np.maximum(true, 1),
    }


def set_metrics(counts: NDArray[np.number]) -> Metrics:
    """From each label's right, given and true items, `[3, labels]`."""
    overall = {name: float(value) for name, value in precision_and_recall(*counts.sum(1)).items()}
    each = precision_and_recall(*counts)["f1"][counts[1:].any(0)]
    return {**overall, "macro_f1": float(each.mean()) if len(each) else 0.0}


def set_table(names: list[str], counts: NDArray[np.number]) -> dict[str, dict[str, float]]:
    columns = precision_and_recall(*counts)
    return {
        name: {key: float(column[index]) for key, column in columns.items()}
        | {"count": int(counts[2, index])}
        for index, name in enumerate(names)
        if counts[1:, index].any()
    }


def correlations(ours: Floats, true: Floats) -> Metrics:
    """Against a constant, both are 0."""
    from scipy.stats import rankdata

    def pearson(x: Floats, y: Floats) -> float:
        return float(np.corrcoef(x, y)[0, 1]) if np.ptp(x) and np.ptp(y) else 0.0

    return {"spearman": pearson(rankdata(ours), rankdata(true)), "pearson": pearson(ours, true)}


def ranks_within(queries: Ints, scores: Floats, gains: Floats) -> Ints:
    """From 0. In a tie the less relevant comes first, so that a constant earns nothing."""
    order, ranks = np.lexsort((gains, -scores, queries)), np.empty(len(queries), np.int64)
    ranks[order] = np.arange(len(order)) - np.searchsorted(queries[order], queries[order])
    return ranks


def ranking_metrics(queries: Ints, ranks: Ints, gains: Floats) -> Metrics:
    """Means over the queries that have a relevant document. Gains are linear, as in trec_eval."""
    if not (relevant := gains > 0).any():
        return dict.fromkeys(RANKING)
    queries = np.unique(queries[relevant], return_inverse=True)[1]
    ranks, gains = ranks[relevant], gains[relevant]

    def discounted(places: Ints) -> Floats:
        return np.bincount(queries, gains * (places < CUTOFF) / np.log2(places + 2))

    reciprocal = np.zeros(queries.max() + 1)
    np.maximum.at(reciprocal, queries, (ranks < CUTOFF) / (ranks + 1))
    ndcg = discounted(ranks) / discounted(ranks_within(queries, gains, gains))
    recall = np.bincount(queries, ranks < CUTOFF) / np.bincount(queries)
    return {n: float(v.mean()) for n, v in zip(RANKING, (ndcg, reciprocal, recall), strict=True)}


def best_cut(scores: Floats, worth: Floats) -> float:
    """The threshold from which to accept. `worth[n]` is that of taking the `n` best `scores`."""
    edges = np.r_[scores[0] + 1, scores, scores[-1] - 1]
    taken = int(np.where(edges[:-1] > edges[1:], worth, -np.inf).argmax())
    return float(edges[taken : taken + 2].mean())


def ratio_error(parts: Sequence[tuple[float, float]]) -> float:
    """The standard error of a mean loss, from the sum and the count of each independent part."""
    if len(parts) < 2:
        return 0.0
    sums, counts = np.array(parts).T
    gaps = sums - counts * sums.sum() / counts.sum()
    return float(gaps.std(ddof=1) / counts.mean() / len(parts) ** 0.5)


def wilson[Share: (float, Floats)](share: Share, count: Any, z: float) -> tuple[Share, Share]:
    """The ends of an interval for a share of `count` trials (Wilson 1927)."""
    spread = z * np.sqrt(share * (1 - share) / count + (z / (2 * count)) ** 2)
    middle, scale = share + z**2 / (2 * count), 1 + z**2 / count
    return (middle - spread) / scale, (middle + spread) / scale
