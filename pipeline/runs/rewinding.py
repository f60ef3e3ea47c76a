"""Takes a run back to its newest whole checkpoint, so that nothing from later steps is taken for the new ones'."""

from .. import storage
from ..errors import Damaged
from ..storage import journal
from .checkpoint import MARKER, Checkpoint
from .history import History, history_until
from .run import Run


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
            run.note(f"{fault.path} is missing or damaged, so the run goes on from step {step}.")
            path = run.checkpoint_path(bad)
            moved = path if storage.is_link(path) else f"{path}/{MARKER}"  # what a link leads to is not ours to change
            storage.move(moved, f"{moved}.damaged")
        return
    if damaged:  # starting over would overwrite what might yet be rescued
        raise damaged[0][1]


def abandoned_folder(run: Run) -> str:
    return f"{run.root}/abandoned/{run.facts().get('attempt', 0)}"


def rewind(run: Run, other_course: bool) -> None:
    """Moves the scores, grids and metrics from after the newest checkpoint to `abandoned/`, and begins a new attempt.

    Steps that are merely taken again need none of that, unless they were scored. On an `other_course` they do.
    """
    if not storage.is_file(run.marker):
        return
    latest = run.latest()
    last, kept = (latest.step, history_until(run, latest)) if latest else (-1, b"")
    scores = [
        run.score_path(n, step) for n in run.numbers("scores") for step in run.numbers(f"scores/{n}") if step > last
    ]
    grids = [run.grid_path(step) for step in run.numbers("samples") if step > last]
    lines = journal.read(run.metrics_path, len(kept))
    if not (scores or ((other_course or not latest) and (grids or lines))):
        return
    folder = abandoned_folder(run)
    storage.write(f"{folder}/metrics.jsonl", lines)
    for path in scores + grids:
        storage.move(path, folder + path.removeprefix(run.root))
    History(run, latest)
    run.update(attempt=run.facts().get("attempt", 0) + 1)  # last: the mirror then finds only what still holds
