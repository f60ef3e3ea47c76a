"""Follows a run, and scores its checkpoints as they appear."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .. import storage
from ..errors import Damaged
from ..run import Run
from ..scores import series_for
from ..train.checkpoint import Checkpoint
from .scorer import Scorer

log = logging.getLogger(__name__)
POLL_SECONDS = 1.0


def watch(scorer: Scorer, run: Run, last_step: int, stop: threading.Event | None = None) -> Iterator[dict[str, Any]]:
    """Scores the newest checkpoint first, and ends when training has ended and all are scored.

    With `stop` it runs beside training, and leaves the progress bar to that.
    """
    series = series_for(run, scorer.protocol)
    damaged: set[int] = set()
    while not (stop and stop.is_set()):
        ended = run.has_checkpoint(last_step) or run.facts()["status"] in ("FINISHED", "FAILED")
        scored = damaged.union(run.numbers(f"scores/{series}"))
        if waiting := [step for step in run.numbers("checkpoints") if step not in scored and run.has_checkpoint(step)]:
            step, claim = waiting[-1], f"{run.root}/scoring/{waiting[-1]:08d}.{series}"
            storage.write(claim, b"")  # keeps the trainer from removing the checkpoint
            try:
                if not run.has_checkpoint(step):
                    continue
                result = scorer.score(checkpoint := Checkpoint(run.checkpoint_path(step)), quiet=stop is not None)
                if step == last_step:  # when training no longer shares the device
                    result["cost"] = scorer.cost(checkpoint)
                storage.write_json(run.score_path(series, step), {**result, "time": time.time()})
            except Damaged as error:
                run.note(f"Step {step} is not scored: {error}")
                damaged.add(step)
                continue
            finally:
                storage.remove(claim)
            yield result
        elif ended:
            return
        else:
            time.sleep(POLL_SECONDS)


@contextmanager
def watching(scorer: Scorer, run: Run, last_step: int) -> Iterator[None]:
    """Scores on a thread during the block, which never waits for it. If the block ends well, it waits for the rest."""
    failed, faults = threading.Event(), []

    def follow() -> None:
        try:
            for _ in watch(scorer, run, last_step, failed):
                pass
        except Exception as error:
            faults.append(error)
            if not failed.is_set():
                run.note(f"Scoring has stopped, and training goes on: {error}")

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
        log.info("Training is done. Waiting for the last scores.")
        thread.join()
    finally:
        failed.set()
    if faults:
        raise faults[0]
