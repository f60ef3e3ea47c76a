"""Follows a run, and scores its checkpoints as they appear."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .. import storage
from ..errors import Damaged
from ..inference.sampler import NotFinite
from ..runs.checkpoint import Checkpoint
from ..runs.logs import INTERRUPTED
from ..runs.run import Run
from ..runs.scores import Series, begin_series
from .scorer import Scorer

log = logging.getLogger(__name__)
POLL_SECONDS = 1.0


def watch(
    scorer: Scorer, run: Run, last_step: int, stop: threading.Event | None = None, share: float = 1.0
) -> Iterator[dict[str, Any]]:
    """Scores the newest checkpoint first, on the lighter protocol, and ends when training has and all are scored.

    Its last work is to score the last and the best checkpoint in full. Until training ends, it rests after each piece
    of work, so as to be busy for at most `share` of the time.
    """
    began, light = time.monotonic(), scorer.lighter()
    series, full = begin_series(run, light.protocol, scorer.protocol)
    rested = began + (time.monotonic() - began) / share  # reading the reference was work too
    damaged: set[int] = set()
    listed: dict[tuple[int, int | None], set[int]] = {}  # the scored steps, by series and attempt
    training = True

    def unscored(number: int, steps: list[int]) -> list[int]:
        """A long run has many scores, so they are listed again only for a step that is not known to have one."""
        scored = listed.setdefault((number, facts.get("attempt")), set())
        if set(steps) - scored - damaged:
            scored.update(run.numbers(f"scores/{number}"))
        return [step for step in steps if step not in scored and step not in damaged and run.has_checkpoint(step)]

    while not (stop and stop.is_set()):
        facts = run.facts()
        interrupted = facts["status"] == "KILLED" and facts.get("reason") == INTERRUPTED
        ended = run.has_checkpoint(last_step) or facts["status"] in ("FINISHED", "FAILED") or interrupted
        began = time.monotonic()
        if (ended or began >= rested) and (waiting := unscored(series, run.numbers("checkpoints"))):
            chosen, number, marks = light, series, {}
        elif not ended:
            before, training = training, run.state() == "RUNNING"
            if before and not training:  # a scheduler may requeue it
                log.info("No job is training %s. Waiting for it to be resumed; Ctrl-C ends this.", run.root)
            time.sleep(POLL_SECONDS)
            continue
        elif waiting := unscored(full, _finalists(Series.read(run, series))):
            chosen, number, marks = scorer, full, {"final": True}
        else:
            return
        step, claim = waiting[-1], f"{run.root}/scoring/{waiting[-1]:08d}.{number}"
        storage.write(claim, b"")  # keeps the trainer from removing the checkpoint
        try:
            if not run.has_checkpoint(step):
                continue
            result = chosen.score(checkpoint := Checkpoint(run.checkpoint_path(step)))
            if step == last_step:  # when training no longer shares the device
                result["cost"] = chosen.cost(checkpoint)
            if run.facts().get("attempt") != facts.get("attempt"):  # the run was taken back, and this step may be gone
                continue
            storage.write_json(run.score_path(number, step), {**result, **marks, "time": time.time()})
        except (Damaged, NotFinite) as error:
            run.note(f"Step {step} is not scored: {error}")
            damaged.add(step)
            continue
        finally:
            storage.remove(claim)
        rested = began + (time.monotonic() - began) / share
        yield result


def _finalists(series: Series) -> list[int]:
    return [series.best, max(series.results)] if series.results else []


@contextmanager
def watching(scorer: Scorer, run: Run, last_step: int) -> Iterator[None]:
    """Scores on a thread during the block, which never waits for it. If the block ends well, it waits for the rest."""
    failed, faults = threading.Event(), []
    scorer.quiet, share = True, scorer.settings.time_share if scorer.pool.shares_gpu else 1.0

    def follow() -> None:
        try:
            for _ in watch(scorer, run, last_step, failed, share):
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
