"""Runs a network's graphs on the CPU."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from threading import Lock

import numpy as np

from plmforge.checkpoints.bundle import Bundle
from plmforge.inference.engine import Engine, Vectors
from plmforge.inference.sessions import Session
from plmforge.nn.layout import Ints
from plmforge.tasks.batches import pack
from plmforge.text.windows import Windows

# A pass this small keeps its rows in a core's own cache.
PASS_TOKENS, FEWEST_PASS_TOKENS = 512, 32
UNEVENNESS = 1.15
# A graph holds all of a window's attention scores at once. torch does not.
LONGEST_WINDOW = 1024


class GraphEngine:
    def __init__(
        self, bundle: Bundle, precision: str, threads: int, for_long: Callable[[], Engine]
    ) -> None:
        self._bundle, self._precision, self._threads = bundle, precision, threads
        self._for_long = for_long
        self._sessions: dict[tuple[str, int], Session] = {}
        self._opening = Lock()
        self._computing = Lock()  # One call already fills the threads that it was given.

    def _session(self, purpose: str, threads: int) -> Session:
        with self._opening:
            if (purpose, threads) not in self._sessions:
                is_head = purpose.startswith("head")
                precision = "fp32" if is_head else self._precision
                graph, names = self._bundle.graph(purpose, precision)
                arrays = self._bundle.floats if is_head else self._bundle.arrays(precision)
                self._sessions[purpose, threads] = Session(
                    graph, {name: arrays[name] for name in names}, threads
                )
            return self._sessions[purpose, threads]

    def encode(self, texts: Windows, windows: Ints, purpose: str) -> list[Vectors]:
        lengths = texts.lengths[windows]
        if long := np.count_nonzero(lengths > LONGEST_WINDOW):
            rest = self.encode(texts, windows[long:], purpose) if long < len(windows) else []
            return [*self._for_long().encode(texts, windows[:long], purpose), *rest]
        # A thread for each pass never waits for another. With few passes, all share each one.
        streams = _streams(lengths, self._threads)
        session = self._session(purpose, 1 if streams else self._threads)

        def run(part: slice) -> Vectors:
            ids, layout = pack(texts, windows[part])
            return session(
                ids=ids,
                positions=layout.positions,
                sequences=layout.sequences,
                lengths=layout.lengths,
                **layout.features,
            )

        if not streams:
            with self._computing:
                return [run(part) for part in _passes(lengths, PASS_TOKENS)]
        with self._computing, ThreadPoolExecutor(self._threads) as pool:
            return list(pool.map(run, streams))

    def head(self, vectors: Vectors, name: str = "head") -> Vectors:
        return self._session(name, 1)(vectors=vectors)


def _streams(lengths: Ints, threads: int) -> list[slice] | None:
    """Passes that keep every thread busy until the end, if there are such."""
    ends, total = lengths.cumsum(), int(lengths.sum())
    if threads == 1 or total < 2 * FEWEST_PASS_TOKENS * threads:
        return None
    # A server's batch is best as one even pass for each thread, which reads the weights only once.
    cuts = np.searchsorted(ends - lengths / 2, total * np.arange(threads + 1) / threads).tolist()
    even = [slice(*pair) for pair in pairwise(cuts) if pair[0] < pair[1]]
    if all(
        lengths[part].sum() <= UNEVENNESS * total / threads
        and lengths[part.start] * (part.stop - part.start) <= 2 * PASS_TOKENS
        for part in even
    ):
        return even
    share = total // (4 * threads)
    suits = share >= max(FEWEST_PASS_TOKENS, lengths[0] // 2)
    return _passes(lengths, min(PASS_TOKENS, share)) if suits else None


def _passes(lengths: Ints, tokens: int) -> list[slice]:
    """Runs of falling `lengths` that fit `tokens` when attention pads them to their first."""
    passes, start = [], 0
    while start < len(lengths):
        passes.append(slice(start, start + max(1, tokens // int(lengths[start]))))
        start = passes[-1].stop
    return passes
