"""Takes a run that has diverged or collapsed back to its last good checkpoint, and on with other batches and noise."""

from collections import Counter

import numpy as np

from ..config.changes import at, steered
from ..config.recipes import with_values
from ..config.schema import Config
from ..distributed.ranks import Ranks
from ..errors import TigerError
from ..runs.rewinding import abandoned_folder, rewind
from ..runs.run import Run


class Setback(Exception):
    """Training has gone wrong since the last checkpoint. All the ranks raise it at the same step."""


def noise_spread(images: list[np.ndarray], per_prompt: int) -> float:
    """How much a pixel varies among the images of one caption, on average."""
    return float(np.std(np.reshape(images, (-1, per_prompt, *images[0].shape)), axis=1, dtype=np.float32).mean())


def has_collapsed(spread: float, peak: float) -> bool:
    """Whether a generator has lost nearly all of the `peak` spread of its checkpoints, in steps of 1 in 255.

    A fixed limit would not do: a healthy run starts at about 4, and dips below 1 in its first steps.
    """
    return spread < min(1.0, max(0.1, peak / 20))


class Rescuer:
    def __init__(self, run: Run, ranks: Ranks) -> None:
        self.run, self.ranks, self.tries = run, ranks, Counter[int]()

    def rescued(self, config: Config, setback: Setback) -> Config:
        """Records the rescue as a change of `train.reseed`, and returns the config with it. All ranks call it."""
        run, most = self.run, config.train.rescues
        step = self.ranks.gather(run.latest_step() if self.ranks.rank == 0 else None)[0] or 0
        if self.tries[step] >= most:
            tried = f" So it went in each of {most + 1} tries from step {step}." if most else ""
            raise TigerError(
                f"{setback}{tried} The checkpoints are from before that. Resume with lower learning rates, such as "
                "--train.lr_g, or go further back with `tiger branch`."
            )
        self.tries[step] += 1
        config = steered(with_values(config, {"train.reseed": config.train.reseed + 1}), at(config, step), step)
        if self.ranks.rank == 0:
            folder = abandoned_folder(run).removeprefix(f"{run.root}/")
            rewind(run, other_course=True)
            run.write_config(config)
            run.note(
                f"{setback} The run goes back to step {step}, and on with other batches and noise "
                f"(try {self.tries[step]} of {most}). What it leaves behind is in {folder}."
            )
        return config
