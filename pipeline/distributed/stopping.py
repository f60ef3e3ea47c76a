"""Asks training to save and exit: on TERM, or when the file that `TIGER_STOP_FILE` names appears."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_signalled = threading.Event()


def stop_is_wanted() -> bool:
    return _signalled.is_set() or os.path.exists(os.environ.get("TIGER_STOP_FILE", ""))


@contextmanager
def stopping_on_term() -> Iterator[None]:
    """Only the main thread can handle signals. A job on another is stopped through `TIGER_STOP_FILE`."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda *_: _signalled.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
        _signalled.clear()
