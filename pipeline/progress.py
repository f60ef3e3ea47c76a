"""A progress bar on standard error: live in a terminal, and a line now and then in a log."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from tqdm import tqdm

LOG_SECONDS = 10


class Progress:
    def __init__(self, title: str, unit: str, total: int, done: int = 0, quiet: bool = False) -> None:
        self.quiet = quiet
        self.title, self.unit, self.total, self.start = title, unit, total, done
        self.live, self.began, self.shown = sys.stderr.isatty(), time.monotonic(), -float(LOG_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.live and self.shown >= 0:
            print(file=sys.stderr)

    def show(self, done: int, rate: float | None = None, note: str = "") -> None:
        """`rate`, in units a second, gives the time left. By default it is the mean so far."""
        elapsed = time.monotonic() - self.began
        if not self.quiet and (self.live or done == self.total or elapsed - self.shown >= LOG_SECONDS):
            line = tqdm.format_meter(
                done,
                self.total,
                elapsed,
                prefix=self.title,
                unit=self.unit,
                rate=rate,
                postfix=note,
                initial=self.start,
            )
            print(f"\r{line}\x1b[K" if self.live else f"{line}\n", end="", file=sys.stderr, flush=True)
            self.shown = elapsed


@contextmanager
def repeating(work: Callable[[], None], seconds: float, patience: float) -> Iterator[None]:
    """Calls `work` on a thread during the block, and once more at its end, for which it waits at most `patience`."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            work()
        work()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(patience)
