"""A thread that does what the event loop hands it, so that the loop never waits for the model."""

from collections import deque
from threading import Condition, Thread

from plmforge.server.metrics import Metrics


class Worker[Order]:
    def __init__(self, metrics: Metrics) -> None:
        self._waiting, self._changed, self._metrics = deque[Order](), Condition(), metrics
        self._open = True
        Thread(target=self._serve, daemon=True).start()

    def close(self) -> None:
        with self._changed:
            self._open = False
            self._changed.notify()

    def _add(self, order: Order) -> None:
        with self._changed:
            self._waiting.append(order)
            self._changed.notify()

    def _serve(self) -> None:
        while self._open:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or not self._open)
            self._work()

    def _work(self) -> None:
        """`_waiting` may be changed only under `_changed`."""
        raise NotImplementedError
