"""The training loop, the same for one process and for every rank of many."""

import math
import time
from collections.abc import Sequence

from .. import cluster
from ..config import Config
from ..data.loader import batches
from ..data.shards import Shards
from ..errors import TigerError
from ..pretrained import check_identity, load_frozen
from ..run import Run
from .learner import Tensors
from .ranks import Ranks
from .recorder import Recorder
from .step import Gan


def train(config: Config, shards: Shards, run: Run, prompts: Sequence[str], ranks: Ranks) -> None:
    """Trains from the run's newest checkpoint to `train.steps`. `prompts` are for the sample grids."""
    cluster.check_shared(run.marker)
    frozen, latest = load_frozen(config), run.latest()
    for name, recorded in latest.record["towers"].items() if latest else ():
        check_identity(frozen.identities[name], recorded)
    start, steps = latest.step if latest else 0, config.train.steps
    gan = Gan(config, frozen, ranks.device, latest.state() if latest else None)
    passes = config.train.passes(ranks.size)
    loader = batches(shards, config, start, ranks.rank, ranks.size, pin=ranks.device.type == "cuda")

    with Recorder(run, config, shards, frozen, prompts, start, writes=ranks.rank == 0) as recorder:
        if not latest:
            recorder.checkpoint(gan, 0)
        meter = Meter(config.train.batch_size)
        for step in range(start + 1, steps + 1):
            asked = time.perf_counter()
            batch = next(loader)
            meter.waited += time.perf_counter() - asked
            meter.add(gan.step(batch.to(ranks.device), step, passes))
            saving = step % config.checkpoint.every == 0 or step == steps
            if saving or step % config.train.log_every == 0:
                recorder.log(meter.read(step, ranks))
                meter = Meter(config.train.batch_size)
            if saving:
                recorder.checkpoint(gan, step)


class Meter:
    """Sums metrics on the device, so that only a logged step waits for it."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size, self.began, self.steps, self.waited = batch_size, time.perf_counter(), 0, 0.0
        self.sums: Tensors = {}

    def add(self, metrics: Tensors) -> None:
        self.sums = {name: self.sums.get(name, 0) + value for name, value in metrics.items()}
        self.steps += 1

    def read(self, step: int, ranks: Ranks) -> dict[str, float]:
        means = {name: total / self.steps for name, total in ranks.mean(self.sums).items()}
        if broken := [name for name, value in means.items() if not math.isfinite(value)]:
            raise TigerError(
                f"Training diverged: {broken[0]} is not finite at step {step}. The checkpoints before it are intact. "
                "Start a new run with lower train.lr_g and train.lr_d."
            )
        seconds = time.perf_counter() - self.began
        speed = {
            "speed/pictures_per_second": self.steps * self.batch_size / seconds,
            "speed/data_wait": self.waited / seconds,
        }
        return {"step": step, "time": time.time(), **means, **speed}
