"""Watches over one rank from a thread: for a wish to stop, and for a step that never ends."""

import faulthandler
import logging
import os
import socket
import threading
import time
from contextlib import ExitStack, suppress
from typing import Self

from ..distributed.ranks import Ranks
from ..distributed.stopping import stop_is_wanted
from ..progress import repeating
from ..runs.logs import flush_logs
from ..runs.run import Run

log = logging.getLogger(__name__)


class Watchdog:
    def __init__(self, run: Run, ranks: Ranks, timeout: float, restarted: bool) -> None:
        """A rank that is `restarted` when it fails, as on Ray, does not end the job by hanging."""
        self.run, self.ranks, self.timeout, self.restarted = run, ranks, timeout, restarted
        self.step, self.stepped, self.asked = 0, time.monotonic(), False
        self._threads = ExitStack()

    def __enter__(self) -> Self:
        self._threads.enter_context(repeating(self._check_time, 1, patience=0))
        if self.ranks.rank == 0:
            self._threads.enter_context(repeating(self._check_files, 1, patience=0))
        return self

    def __exit__(self, *_: object) -> None:
        self.stepped = time.monotonic()
        self._threads.close()

    def should_stop(self, step: int) -> bool:
        """Call it after each step. All the ranks get the same answer."""
        self.step, self.stepped = step, time.monotonic()
        return self.ranks.any(self.asked or stop_is_wanted())

    def _check_files(self) -> None:
        with suppress(OSError):
            self.asked = self.run.stop_is_asked()

    def _check_time(self) -> None:
        if time.monotonic() - self.stepped < self.timeout:
            return
        message = (
            f"Rank {self.ranks.rank} on {socket.gethostname()} has finished no step for {self.timeout:g} s "
            f"({f'its last was {self.step}' if self.step else 'it has not begun'}), so it gives up: it, or a rank that "
            "it waits for, hangs. The same command resumes. If steps really take so long, raise parallel.timeout."
        )
        log.error("%s", message)
        faulthandler.dump_traceback(2)
        note = threading.Thread(target=self._report, args=[message], daemon=True)  # storage may be what hangs
        note.start()
        note.join(10)
        os._exit(1)  # the main thread is inside a call that nothing can interrupt

    def _report(self, message: str) -> None:
        self.run.note(message)
        if not self.restarted:
            self.run.end("FAILED", message)
        flush_logs()
