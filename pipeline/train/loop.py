"""The training loop, the same for one process and for every rank of many."""

import logging
import socket
import time
from collections.abc import Sequence

from ..config.schema import Config
from ..data.loader import batches
from ..data.shards import Shards
from ..distributed.backends.learner import Tensors
from ..distributed.ranks import Ranks
from ..errors import TigerError
from ..inference.sampler import load_text
from ..networks.pretrained import FrozenEncoders, check_identity, load_frozen
from ..runs.checkpoint import Checkpoint
from ..runs.run import Run
from .family import family_of
from .memory import explaining_memory
from .meter import Meter
from .recorder import Recorder
from .starting import check_start, first_state
from .watchdog import Watchdog

log = logging.getLogger(__name__)
STREAK = 10  # skipped steps in a row that end a run


def train(
    config: Config, shards: Shards, run: Run, prompts: Sequence[str], ranks: Ranks, restarted: bool = False
) -> None:
    """Trains from the run's newest checkpoint to `train.steps`, or until it is asked to stop, and saves."""
    log.debug("Rank %d of %d runs on %s, on %s.", ranks.rank, ranks.size, ranks.device, socket.gethostname())
    with explaining_memory(config, ranks.size), Watchdog(run, ranks, config.parallel.timeout, restarted) as watchdog:
        # Rank 0 chooses: on a network disk, the others may not yet see what it sees.
        latest = ranks.gather(run.latest() if ranks.rank == 0 else None)[0]
        if len(set(ranks.gather(shards.fingerprint))) > 1:  # as when more links were fetched while they started
            raise TigerError(f"The ranks see different samples in {shards.root}. Run the same command again.")
        with ranks.one_per_node_first():
            frozen, state = frozen_and_state(config, latest)
        start, steps = latest.step if latest else 0, config.train.steps
        path, fallback = (family := family_of(config)).checked_path(config, frozen, ranks)
        if fallback and ranks.rank == 0:
            run.note(fallback)
        trainer = family.trainer(config, frozen, ranks, state, path)
        del state
        loader = batches(shards, config, start, ranks.rank, ranks.size, ranks.device, frozen.text.tokenize)

        history = latest.log() if latest and ranks.rank == 0 else b""
        with Recorder(run, config, shards, frozen, prompts, history, ranks, path) as recorder:
            if not latest:
                recorder.checkpoint(trainer.state(), 0)
            meter, due = Meter(config.train.batch_size, ranks), False
            for step in range(start + 1, steps + 1):
                asked = time.perf_counter()
                batch = next(loader)
                meter.waited += time.perf_counter() - asked
                meter.add(trainer.step(batch, step))
                ending = watchdog.should_stop(step) or step == steps
                due = due or ending or step % config.checkpoint.every == 0
                if due or step % config.train.log_every == 0:
                    recorder.log(meter.read(step))
                    _check_streak(streak := int(meter.streak), step, limit=2 if step == steps else STREAK)
                    # Weights that are giving NaN may never recover, so a checkpoint waits for a good step.
                    if due and (not streak or step == steps):
                        recorder.checkpoint(trainer.state(), step)
                        due = False
                if ending:
                    break
        ranks.barrier()  # a launcher ends all the ranks when one exits, so none leaves before the checkpoint is whole


def frozen_and_state(config: Config, latest: Checkpoint | None) -> tuple[FrozenEncoders, dict[str, Tensors] | None]:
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
