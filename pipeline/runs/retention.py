"""Which of a run's checkpoints are kept."""

from itertools import pairwise

from .. import storage
from ..config.sections import Checkpoints
from .checkpoint import MARKER, remove_checkpoint
from .run import Run
from .scores import Series, all_series


def thinned(steps: list[int]) -> set[int]:
    """The first of the steps, and about two for each doubling of the distance from the last.

    A step stays if it is the first in its bucket. Buckets widen with age and lie within each other, so what is removed
    now would not have been wanted later.
    """

    def width(step: int) -> int:
        return 2 ** max(0, (steps[-1] - step).bit_length() - 2)

    return {*steps[:1], *(step for before, step in pairwise(steps) if before // width(step) != step // width(step))}


def prune(run: Run, settings: Checkpoints, scored: dict[int, Series] | None = None) -> None:
    """Keeps the last few, a thinning history, the best under each protocol, any that is being scored, and links.

    `scored` remembers the scores from one call to the next.
    """
    steps = [step for step in run.numbers("checkpoints") if not storage.is_link(run.checkpoint_path(step))]
    whole = [step for step in steps if run.has_checkpoint(step)]
    if not settings.keep or len(whole) <= settings.keep:
        return
    needed = _needed(run, scored) | (thinned(whole) if settings.history else set())
    for step in steps:
        if step >= whole[-settings.keep] or step in needed:
            continue
        # We withdraw the checkpoint and then look for claims; an evaluator claims it and then looks for the
        # checkpoint. Whatever the timing, at least one sees the other.
        marker = f"{run.checkpoint_path(step)}/{MARKER}"
        record = storage.read(marker) if step in whole else None
        storage.remove(marker)
        if record and step in _needed(run, scored):
            storage.write(marker, record)
        else:
            remove_checkpoint(run.checkpoint_path(step))


def _needed(run: Run, scored: dict[int, Series] | None) -> set[int]:
    steps = set(run.numbers("scoring"))  # before the scores, since a claim goes only after its score has come
    return steps | {series.best for series in all_series(run, scored)}
