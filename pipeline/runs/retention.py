"""Which of a run's checkpoints are kept, and which one it resumes from."""

from .. import storage
from ..errors import Damaged
from .checkpoint import MARKER, Checkpoint
from .run import Run
from .scores import all_series


def prune(run: Run, keep: int | None) -> None:
    """Keeps the last `keep`, the best under each protocol, and any that is being scored."""
    steps = run.numbers("checkpoints")
    whole = [step for step in steps if run.has_checkpoint(step)]
    if not keep or len(whole) <= keep:
        return
    needed = _needed(run)
    for step in steps:
        if step >= whole[-keep] or step in needed:
            continue
        # We withdraw the checkpoint and then look for claims; an evaluator claims it and then looks for the
        # checkpoint. Whatever the timing, at least one sees the other.
        marker = f"{run.checkpoint_path(step)}/{MARKER}"
        record = storage.read(marker) if step in whole else None
        storage.remove(marker)
        if record and step in _needed(run):
            storage.write(marker, record)
        else:
            storage.remove(run.checkpoint_path(step))


def _needed(run: Run) -> set[int]:
    steps = set(run.numbers("scoring"))  # before the scores, since a claim goes only after its score has come
    return steps | {series.best for series in all_series(run)}


def set_aside_damaged(run: Run) -> None:
    """Makes the newest checkpoint that passes its checksums the one to resume from."""
    damaged = []
    for step in filter(run.has_checkpoint, reversed(run.numbers("checkpoints"))):
        try:
            Checkpoint(run.checkpoint_path(step)).verify()
        except Damaged as error:
            damaged.append((step, error))
            continue
        for bad, fault in damaged:
            marker = f"{run.checkpoint_path(bad)}/{MARKER}"
            run.note(f"{fault.path} is missing or damaged, so the run goes on from step {step}.")
            storage.write(f"{marker}.damaged", storage.read(marker))
            storage.remove(marker)
        return
    if damaged:  # starting over would overwrite what might yet be rescued
        raise damaged[0][1]
