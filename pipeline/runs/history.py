"""A run's logged metrics.

`metrics.jsonl` has them all, and grows as the run goes. `history/STEP.jsonl` has those between a checkpoint and the
one before, is written once, and restores `metrics.jsonl` where that is not as the checkpoint remembers it.
"""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .. import storage
from ..storage import journal
from .checkpoint import Checkpoint
from .run import Run


def piece_path(run: Run, step: int) -> str:
    return f"{run.root}/history/{step:08d}.jsonl"


def history_until(run: Run, checkpoint: Checkpoint) -> bytes:
    """The lines that were logged up to the checkpoint. If both copies are damaged, the longer one's whole lines."""
    if not (known := checkpoint.record.get("history")):
        return checkpoint.log()
    found = journal.read(run.metrics_path)[: known["bytes"]]
    if hashlib.sha256(found).hexdigest() == known["sha256"]:
        return found
    with ThreadPoolExecutor(16) as pool:
        paths = [piece_path(run, step) for step in run.numbers("history") if step <= checkpoint.step]
        restored = b"".join(pool.map(storage.read, paths))
    longer = max(restored, found, key=len)
    return longer[: longer.rfind(b"\n") + 1]


class History:
    """Writes the metrics, from a checkpoint on. What was logged after that checkpoint is dropped."""

    def __init__(self, run: Run, latest: Checkpoint | None) -> None:
        self.run, so_far = run, history_until(run, latest) if latest else b""
        for step in run.numbers("history"):
            if not latest or step > latest.step:
                storage.remove(piece_path(run, step))
        if latest and "history" not in latest.record:  # format 1, whose checkpoints hold a copy each
            storage.write(piece_path(run, latest.step), so_far)
        self.journal = journal.Journal(run.metrics_path, so_far)
        self.digest, self.size, self.piece = hashlib.sha256(so_far), len(so_far), bytearray()

    def append(self, record: dict[str, float]) -> None:
        self.journal.append(line := json.dumps(record).encode() + b"\n")
        self.digest.update(line)
        self.size += len(line)
        self.piece += line

    def seal(self, step: int) -> dict[str, Any]:
        """Stores the lines since the last checkpoint, and returns what the one at `step` remembers of them all."""
        if self.piece:
            storage.write(piece_path(self.run, step), bytes(self.piece))
        self.piece = bytearray()
        return {"bytes": self.size, "sha256": self.digest.hexdigest()}
