"""The two training jobs. Each checks all that it can before it writes or starts anything."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from .. import plugins
from ..config.changes import describe, with_rescues
from ..config.recipes import stored_config
from ..config.schema import Config
from ..data import overlap, sharding
from ..data.mixture import Mix
from ..data.options import Options
from ..data.shards import Shards
from ..data.sources.rows import Source
from ..distributed import cluster
from ..distributed.launcher import check_world, join_world, launched_rank
from ..distributed.stopping import stopping_on_term
from ..errors import Stopped
from ..runs.claiming import claimed
from ..runs.logs import logged, reason
from ..runs.overview import score_lines
from ..runs.reporting import showing_progress
from ..runs.resuming import Given, portable, portable_shards, portable_share, stored_input, stored_shards, stored_share
from ..runs.run import Run
from ..runs.scores import all_series
from .devices import check_gpu
from .preflight import Inputs, Preflight, checked_shards, open_shards, source_digest

if TYPE_CHECKING:
    from ..distributed.ranks import Ranks

log = logging.getLogger(__name__)
GRID_PROMPTS = 12


def train(config: Config, data: str | Mix | None, folder: str, given: Given | None = None) -> None:
    """In this process, as one rank of a launcher, or on Ray with `parallel.workers`. `data` defaults to the run's."""
    run, rank = Run(folder), launched_rank()
    data = data or stored_shards(run, "--data")
    if rank:  # rank 0 checks, claims and reports for all; if it refuses, the launcher ends the others
        check_world(config)
        check_gpu(config, run)
        _train_as_other_rank(config, open_shards(data, run), run)
        return
    job = Preflight(config, run, Inputs(data), on_ray=rank is None and (config.parallel.workers or 1) > 1)
    job.check()
    assert job.shards
    with _claimed(run, config, given, {"command": "train", **portable_shards(run, data)}, job.on_ray):
        _train(config, job.shards, run, config.tracking.prompts, job.on_ray)
    log.info("Done. The newest samples are in %s", run.grid_path(config.train.steps))


def pretrain(
    config: Config,
    source: str | None,
    eval_source: str | None,
    folder: str,
    options: Options,
    eval_split: str | None = None,
    given: Given | None = None,
) -> None:
    """Shards, trains and scores on Ray. With nothing to score on and one worker, it trains in this process.

    A run that is resumed has its own shards and held-out images, unless others are named.
    """
    run = Run(folder)
    resumes = not source or run.latest_step() is not None
    if not source and not eval_source and (share := stored_share(run)):
        source, options = share
    if (
        resumes
        and not (eval_source or options.hold_out)
        and (eval_source := stored_input(run, "eval_source", "--eval_source"))
    ):
        eval_split = eval_split or run.inputs()["eval_split"] or None
    on_ray = bool(eval_source or options.hold_out) or (config.parallel.workers or 1) > 1
    data = None if source else stored_shards(run, "--source")
    mix, path = (data, None) if isinstance(data, Mix) else (None, source or data)
    job = Preflight(config, run, Inputs(mix, path, options, eval_source, eval_split), on_ray)
    job.check()
    shards, reference = job.shards, job.reference
    inputs = {"command": "pretrain", **portable_shards(run, data or (shards.root if shards else f"{run.root}/shards"))}
    inputs |= portable_share(run, source, options) if source and options.hold_out else {}
    inputs |= {"source": source_digest(source, options)} if source else {}
    inputs |= {"eval_source": portable(run, eval_source), "eval_split": eval_split or ""} if eval_source else {}
    captioned = (row.captions[0] for row in (reference.rows() if reference else ()) if row.captions)
    prompts = config.tracking.prompts or list(islice(captioned, GRID_PROMPTS))
    with _claimed(run, config, given, inputs, on_ray), ExitStack() as stack:
        if reference:
            stack.enter_context(_scoring(config, reference, run))
        if job.sharding:
            sharding.shard(job.sharding, retry=False)
            shards = checked_shards(config, run, job.sharding.out)
        assert shards
        _train(config, shards, run, prompts, on_ray)
    for series in all_series(run):
        log.info("%s", "\n".join(score_lines(series)))
    log.info("Done. The newest samples are in %s", run.grid_path(config.train.steps))


@contextmanager
def _scoring(config: Config, reference: Source, run: Run) -> Iterator[None]:
    """Raises now what would otherwise be raised after training has begun."""
    from ..evaluate.pool import working
    from ..evaluate.scorer import Scorer
    from ..evaluate.watch import watching

    log.info("Loading the scoring networks and the reference images.")
    with working(config, on_ray=True) as pool:
        scorer = Scorer(config, reference, pool, run.cache)
        scorer.check()
        with watching(scorer, run, config.train.steps):  # it reads the reference beside sharding and training
            yield


@contextmanager
def _claimed(run: Run, config: Config, given: Given | None, inputs: dict[str, str], on_ray: bool) -> Iterator[None]:
    from ..tracking.following import tracked

    with claimed(run, config, given or {}, inputs, tracked), logged(run.root, None if on_ray else 0):
        log.debug("Code: %s", run.facts()["code"])
        yield


def _train(config: Config, shards: Shards, run: Run, prompts: Sequence[str], on_ray: bool) -> None:
    overlap.record(shards, run.root)
    start = run.latest_step() or 0
    if start == config.train.steps and launched_rank() is None:  # a launcher's other ranks wait to be met
        log.info("%s has reached step %d already. Raise train.steps to go on.", run.root, start)
        return
    log.info("Training from step %d on %s samples, with %s.", start, f"{shards.distinct:,}", config.parallel.backend)
    for change in config.changes:
        if change.step >= start:
            log.info("After step %d, %s.", change.step, describe(change))
    prompts = prompts or [sample.captions[0] for sample in shards.some(GRID_PROMPTS)]
    with showing_progress(run, config, start):
        (_train_on_ray if on_ray else _train_here)(config, shards, run, prompts)
    if (step := run.latest_step()) != config.train.steps:
        raise Stopped(f"Stopped as asked. The same command goes on from step {step}.")


def _train_here(config: Config, shards: Shards, run: Run, prompts: Sequence[str]) -> None:
    from ..train import loop

    ranks = join_world(config)
    log.info("Running on %s, in a world of %d.", ranks.device, ranks.size)
    with stopping_on_term():
        loop.train(config, shards, run, prompts, ranks)
    ranks.leave()


def _train_as_other_rank(config: Config, shards: Shards, run: Run) -> None:
    from ..train import loop

    ranks = join_world(config)  # which rank 0 joins once it has claimed the folder, so that this one may write there
    cluster.check_shared(run.marker)
    try:
        with logged(run.root, ranks.rank), stopping_on_term():
            loop.train(config, shards, run, (), ranks)
    except Exception as error:  # rank 0 would see only a broken connection, or be killed by the launcher
        run.end("FAILED", f"Rank {ranks.rank}: {reason(error)}")
        raise
    ranks.leave()


def _train_on_ray(config: Config, shards: Shards, run: Run, prompts: Sequence[str]) -> None:
    from .on_ray import train_on_ray

    with stopping_on_term():
        train_on_ray(partial(_ray_worker, plugins.allowed(), config, shards, run, prompts), config, run)


def _ray_worker(
    modules: set[str], config: Config, shards: Shards, run: Run, prompts: Sequence[str], ranks: "Ranks"
) -> None:
    from ..train import loop

    plugins.allow(modules)
    cluster.check_shared(run.marker)  # before a log is written where nobody would find it
    with logged(run.root, ranks.rank):
        check_gpu(config, run)  # Ray also counts GPUs that torch cannot use, and a node may be new since the job began
        config = with_rescues(config, stored_config(run.config_path))  # those of the workers before a restart
        loop.train(config, shards, run, prompts, ranks, restarted=True)
