"""What has happened to a run: its jobs, its changes and its notes."""

import time
from collections.abc import Iterator
from typing import Any

from ..config.changes import describe
from ..config.schema import Config

STATES = {
    "SCHEDULED": "Not started",
    "RUNNING": "Running",
    "FINISHED": "Finished",
    "KILLED": "Stopped",
    "FAILED": "Failed",
    "SILENT": "Went silent",
}


def when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))


def timeline(facts: dict[str, Any], config: Config, notes: dict[int, str]) -> list[str]:
    """One line for each event, oldest first, and then the changes of settings by step."""
    events = [*_jobs(facts.get("jobs", [])), *((number / 1e9, text) for number, text in notes.items())]
    lines = [f"{when(seconds)}  {' '.join(text.split())}" for seconds, text in sorted(events, key=lambda e: e[0])]
    if parent := facts.get("parent"):
        lines.insert(0, f"A {parent['kind']} of {parent['path']}, at its step {parent['step']:,}.")
    return lines + [f"After step {change.step:,}, {describe(change)}." for change in config.changes]


def _jobs(jobs: list[dict[str, Any]]) -> Iterator[tuple[float, str]]:
    for before, job in zip([None, *jobs], jobs, strict=False):
        if "began" in job:
            silent = ", after a job that went silent" if before and "ended" not in before else ""
            yield job["began"], "Started." if job["from"] is None else f"Resumed from step {job['from']:,}{silent}."
        if "ended" in job:
            saved = "no checkpoint" if job["to"] is None else f"a checkpoint at step {job['to']:,}"
            why = f" {job['reason'][:300]}" if job["status"] == "FAILED" else ""
            yield job["ended"], f"{STATES[job['status']]}, with {saved}.{why}"
