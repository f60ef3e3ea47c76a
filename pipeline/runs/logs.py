"""The package's log messages: on standard error, and with time and rank in the run's `logs/` folder."""

import logging
import queue
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..errors import Stopped, TigerError
from ..progress import repeating
from ..storage.journal import Journal
from ..storage.secrets import redacted

log = logging.getLogger("tiger_gan")
INTERRUPTED = "Interrupted."
FLUSH_SECONDS = 2
PATIENCE_SECONDS = 60  # for the last lines: storage may be what has failed


class _Redacting(logging.Formatter):
    def converter(self, seconds: float | None) -> time.struct_time:
        return time.gmtime(seconds)

    def format(self, record: logging.LogRecord) -> str:
        return redacted(super().format(record))


def log_to_stderr() -> None:
    """Shows messages from INFO up. Those of the level DEBUG go to the run's log alone."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Redacting())
    handler.setLevel(logging.INFO)
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)


class _RunLog(logging.Handler):
    """Queues lines for another thread to write, so that training never waits for storage."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path, self.lines = path, queue.SimpleQueue[str]()
        self.unwritten, self.writing = b"", threading.Lock()
        self.journal: Journal | None = None

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.put(f"{self.format(record)}\n")

    def write(self, last: bool = False) -> None:
        with self.writing, suppress(OSError):  # the job's own writes will meet the same trouble, and report it
            while not self.lines.empty():
                self.unwritten += self.lines.get().encode(errors="replace")
            if self.unwritten:
                self.journal = self.journal or Journal(self.path)
                self.journal.append(self.unwritten)
                self.unwritten = b""
            if last and self.journal:
                self.journal.join()


def flush_logs() -> None:
    """Writes the queued lines now, for a process that is about to exit without unwinding."""
    for handler in log.handlers:
        if isinstance(handler, _RunLog):
            handler.write(last=True)


@contextmanager
def logged(root: str, rank: int | None) -> Iterator[None]:
    """Keeps this process's messages, and the traceback of a failure, in the run. A Ray job's driver has no rank."""
    who = "driver" if rank is None else f"rank{rank}"
    handler = _RunLog(f"{root}/logs/{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{who}-{uuid.uuid4().hex[:4]}.log")
    handler.setFormatter(_Redacting(f"%(asctime)s {who} %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ"))
    level = log.level
    log.setLevel(logging.DEBUG)
    log.addHandler(handler)
    try:
        with repeating(handler.write, FLUSH_SECONDS, patience=0):
            yield
    except BaseException as error:
        # Past the other handlers, since whoever catches the error shows it.
        asked = isinstance(error, Stopped | KeyboardInterrupt)
        trace = None if asked else (type(error), error, error.__traceback__)
        handler.handle(
            log.makeRecord(log.name, logging.INFO if asked else logging.ERROR, "", 0, reason(error), (), trace)
        )
        raise
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        (closing := threading.Thread(target=handler.write, args=[True], daemon=True)).start()
        closing.join(PATIENCE_SECONDS)


def reason(error: BaseException) -> str:
    """Why a job ended, as it is stored in `run.json`."""
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED
    return redacted(str(error) if isinstance(error, TigerError | Stopped) else f"{type(error).__name__}: {error}")
