"""The model behind the routes: what it can answer, and the work that its requests share."""

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from starlette.requests import ClientDisconnect, Request

from plmforge.inference.engine import Vectors
from plmforge.inference.generation.writer import Writer
from plmforge.inference.model import Model
from plmforge.server.batches import Batcher, Work
from plmforge.server.errors import Refusal
from plmforge.server.limits import LONGEST_TEXT, Limits, characters, check_lengths
from plmforge.server.metrics import Metrics
from plmforge.server.writing import Piece, SharedWriter
from plmforge.tasks.embedding import unit_length
from plmforge.tasks.prompts import Prompt
from plmforge.text.windows import Text

Cut = Literal["left", "right"] | None
SCORED = "classification", "multilabel", "regression", "rerank", "embedding"


@dataclass(frozen=True)
class Outputs:
    """A row of calibrated outputs for each text. For a sentence encoder, a pair's cosine."""

    model: Model

    def __call__(self, texts: list[Text]) -> Any:
        outputs, encoded = self.model.answer(texts)
        if self.model.task.config.outputs:
            return outputs
        return np.array([[p["score"]] for p in self.model.task.predictions(outputs, encoded, None)])


@dataclass(frozen=True)
class Predictions:
    model: Model
    top_k: int | None

    def __call__(self, texts: list[Text]) -> list[Any]:
        return [found for _, found in self.model.predict_stream(enumerate(texts), self.top_k)]


@dataclass(frozen=True)
class Pooled:
    """Each text's vector, and its tokens."""

    model: Model

    def __call__(self, texts: list[Text]) -> list[tuple[Vectors, int]]:
        windows = self.model.bundle.described.tokenize(texts)
        vectors = self.model.pooled(windows, self.model.config.vector_pooling)
        return list(zip(vectors, windows.sizes.tolist(), strict=True))


def served_task(model: Model) -> str:
    """A task's kind, or `generation`, `masks`, `several`, or `encoder` for a bare one."""
    config = model.config
    if config.generation or model.fills_masks:
        return "generation" if config.generation else "masks"
    if config.tasks:
        return "several" if model.tasks else "encoder"
    return model.task.config.kind if config.task or config.sentence_encoder else "encoder"


class Service:
    def __init__(self, model: Model, name: str, limits: Limits) -> None:
        self.model, self.name, self.limits, self.task = model, name, limits, served_task(model)
        self.metrics = Metrics()
        self.models: dict[Cut, Model] = {
            None: model,
            "left": model.cutting(start=True),
            "right": model.cutting(start=False),
        }
        self._warm_up()
        self._batcher = Batcher(self.metrics)
        self._writing = (
            SharedWriter(model.writer, self.metrics) if model.config.generation else None
        )

    def _warm_up(self) -> None:
        """So that a broken model fails now, and the first client waits no longer than others."""
        if self.task == "generation":
            self.model.generate([""], max_new_tokens=1)
        elif self.task in ("embedding", "encoder"):
            Pooled(self.model)([("a",)])
        else:
            text = ("[MASK]", "a", "a")[: len(self.sides)]
            Predictions(self.model, None)([text])

    def close(self) -> None:
        self._batcher.close()
        if self._writing:
            self._writing.close()

    @cached_property
    def sides(self) -> list[str]:
        """The names of the texts that make up one input."""
        if self.task in ("generation", "masks", "encoder"):
            return ["text"]
        columns, kind = self.model.reads
        named = {
            "qa": ["question", "context"],
            "choice": ["context", "question", "choices"],
            "rerank": ["query", "document"],
            "embedding": ["text", "other text"],
        }
        if kind not in named and columns and columns.pair:
            return [", ".join(columns.text), columns.pair]
        return named.get(kind, ["text"])

    def run(self, work: Work, texts: Sequence[Text], cut: Cut) -> Awaitable[list[Any]]:
        if cut:  # Far more than a window is left.
            most = LONGEST_TEXT // 2
            kept = slice(-most, None) if cut == "left" else slice(most)
            counted = cut == "left" and self.task in ("ner", "qa", "several")
            texts = texts if counted else [tuple(side[kept] for side in text) for text in texts]
        check_lengths(texts)
        self.limits.check_size(sum(map(characters, texts)))
        return self._batcher.submit(work, texts)

    async def embed(
        self, texts: Sequence[Text], cut: Cut, dimensions: int | None, *, normalize: bool
    ) -> tuple[Vectors, int]:
        """The vectors, and the tokens read."""
        if (dimensions or 0) > (width := self.model.config.network.encoder.width):
            raise Refusal(422, f"dimensions is {dimensions}, and the vectors have {width}.")
        vectors, sizes = zip(*await self.run(Pooled(self.models[cut]), texts, cut), strict=True)
        kept = np.stack(vectors)[:, :dimensions]
        return np.ascontiguousarray(unit_length(kept) if normalize else kept, "<f4"), sum(sizes)

    @property
    def writing(self) -> SharedWriter:
        if not self._writing:
            raise Refusal(424, f"{self.name} does not generate text.")
        return self._writing

    async def sources(self, writer: Writer, prompts: Sequence[Prompt]) -> list[list[int]]:
        return await asyncio.to_thread(writer.prompter.sources, prompts, 0)

    async def written(self, writer: Writer, sources: Sequence[list[int]]) -> list[Piece]:
        async with aclosing(self.writing.write(writer, sources, streams=False)) as pieces:
            return sorted([piece async for piece in pieces], key=lambda piece: piece.index)


async def while_connected[Result](request: Request, work: Awaitable[Result]) -> Result:
    """Work is dropped when its client leaves. With the body read, only that news can arrive."""
    doing, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    leaving.add_done_callback(lambda _: doing.cancel())
    try:
        return await doing
    except asyncio.CancelledError:
        if leaving.done():
            raise ClientDisconnect from None
        raise
    finally:
        leaving.cancel()
