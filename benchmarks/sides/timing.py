"""How every side of the inference benchmarks is timed: from texts in to labels out."""

import time
from collections.abc import Callable
from statistics import median

from benchmarks.sets import Row

Classify = Callable[[list], list[str]]

WARM_UP_ROWS, LATENCY_ROWS, LATENCY_SECONDS = 32, 100, 2


def texts_of(rows: list[Row]) -> list:
    return [(row["text"], row["text_pair"]) if "text_pair" in row else row["text"] for row in rows]


def throughput(classify: Classify, texts: list, seconds: float) -> tuple[list[str], float]:
    """The labels, and the texts a second of the fastest of as many passes as fit `seconds`."""
    classify(texts[:WARM_UP_ROWS])
    passes = []
    while sum(passes) < seconds:
        began = time.perf_counter()
        labels = classify(texts)
        passes.append(time.perf_counter() - began)
    return labels, len(texts) / min(passes)


def latency(classify: Classify, texts: list) -> float:
    """The median milliseconds for one text, on its second visit, so that shapes are compiled."""
    deadline, seen, waits = time.perf_counter() + LATENCY_SECONDS, [], []
    for text in texts[:LATENCY_ROWS]:
        if len(seen) < 5 or time.perf_counter() < deadline:
            classify([text])
            seen.append(text)
    for text in seen:
        began = time.perf_counter()
        classify([text])
        waits.append(time.perf_counter() - began)
    return 1000 * median(waits)
