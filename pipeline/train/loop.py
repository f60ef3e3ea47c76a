"""The training loop, the same for one process and for every rank of many."""

import gc
import logging
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..config.changes import at, stretches
from ..config.schema import Config
from ..data.loader import batches
from ..data.shards import Shards
from ..distributed.backends.learner import Tensors
from ..distributed.ranks import Ranks
from ..errors import TigerError
from ..inference.sampler import load_text
from ..networks.pretrained import FrozenEncoders, check_identity, load_frozen
from ..runs.branching import parent_record
from ..runs.checkpoint import Checkpoint
from ..runs.run import Run
from .family import family_of
from .memory import explaining_memory
from .meter import Meter
from .recorder import Recorder
from .rescue import Rescuer, Setback
from .starting import check_start, first_state
from .trainer import Trainer
from .watchdog import Watchdog

log = logging.getLogger(__name__)
STREAK = 10  # skipped steps in a row at which a run has diverged


def train(
    config: Config, shards: Shards, run: Run, prompts: Sequence[str], ranks: Ranks, restarted: bool = False
) -> None:
    """Trains from the run's newest checkpoint to `train.steps`, or until it is asked to stop, and saves."""
    log.debug("Rank %d of %d runs on %s, on %s.", ranks.rank, ranks.size, ranks.device, socket.gethostname())
    with explaining_memory(config, ranks.size), Watchdog(run, ranks, config.parallel.timeout, restarted) as watchdog:
        config = ranks.gather(config)[0]  # the others may have read the run's files before rank 0 had written them
        if len(set(ranks.gather(shards.fingerprint))) > 1:  # as when more links were fetched while they started
            raise TigerError(f"The ranks see different samples in {shards.root}. Run the same command again.")
        job, rescuer = Job(shards, run, prompts, ranks, watchdog), Rescuer(run, ranks)
        while True:
            try:
                if job.train_stretch(config):
                    break
            except Setback as setback:
                config = rescuer.rescued(config, setback)
            job.release()
        ranks.barrier()  # a launcher ends all the ranks when one exits, so none leaves before the checkpoint is whole


@dataclass
class Job:
    shards: Shards
    run: Run
    prompts: Sequence[str]
    ranks: Ranks
    watchdog: Watchdog
    trainer: Trainer | None = None

    def release(self) -> None:
        """Frees the last stretch's networks and graphs, whose memory the next one needs."""
        if self.trainer:
            self.trainer.close()
        self.trainer = None
        torch.compiler.reset()
        gc.collect()

    def train_stretch(self, whole: Config) -> bool:
        """Trains from the newest checkpoint to the next recorded change, and returns whether the job is over.

        Each stretch starts from a checkpoint as a resumed job does, so a run that repeats a record equals the original.
        """
        run, ranks = self.run, self.ranks
        # Rank 0 chooses: on a network disk, the others may not yet see what it sees.
        latest, parent = ranks.gather(starting_point(whole, run) if ranks.rank == 0 else (None, None))[0]
        start = latest.step if latest else 0
        for coming in stretches(whole, start):
            coming.train.check_world_size(ranks.size)
        config = at(whole, start + 1)
        last = min([whole.train.steps, *(change.step for change in whole.changes if change.step > start)])
        with ranks.one_per_node_first():
            frozen, state = frozen_and_state(config, latest, parent)
        path, fallback = (family := family_of(config)).checked_path(config, frozen, ranks)
        if fallback and ranks.rank == 0:
            run.note(fallback)
        if parent and ranks.rank == 0:
            run.update(parent=parent_record(parent, "finetune"))
        self.trainer = trainer = family.trainer(config, frozen, ranks, state, path)
        if not latest:
            trainer.prepare(self.shards, state or {})
        del state
        loader = batches(self.shards, config, start, ranks.rank, ranks.size, ranks.device, frozen.text.tokenize)

        with (
            Recorder(run, config, self.shards, frozen, self.prompts, latest, ranks, path) as recorder,
        ):
            if not latest:
                recorder.checkpoint(trainer.state(), 0)
            meter, due, stopping = Meter(config.train.batch_size, ranks), False, False
            for step in range(start + 1, last + 1):
                asked = time.perf_counter()
                batch = next(loader)
                meter.waited += time.perf_counter() - asked
                meter.add(trainer.step(batch, step))
                stopping = self.watchdog.should_stop(step)
                due = due or stopping or step == last or step % config.checkpoint.every == 0
                if due or step % config.train.log_every == 0:
                    recorder.log(meter.read(step) | trainer.settings(step))
                    _check_streak(streak := int(meter.streak), step, limit=2 if step == last else STREAK)
                    # Weights that are giving NaN may never recover, so a checkpoint waits for a good step.
                    if due and (not streak or step == last):
                        recorder.checkpoint(trainer.state(), step)
                        due = False
                if stopping:
                    break
        return stopping or last == whole.train.steps


def starting_point(config: Config, run: Run) -> tuple[Checkpoint | None, Checkpoint | None]:
    """The run's newest checkpoint, or else the model that it is fine-tuned from."""
    latest = run.latest()
    return latest, check_start(config) if config.train.start_from and not latest else None


def frozen_and_state(
    config: Config, latest: Checkpoint | None, parent: Checkpoint | None
) -> tuple[FrozenEncoders, dict[str, Tensors] | None]:
    """Loads what the run goes on from, or is fine-tuned from. Towers that those weights knew must be the same."""
    if not (start := latest or parent):
        return load_frozen(config), None
    text = load_text(start) if "text" in start.record["sha256"] else None
    frozen = load_frozen(config, text, latest.record["towers"] if latest else None)
    state = latest.state() if latest else first_state(start, config, frozen.text.dim)
    for name, recorded in start.record["towers"].items():
        if name == "clip.text" or "heads" in state or (latest and name in frozen.identities):
            check_identity(frozen.identities[name], recorded)
    return frozen, state


def _check_streak(streak: int, step: int, limit: int) -> None:
    if streak >= limit:
        raise Setback(f"Training diverged: the {streak} steps up to step {step} had gradients that are not finite.")
