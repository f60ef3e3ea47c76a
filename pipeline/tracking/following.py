"""Keeps MLflow up to date during a job, from a thread."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ..config.schema import Config
from ..runs.run import Run
from .mirror import SYNC_SECONDS, Mirror

log = logging.getLogger(__name__)
PATIENCE_SECONDS = 120
QUIET_SECONDS = 10  # of waiting, before the user is told


@contextmanager
def tracked(run: Run, config: Config) -> Iterator[None]:
    """A job that ends well waits for MLflow as long as that makes progress. Any other may have to make way soon."""
    mirror, ended, finished = Mirror(run, config), threading.Event(), False

    def follow() -> None:
        while not ended.wait(SYNC_SECONDS):
            mirror.try_sync(polling=True)
        mirror.try_sync()

    (thread := threading.Thread(target=follow, daemon=True)).start()
    try:
        yield
        finished = True
    finally:
        ended.set()
        since = time.monotonic()
        thread.join(QUIET_SECONDS)
        if thread.is_alive():
            log.info("Waiting for MLflow to catch up.")
        while thread.is_alive() and time.monotonic() < max(since, mirror.progressed * finished) + PATIENCE_SECONDS:
            thread.join(0.1)
        if thread.is_alive():
            log.warning("MLflow is still behind. `tiger dashboard` sends the rest.")
