"""The training loop, the same for one process and for every rank of many."""

import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import torch

from .. import cluster
from ..config import Config
from ..data.loader import batches
from ..data.shards import Shards
from ..drawing import load_text
from ..errors import TigerError
from ..pretrained import Frozen, check_identity, load_frozen
from ..run import Run
from .backends.learner import Tensors
from .checkpoint import Checkpoint
from .guard import Guard
from .ranks import Ranks
from .recorder import Recorder
from .starting import check_start, first_state
from .step import Gan
from .step_check import checked_path

STREAK = 10  # skipped steps in a row that end a run
STEPS_AHEAD = 2  # that the host may have queued on the GPU


def train(config: Config, shards: Shards, run: Run, prompts: Sequence[str], ranks: Ranks) -> None:
    """Trains from the run's newest checkpoint to `train.steps`, or until it is asked to stop, and saves."""
    cluster.check_shared(run.marker)
    with Guard(run, ranks, config.parallel.timeout) as guard:
        # Rank 0 chooses: on a network disk, the others may not yet see what it sees.
        latest = ranks.gather(run.latest() if ranks.rank == 0 else None)[0]
        if len(set(ranks.gather(shards.fingerprint))) > 1:  # as when more links were fetched while they started
            raise TigerError(f"The ranks see different samples in {shards.root}. Run the same command again.")
        with ranks.one_per_node_first():
            frozen, state = _frozen_and_state(config, latest)
        start, steps = latest.step if latest else 0, config.train.steps
        path, fallback = checked_path(config, frozen, ranks)
        if fallback and ranks.rank == 0:
            run.note(fallback)
        gan = Gan(config, frozen, ranks, state, path)
        del state
        loader = batches(shards, config, start, ranks.rank, ranks.size, ranks.device, frozen.text.tokenize)

        log = latest.log() if latest and ranks.rank == 0 else b""
        with Recorder(run, config, shards, frozen, prompts, log, ranks, path) as recorder:
            if not latest:
                recorder.checkpoint(gan.state(), 0)
            meter, due = Meter(config.train.batch_size, ranks), False
            for step in range(start + 1, steps + 1):
                asked = time.perf_counter()
                batch = next(loader)
                meter.waited += time.perf_counter() - asked
                meter.add(gan.step(batch, step))
                ending = guard.should_stop(step) or step == steps
                due = due or ending or step % config.checkpoint.every == 0
                if due or step % config.train.log_every == 0:
                    recorder.log(meter.read(step))
                    _check_streak(streak := int(meter.streak), step, limit=2 if step == steps else STREAK)
                    # Weights that are giving NaN may never recover, so a checkpoint waits for a good step.
                    if due and (not streak or step == steps):
                        recorder.checkpoint(gan.state(), step)
                        due = False
                if ending:
                    break
        ranks.any()  # a launcher ends all the ranks when one exits, so none leaves before the checkpoint is whole


def _frozen_and_state(config: Config, latest: Checkpoint | None) -> tuple[Frozen, dict[str, Tensors] | None]:
    """What the run goes on from, or what it is fine-tuned from. Towers that those weights knew must be the same."""
    start = latest or (check_start(config) if config.train.start_from else None)
    if not start:
        return load_frozen(config), None
    frozen = load_frozen(config, load_text(start) if "text" in start.record["sha256"] else None)
    state = latest.state() if latest else first_state(start, config)
    for name, recorded in start.record["towers"].items():
        if name == "clip.text" or "heads" in state:
            check_identity(frozen.identities[name], recorded)
    return frozen, state


def _check_streak(streak: int, step: int, limit: int) -> None:
    if streak >= limit:
        raise TigerError(
            f"Training diverged: the {streak} steps up to step {step} had gradients that are not finite. "
            "The checkpoints are from before that. Start a new run with lower train.lr_g and train.lr_d."
        )


class Meter:
    """Sums metrics on the device, so that only a logged step waits for it. Skipped steps are counted apart."""

    def __init__(self, batch_size: int, ranks: Ranks) -> None:
        self.batch_size, self.ranks = batch_size, ranks
        self.streak = torch.zeros((), device=ranks.device)
        self.names: list[str] = []
        self.total = torch.zeros(())
        self.queued: deque[torch.cuda.Event] = deque()
        self._restart()

    def _restart(self) -> None:
        self.began, self.steps, self.waited = time.perf_counter(), 0, 0.0

    def add(self, metrics: Tensors) -> None:
        taken = metrics["grad_norm/g"].isfinite()
        values = torch.stack([*metrics.values(), torch.ones_like(self.streak)]).where(taken, 0)
        self.total = values + self.total if self.steps else values
        self.names, self.streak = [*metrics, "taken"], (self.streak + 1) * ~taken
        self.steps += 1
        if taken.is_cuda:  # or the host would drain the loader into pinned memory, and then seem to wait for data
            self.queued.append(torch.cuda.current_stream().record_event())
            if len(self.queued) > STEPS_AHEAD:
                self.queued.popleft().synchronize()

    def _gpu_use(self) -> dict[str, float]:
        if (device := self.ranks.device).type != "cuda":
            return {}
        # Reserved, since what a CUDA graph uses as it replays does not count as allocated.
        use = {"gpu/peak_gigabytes": torch.cuda.max_memory_reserved(device) / 1e9}
        torch.cuda.reset_peak_memory_stats(device)  # or what cuDNN took to try its algorithms would stand for ever
        with suppress(Exception):  # the driver does not tell it everywhere, as under MIG
            use["gpu/busy"] = torch.cuda.utilization(device) / 100
        return use

    def read(self, step: int) -> dict[str, float]:
        sums = dict(zip(self.names, self.ranks.mean(self.total), strict=True))
        taken, seconds = round(sums.pop("taken")), time.perf_counter() - self.began
        record = {
            "step": step,
            "time": time.time(),
            **{name: total / taken for name, total in sums.items() if taken},
            "skipped_steps": self.steps - taken,
            "speed/pictures_per_second": self.steps * self.batch_size / seconds,
            "speed/data_wait": self.waited / seconds,
            **self._gpu_use(),
        }
        self._restart()
        return record
