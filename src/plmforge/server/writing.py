"""Lets requests share the passes of generation. A text joins the running batch as it arrives."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field

from plmforge.inference.generation.search import Attempt
from plmforge.inference.generation.writer import Writer
from plmforge.server.metrics import Metrics
from plmforge.server.worker import Worker

# Prompt tokens that may join in one pass. The texts in the batch wait while they are read.
JOINING_TOKENS = 1024


@dataclass(frozen=True)
class Piece:
    index: int
    text: str
    finish: str | None
    tokens: int
    """Written so far."""


@dataclass(eq=False)
class _Order:
    writer: Writer
    waiting: deque[tuple[int, list[int]]]
    streams: bool
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    pieces: asyncio.Queue[Piece | Exception] = field(default_factory=asyncio.Queue)
    dropped: bool = False

    def tell(self, news: Piece | Exception) -> None:
        if not self.dropped:
            self.loop.call_soon_threadsafe(self.pieces.put_nowait, news)


@dataclass(eq=False)
class _Text:
    order: _Order
    index: int
    attempt: Attempt
    shown: int = 0


class SharedWriter(Worker[_Order]):
    def __init__(self, writer: Writer, metrics: Metrics) -> None:
        self.writer, self._running = writer.asked({"num_beams": 1}), list[_Text]()
        self._next: _Text | None = None
        super().__init__(metrics)

    async def write(
        self, writer: Writer, sources: Sequence[list[int]], *, streams: bool
    ) -> AsyncGenerator[Piece]:
        """Each text in pieces, or in one. Closing it drops those that are not finished."""
        order, left = _Order(writer, deque(enumerate(sources)), streams), len(sources)
        self._add(order)
        try:
            while left:
                if isinstance(piece := await order.pieces.get(), Exception):
                    raise piece
                left -= bool(piece.finish)
                yield piece
        finally:
            order.dropped = True

    def _work(self) -> None:
        while self._waiting or self._next:
            try:
                for _ in self.writer.passes(self._arrivals):
                    self._metrics.batch.observe(len(self._running))
                    self._report()
            except Exception as error:
                for text in self._running:
                    text.order.tell(error)
            self._running = []

    def _arrivals(self) -> list[Attempt]:
        """As many as fit. One that does not is the first to join when others have left."""
        for text in self._running:
            if text.order.dropped:
                text.attempt.finish = "dropped"
        running = self._running = [text for text in self._running if not text.attempt.finish]
        new, joining = list[Attempt](), 0
        while joining < JOINING_TOKENS and (found := self._next_text()):
            attempts = [text.attempt for text in (*running, found)]
            longest = max(len(a.prompt) for a in attempts) + max(a.limit for a in attempts)
            if len(attempts) > self.writer.rows_that_fit(longest):
                break
            running.append(found)
            new.append(found.attempt)
            self._next, joining = None, joining + len(found.attempt.prompt)
        return new

    def _next_text(self) -> _Text | None:
        """Requests take turns, so one with many prompts does not keep the others out."""
        if self._next and self._next.order.dropped:
            self._next = None
        with self._changed:
            while not self._next and self._waiting:
                if not (order := self._waiting.popleft()).dropped:
                    index, source = order.waiting.popleft()
                    self._next = _Text(order, index, order.writer.attempt(source))
                    self._waiting += [order] * bool(order.waiting)
        return self._next

    def _report(self) -> None:
        for text in self._running:
            order, attempt = text.order, text.attempt
            if order.streams or attempt.finish:
                new = order.writer.settled(attempt)[text.shown :]
                text.shown += len(new)
                if new or attempt.finish:
                    order.tell(Piece(text.index, new, attempt.finish, len(attempt.tokens)))
