"""A loaded model, ready to answer."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import chain, islice, pairwise
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args, overload

import numpy as np

from plmforge.checkpoints.bundle import Bundle
from plmforge.checkpoints.model import ClassificationConfig
from plmforge.inference.engine import Engine, Vectors, encode_texts, encode_tokens, runs_on_graphs
from plmforge.inference.graph_engine import GraphEngine
from plmforge.nn.config import Pooling
from plmforge.nn.layout import Ints
from plmforge.support.cores import thread_count
from plmforge.support.errors import InputError, unknown
from plmforge.tasks.predictions import Prediction, Scores, decide, probabilities
from plmforge.text.columns import Columns
from plmforge.text.examples import given_texts
from plmforge.text.tables import Data
from plmforge.text.windows import Item, Text, Windows, in_chunks

if TYPE_CHECKING:
    from plmforge.inference.torch_engine import TorchEngine

Result = TypeVar("Result")

CHUNK_ROWS, CHUNK_CHARACTERS = 1024, 2**18


class Model:
    """Its methods take a list of texts, of pairs or of dicts, or a data frame."""

    def __init__(
        self,
        bundle: Bundle,
        device: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
    ) -> None:
        self.bundle, self.config = bundle, bundle.described.config
        self.report: dict[str, Any] = bundle.described.record
        """The settings and scores of the run that made it."""
        threads = thread_count(threads)
        on_graphs = runs_on_graphs(bundle, device, precision)
        # Vectors are stored and compared across machines, so they must not depend on this one.
        exact = "fp32" if precision == "auto" else precision
        if on_graphs:
            self._on_torch = cache(partial(_open_on_torch, bundle, "cpu", "fp32", threads))
            answering = bundle.precision if precision == "auto" else precision
            self._answering: Engine = GraphEngine(bundle, answering, threads, self._on_torch)
            self._embedding: Engine = GraphEngine(bundle, exact, threads, self._on_torch)
        else:
            wanted = precision if self.config.task else exact
            self._on_torch = cache(partial(_open_on_torch, bundle, device, wanted, threads))
            self._answering = self._embedding = self._on_torch()
        if bundle.fallback:
            larger = bundle.fallback.bundle
            own = "auto" if precision == "int8" and not larger.int8 else precision
            self._larger = Model(larger, "cpu" if on_graphs else device, own, threads)

    @property
    def on_torch(self) -> "TorchEngine":
        return self._on_torch()

    @property
    def task(self) -> ClassificationConfig:
        if self.config.task is None:
            raise InputError(
                f"{self.bundle.described.name} has no head that picks one label for a text. "
                "Give it one with `plmforge train DATA --model`, or use `embed`."
            )
        return self.config.task

    @property
    def labels(self) -> list[str]:
        return list(self.task.labels)

    @property
    def columns(self) -> Columns | None:
        return self.config.task.columns if self.config.task else None

    @property
    def fills_masks(self) -> bool:
        return self.config.network.words is not None

    def predict(self, texts: Data, *, top_k: int | None = None) -> list[Prediction]:
        """`{"label", "score"}` for each text. Both are `None` for an empty text.

        A masked-word model gives `{"filled", "masks"}`.
        """
        items = enumerate(given_texts(texts, self.columns))
        return [prediction for _, prediction in self.predict_stream(items, top_k)]

    def predict_stream(
        self, items: Iterable[tuple[Item, Text]], top_k: int | None
    ) -> Iterator[tuple[Item, Prediction]]:
        """Predict in order and in bounded memory. An item travels beside each text."""
        if top_k is not None and top_k < 1:
            raise InputError(f"--top-k is {top_k}. Give 1 or more.")
        if self.fills_masks:
            from plmforge.inference.fill_masks import fill_stream

            return fill_stream(self.bundle.described, self.on_torch, items, top_k)
        task = self.task
        nothing: Prediction = {"label": None, "score": None}

        def label(texts: list[Text]) -> list[Prediction]:
            return [
                prediction if any(text) else nothing | ({"top_k": []} if top_k else {})
                for text, prediction in zip(
                    texts, decide(self.scores(texts), task, top_k), strict=True
                )
            ]

        return _overlapped(label, items)

    def scores(self, texts: Sequence[Text]) -> Scores:
        """Calibrated probabilities, `[texts, classes]`."""
        return self.window_scores(self.bundle.described.tokenize(texts), np.arange(len(texts)))

    def window_scores(self, texts: Windows, rows: Ints) -> Scores:
        scores = probabilities(self.outputs(texts, rows)[1], self.task.temperature)
        fallback = self.bundle.fallback
        if fallback and len(unsure := np.flatnonzero(scores.max(1) < fallback.sureness)):
            scores[unsure] = self._larger.window_scores(texts, rows[unsure])
        return scores

    def outputs(self, texts: Windows, rows: Ints) -> tuple[Vectors, Vectors]:
        """The vectors that the head reads, and its logits."""
        most = self.config.network.pooling == "max"
        vectors = encode_texts(self._answering, texts, rows, "answer", most)
        return vectors, self._answering.head(vectors)

    @overload
    def embed(self, texts: Data, *, pooling: Pooling | None = None) -> Vectors: ...
    @overload
    def embed(self, texts: Data, *, pooling: Literal["none"]) -> list[Vectors]: ...
    def embed(self, texts: Data, *, pooling: Any = None) -> Vectors | list[Vectors]:
        """`[texts, width]`, or with `pooling="none"` one `[tokens, width]` for each text."""
        vectors = list(self.embed_stream(given_texts(texts, self.columns), pooling))
        if pooling == "none":
            return vectors
        return np.array(vectors, np.float32).reshape(-1, self.config.network.encoder.width)

    def embed_stream(self, texts: Iterable[Text], pooling: Any) -> Iterator[Vectors]:
        pooling = "first" if pooling == "cls" else pooling or self.config.network.pooling
        if pooling not in ("none", *get_args(Pooling)):
            raise unknown("pooling", pooling, [*get_args(Pooling), "none"])

        def embed(chunk: list[Text]) -> Iterable[Vectors]:
            windows, rows = self.bundle.described.tokenize(chunk), np.arange(len(chunk))
            if pooling == "none":
                return encode_tokens(self._embedding, windows)
            vectors = encode_texts(self._embedding, windows, rows, pooling, pooling == "max")
            if self.config.unit_vectors:
                vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
            return vectors

        return (vector for _, vector in _overlapped(embed, enumerate(texts)))


def _open_on_torch(bundle: Bundle, device: str, precision: str, threads: int) -> "TorchEngine":
    from plmforge.inference.torch_engine import TorchEngine
    from plmforge.support.hardware import set_up

    return TorchEngine(bundle, set_up(device, precision, threads))


def _overlapped(
    work: Callable[[list[Text]], Iterable[Result]], items: Iterable[tuple[Item, Text]]
) -> Iterator[tuple[Item, Result]]:
    """Two chunks are in hand at once, so one is read and tokenised while the other computes."""
    chunks = in_chunks(items, CHUNK_ROWS, CHUNK_CHARACTERS)
    opening = list(islice(chunks, 2))
    if len(opening) < 2:
        for beside, texts in opening:
            yield from zip(beside, work(texts), strict=True)
        return
    with ThreadPoolExecutor(2) as pool:
        started = ((beside, pool.submit(work, texts)) for beside, texts in chain(opening, chunks))
        for current, _ in pairwise(chain(started, [None])):
            assert current
            yield from zip(current[0], current[1].result(), strict=True)
