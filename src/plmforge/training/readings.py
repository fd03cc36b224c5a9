"""The numbers of each step. A GPU's are read a step late, so that it never waits for the host."""

from collections import deque
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor


class Readings:
    def __init__(self) -> None:
        self._queue: deque[tuple[dict[str, float], list[str], Tensor, torch.Event | None]] = deque()

    def add(self, known: dict[str, float], computed: Mapping[str, Tensor]) -> None:
        values, copied = torch.stack([value.float() for value in computed.values()]), None
        if values.is_cuda:
            stream = torch.cuda.current_stream(values.device)
            values, copied = values.to("cpu", non_blocking=True), stream.record_event()
        self._queue.append((known, list(computed), values, copied))

    def take(self, *, latest_too: bool) -> Iterator[dict[str, float]]:
        while self._queue and (latest_too or len(self._queue) > 1 or not self._queue[0][3]):
            known, names, values, copied = self._queue.popleft()
            if copied:
                copied.synchronize()
            yield known | dict(zip(names, values.tolist(), strict=True))
