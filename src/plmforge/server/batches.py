"""Lets requests share the model's passes. No request waits for company."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from plmforge.server.limits import CHARACTERS_A_TEXT, characters
from plmforge.server.worker import Worker
from plmforge.text.windows import Text

Work = Callable[[list[Text]], Sequence[Any]]
"""Gives a result for each text. Requests with equal work share a call."""

# A batch is sized to take about this long, which bounds what a short request waits for a long one.
BATCH_SECONDS, FEWEST_CHARACTERS = 0.2, 4096


@dataclass(eq=False)
class _Order:
    work: Work
    texts: Sequence[Text]
    future: asyncio.Future[list[Any]]
    results: list[Any] = field(default_factory=list)
    error: Exception | None = None


class Batcher(Worker[_Order]):
    _budget: float = FEWEST_CHARACTERS

    def submit(self, work: Work, texts: Sequence[Text]) -> asyncio.Future[list[Any]]:
        """Cancelling the result drops the texts that are not yet begun."""
        self._add(order := _Order(work, texts, asyncio.get_running_loop().create_future()))
        return order.future

    def _work(self) -> None:
        with self._changed:
            batch, size = self._take()
        if not batch:
            return
        began = time.perf_counter()
        self._run(batch)
        fitting = size * BATCH_SECONDS / (time.perf_counter() - began)
        if size > self._budget / 2:
            self._budget = min(max(FEWEST_CHARACTERS, fitting), 2 * self._budget)
        self._hand_over(batch)

    def _take(self) -> tuple[dict[_Order, list[Text]], int]:
        """The oldest request's kind of work, with a text from each such request in turn."""
        self._waiting = deque(order for order in self._waiting if not order.future.cancelled())
        turns = deque(order for order in self._waiting if order.work == self._waiting[0].work)
        batch, size = dict[_Order, list[Text]](), 0
        while turns and size < self._budget:
            taken = batch.setdefault(order := turns.popleft(), [])
            taken.append(order.texts[len(order.results) + len(taken)])
            size += CHARACTERS_A_TEXT + characters(taken[-1])
            if len(order.results) + len(taken) < len(order.texts):
                turns.append(order)
        self._waiting = deque(order for order in self._waiting if order not in batch)
        return batch, size

    def _run(self, batch: dict[_Order, list[Text]]) -> None:
        first, texts = next(iter(batch)), [text for own in batch.values() for text in own]
        try:
            results = iter(first.work(texts))
        except Exception as error:
            if len(batch) == 1:
                first.error = error
                return
            for order, own in batch.items():  # One client's bad text must not fail the others.
                self._run({order: own})
            return
        self._metrics.batch.observe(len(texts))
        for order, own in batch.items():
            order.results += [next(results) for _ in own]

    def _hand_over(self, batch: dict[_Order, list[Text]]) -> None:
        done = {o: None for o in batch if o.error or len(o.results) == len(o.texts)}
        with self._changed:
            self._waiting.extend(order for order in batch if order not in done)
        if done and not (loop := next(iter(done)).future.get_loop()).is_closed():
            loop.call_soon_threadsafe(_finish, [*done])


def _finish(orders: list[_Order]) -> None:
    for order in orders:
        if order.future.cancelled():
            continue
        if order.error:
            order.future.set_exception(order.error)
        else:
            order.future.set_result(order.results)
