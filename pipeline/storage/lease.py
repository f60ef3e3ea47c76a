"""One job at a time in a run's folder, on any storage: a claim that its holder watches.

A job that finds a claim knocks, by adding to it, and a live holder answers by writing it anew. Otherwise the holder
writes it only now and then, since a versioned bucket keeps every write.
"""

import json
import logging
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from .. import storage
from ..errors import TigerError
from ..progress import repeating

log = logging.getLogger(__name__)
NAME = ".claim"
BEAT_SECONDS = 2.0  # between the holder's looks at its claim
RENEW_SECONDS = 120.0
DEAD_SECONDS = 30.0  # of silence, timed by the job that waits, so that nodes' clocks need not agree


@contextmanager
def leased(folder: str) -> Iterator[None]:
    path = f"{folder}/{NAME}"
    since = max(time.time_ns(), _wait_for_the_dead(path, folder) + 1)
    me = {"since": since, "host": socket.gethostname(), "processes": _process_space(), "pid": os.getpid()}

    written: dict[str, Any] = {}

    def ours(claim: dict[str, Any]) -> bool:
        """Only a later claim counts: on S3, a dead job's last upload can still land."""
        return claim.get("since", since) <= since

    def renew() -> None:
        written.update(me, time=time.time())
        storage.write_json(path, written)

    def beat() -> None:
        with suppress(OSError):  # the job's own writes will meet the same trouble, and report it
            if not ours(claim := _read(path)):
                print(f"tiger: Another job has taken {folder} over, so this one ends.", file=sys.stderr, flush=True)
                os._exit(1)
            if claim != written or time.time() - written["time"] > RENEW_SECONDS:
                renew()

    renew()
    try:
        with repeating(beat, BEAT_SECONDS, patience=BEAT_SECONDS):
            yield
    finally:
        with suppress(OSError):
            if ours(_read(path)):
                storage.remove(path)


def _process_space() -> str:
    """Equal where process ids mean the same."""
    namespace = "/proc/self/ns/pid"
    return f"{socket.gethostname()} {psutil.boot_time()} {os.path.exists(namespace) and os.readlink(namespace)}"


def _read(path: str) -> dict[str, Any]:
    with suppress(FileNotFoundError):
        return json.loads(storage.read(path) or "{}")
    return {}


def _has_exited(claim: dict[str, Any]) -> bool:
    return claim["processes"] == _process_space() and not psutil.pid_exists(claim["pid"])


def is_held(folder: str) -> bool:
    """Whether a job seems to live there. A dead one from another machine does so for a few minutes."""
    claim = _read(f"{folder}/{NAME}")
    return bool(claim) and not _has_exited(claim) and time.time() - claim["time"] < 3 * RENEW_SECONDS


def _wait_for_the_dead(path: str, folder: str) -> int:
    """Returns when the last claim, if any, was made."""
    if not (holder := _read(path)):
        return 0
    if _has_exited(holder):
        return holder["since"]
    log.info("%s was claimed on %s. Waiting up to %d s to see if that job lives.", folder, holder["host"], DEAD_SECONDS)
    storage.write_json(path, {**holder, "knock": time.time_ns()})
    deadline = time.monotonic() + DEAD_SECONDS
    while time.monotonic() < deadline and (now := _read(path)):
        if now.get("time") != holder.get("time"):
            raise TigerError(
                f"Another job is using {folder} (process {now['pid']} on {now['host']}). "
                "End it first, or name a new folder."
            )
        time.sleep(BEAT_SECONDS / 4)
    return holder["since"]
