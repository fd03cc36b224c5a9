"""Notes and progress, on stderr. The `plmforge` logger's level silences both."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import partial

LOG_EVERY_SECONDS = 20


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: a live progress bar swaps the stream to keep notes above itself.
        print(record.getMessage(), file=sys.stderr, flush=True)


log = logging.getLogger("plmforge")
log.addHandler(_Stderr())
log.setLevel(log.level or logging.INFO)
log.propagate = False

Said = list[tuple[int, str]]
_said = ContextVar[Said | None]("said", default=None)


def _say(level: int, message: str) -> None:
    if (said := _said.get()) is not None:
        said.append((level, message))
    log.log(level, message)


note, warn = partial(_say, logging.INFO), partial(_say, logging.WARNING)


@contextmanager
def remembering() -> Iterator[Said]:
    """Gathers notes and warnings, whatever the logger's level."""
    with _said.set(said := Said()):
        yield said


@contextmanager
def quiet() -> Iterator[None]:
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with _said.set(None):
            yield
    finally:
        log.setLevel(level)


@contextmanager
def progress(title: str) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the share done, and shows it with the time left."""
    if not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)):
        yield _ProgressLines(title)
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=1)
        yield lambda done: bar.update(task, completed=done)


class _ProgressLines:
    """Progress for a log file: an occasional line in place of a bar."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.shown_at = time.monotonic()
        self.shown: float | None = None

    def __call__(self, done: float) -> None:
        now = time.monotonic()
        if self.shown is None:
            self.shown_at, self.shown = now, done
        elif now - self.shown_at >= LOG_EVERY_SECONDS and done > self.shown:
            left = (1 - done) * (now - self.shown_at) / (done - self.shown)
            log.info(f"{self.title}: {done:.0%}, {timedelta(seconds=round(left))} left")
            self.shown_at, self.shown = now, done
