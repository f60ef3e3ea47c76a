"""One job at a time in a run's folder, on any storage: a claim that its holder keeps rewriting."""

import json
import logging
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from .. import storage
from ..errors import TigerError
from ..progress import repeating

log = logging.getLogger(__name__)
NAME = ".claim"
BEAT_SECONDS = 2.0
DEAD_SECONDS = 30.0  # of silence, timed by the job that waits, so that nodes' clocks need not agree


@contextmanager
def leased(folder: str) -> Iterator[None]:
    path = f"{folder}/{NAME}"
    since = max(time.time_ns(), _wait_for_the_dead(path, folder) + 1)
    me = {"since": since, "host": socket.gethostname(), "processes": _process_space(), "pid": os.getpid()}

    def ours() -> bool:
        """Only a later claim counts: on S3, a dead job's last upload can still land."""
        return json.loads(_read(path) or "{}").get("since", since) <= since

    def renew() -> None:
        storage.write_json(path, {**me, "time": time.time()})

    def beat() -> None:
        with suppress(OSError):  # the job's own writes will meet the same trouble, and report it
            if not ours():
                print(f"tiger: Another job has taken {folder} over, so this one ends.", file=sys.stderr, flush=True)
                os._exit(1)
            renew()

    renew()
    try:
        with repeating(beat, BEAT_SECONDS, patience=BEAT_SECONDS):
            yield
    finally:
        with suppress(OSError):
            if ours():
                storage.remove(path)


def _process_space() -> str:
    """Equal where process ids mean the same."""
    namespace = "/proc/self/ns/pid"
    return f"{socket.gethostname()} {psutil.boot_time()} {os.path.exists(namespace) and os.readlink(namespace)}"


def _read(path: str) -> bytes | None:
    with suppress(FileNotFoundError):
        return storage.read(path)
    return None


def _wait_for_the_dead(path: str, folder: str) -> int:
    """Returns when the last claim, if any, was made."""
    if not (seen := _read(path)):
        return 0
    holder = json.loads(seen)
    if holder["processes"] == _process_space() and not psutil.pid_exists(holder["pid"]):
        return holder["since"]
    log.info("%s was claimed on %s. Waiting up to %d s to see if that job lives.", folder, holder["host"], DEAD_SECONDS)
    deadline = time.monotonic() + DEAD_SECONDS
    while time.monotonic() < deadline and (now := _read(path)):
        if now != seen:
            raise TigerError(
                f"Another job is using {folder} (process {holder['pid']} on {holder['host']}). "
                "End it first, or name a new folder."
            )
        time.sleep(BEAT_SECONDS / 4)
    return holder["since"]
