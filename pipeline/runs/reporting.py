"""Shows the user what the workers write into a run, wherever they are."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from ..config.schema import Config
from ..progress import Progress, repeating
from .run import LogFollower, Run

log = logging.getLogger(__name__)


@contextmanager
def showing_progress(run: Run, config: Config, start: int) -> Iterator[None]:
    follower = LogFollower(run)
    follower.new_records()

    def show() -> None:
        with suppress(OSError):  # the workers will meet the same trouble, and report it
            for record in follower.new_records():
                if record["step"] <= start:  # the log is read again from the top when it has been rewound
                    continue
                if skipped := record["skipped_steps"]:
                    log.warning(
                        "Skipped %d step(s) up to step %d: the gradient was not finite.", skipped, record["step"]
                    )
                speed = record["speed/pictures_per_second"]
                losses = "".join(f", {net} {record[f'loss/{net}']:.2f}" for net in "dg" if f"loss/{net}" in record)
                bar.show(record["step"], speed / record["settings/batch_size"], f"{speed:,.1f} images/s{losses}")

    with Progress("Training", "step", config.train.steps, start) as bar, repeating(show, 1, 10):
        yield


def showing_notes(run: Run) -> AbstractContextManager[None]:
    seen = set(run.numbers("notes"))

    def show() -> None:
        with suppress(OSError):
            for number in run.numbers("notes"):
                if number not in seen:
                    log.warning("%s", run.read_note(number))
                    seen.add(number)

    return repeating(show, 2, 10)
