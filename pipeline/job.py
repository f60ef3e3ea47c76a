"""The two training jobs. Each checks all that it can before it writes or starts anything."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice

from . import cluster
from .config import Config
from .data import sharding
from .data.options import Options
from .data.plan import plan
from .data.shards import Shards, is_sharded
from .data.sources.rows import Source
from .errors import Stopped, TigerError
from .evaluate.command import held_out
from .overview import score_lines
from .reporting import showing_notes, showing_progress
from .run import Run
from .scores import all_series, in_use
from .stopping import stopping_on_term
from .train.backends.zero_config import engine_config
from .train.launcher import check_world, join_world, launched_rank, launched_size
from .train.retention import set_aside_damaged
from .train.starting import check_start

log = logging.getLogger(__name__)
GRID_PROMPTS = 12


def train(config: Config, data: str, folder: str) -> None:
    """In this process, as one rank of a launcher, or on Ray with `parallel.workers`."""
    run, rank = Run(folder), launched_rank()
    shards = _open_shards(data, run)
    on_ray = rank is None and (config.parallel.workers or 1) > 1
    if not on_ray:
        check_world(config)
    if rank:  # rank 0 checks, claims and reports for all; if it refuses, the launcher ends the others
        _train_here(config, shards, run, ())
        return
    _check(config, run, shards.origin)
    _check_shards(config, run, shards)
    check_names(config)
    if on_ray:
        _check_cluster(config)
    with _claimed(run, config):
        _train(config, shards, run, config.tracking.prompts, on_ray)
    log.info("Done. The newest samples are in %s", run.grid_path(config.train.steps))


def pretrain(
    config: Config, source: str, eval_source: str | None, folder: str, options: Options, eval_split: str | None = None
) -> None:
    """Shards, trains and scores on Ray. With nothing to score on and one worker, it trains in this process."""
    run = Run(folder)
    shards = work = None
    if eval_source:
        config.check_retrieval()
    if is_sharded(source, options):
        shards = _open_shards(source, run)
        _check(config, run, shards.origin)
        _check_shards(config, run, shards)
    else:
        run.check(config)  # before the source is read, which can take a minute
        work = plan(source, f"{run.root}/shards", replace(options, size=config.model.size))
        _check(config, run, work.origin)
    reference = held_out(config, eval_source, eval_split, "--eval_split") if eval_source else None
    captioned = (row.captions[0] for row in (reference.rows() if reference else ()) if row.captions)
    prompts = config.tracking.prompts or list(islice(captioned, GRID_PROMPTS))
    check_names(config)
    if on_ray := bool(reference) or (config.parallel.workers or 1) > 1:
        _check_cluster(config)
    with _claimed(run, config), ExitStack() as stack:
        scoring = stack.enter_context(_scoring(config, reference, run)) if reference else nullcontext
        if work:
            sharding.shard(work, retry=False)
            shards = _open_shards(work.out, run)
            _check_shards(config, run, shards)
        assert shards
        with scoring():
            _train(config, shards, run, prompts, on_ray)
    if series := in_use(all_series(run)):
        log.info("%s", "\n".join(score_lines(series)))
    log.info("Done. The newest samples are in %s", run.grid_path(config.train.steps))


@contextmanager
def _scoring(config: Config, reference: Source, run: Run) -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """Raises now what would otherwise be raised after training has begun."""
    from .evaluate.pool import working
    from .evaluate.scorer import Scorer
    from .evaluate.watch import watching

    log.info("Loading the scoring networks and the reference pictures.")
    with working(config, on_ray=True) as pool:
        scorer = Scorer(config, reference, pool, run.cache)
        scorer.protocol  # noqa: B018
        yield partial(watching, scorer, run, config.train.steps)


def _open_shards(data: str, run: Run) -> Shards:
    """A run keeps to the samples that it began with, though more of a list's links may have been fetched since."""
    latest = run.latest()
    return Shards(data, as_of=latest.record["data"]["fingerprint"] if latest else None)


def _check(config: Config, run: Run, origin: str) -> None:
    cluster.check_lasting(run.root)
    config.train.check_world_size(size := config.parallel.workers or launched_size())
    if config.parallel.backend == "deepspeed":
        engine_config(config, size)
    run.check(config, origin=origin)
    if config.train.start_from and run.latest_step() is None:
        check_start(config)


def _check_shards(config: Config, run: Run, shards: Shards) -> None:
    if shards.picture_size < config.model.size:
        raise TigerError(
            f"{shards.root} holds pictures of {shards.picture_size} px, too small to teach {config.model.size} px. "
            f"Shard again with --size {config.model.size}, or lower model.size."
        )
    shards.check_files()
    run.check(config, fingerprint=shards.fingerprint)


def check_names(config: Config) -> None:
    from .pretrained import check_name

    for tower in config.used_towers.values():
        check_name(tower.name)


def _check_cluster(config: Config) -> None:
    cluster.connect()
    from .train.on_ray import place

    place(config)


@contextmanager
def _claimed(run: Run, config: Config) -> Iterator[None]:
    from .tracking import tracked

    with run.claimed(config, tracked), showing_notes(run):
        set_aside_damaged(run)
        yield


def _train(config: Config, shards: Shards, run: Run, prompts: Sequence[str], on_ray: bool) -> None:
    start = run.latest_step() or 0
    if start == config.train.steps and launched_rank() is None:  # a launcher's other ranks wait to be met
        log.info("%s has reached step %d already. Raise train.steps to go on.", run.root, start)
        return
    log.info("Training from step %d on %s samples, with %s.", start, f"{shards.samples:,}", config.parallel.backend)
    prompts = prompts or [sample.captions[0] for sample in shards.some(GRID_PROMPTS)]
    with showing_progress(run, config, start):
        (_train_on_ray if on_ray else _train_here)(config, shards, run, prompts)
    if (step := run.latest_step()) != config.train.steps:
        raise Stopped(f"Stopped as asked. The same command goes on from step {step}.")


def _train_here(config: Config, shards: Shards, run: Run, prompts: Sequence[str]) -> None:
    from .train import loop

    ranks = join_world(config)
    if ranks.rank == 0:
        log.info("Running on %s, in a world of %d.", ranks.device, ranks.size)
    with stopping_on_term():
        loop.train(config, shards, run, prompts, ranks)
    ranks.leave()


def _train_on_ray(config: Config, shards: Shards, run: Run, prompts: Sequence[str]) -> None:
    from .train import loop
    from .train.on_ray import train_on_ray

    with stopping_on_term():
        train_on_ray(partial(loop.train, config, shards, run, prompts), config, run)
