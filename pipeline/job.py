"""The two training jobs. Each checks all that it can before it writes or starts anything."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import islice
from typing import Any

from . import cluster, storage
from .chance import Purpose, generator
from .config import MIN_SIZE, Config
from .data import sharding
from .data.shards import Shards, is_sharded
from .data.sources import open_source
from .errors import TigerError
from .progress import Progress, repeating
from .run import LogFollower, Run

log = logging.getLogger(__name__)
GRID_PROMPTS = 12


def train(config: Config, data: str, folder: str) -> None:
    """In this process, or on Ray with `parallel.workers`."""
    run, shards = Run(folder), Shards(data)
    _check(config, run, shards.origin)
    _check_shards(config, run, shards)
    _check_names(config)
    on_ray = (config.parallel.workers or 1) > 1
    placement = _place(config) if on_ray else None
    with _claimed(run, config):
        _train(config, shards, run, config.tracking.prompts or _captions_of(shards), placement)
    log.info("Done. The newest samples are in %s", run.grid_path(config.train.steps))


def pretrain(
    config: Config, source: str, eval_source: str, folder: str, split: str | None = None, eval_split: str | None = None
) -> list[dict[str, Any]]:
    """Shards, trains and scores on Ray. Returns each checkpoint's result, oldest first."""
    run = Run(folder)
    run.check(config)
    shards = work = None
    if is_sharded(storage.resolve(source)):
        shards = Shards(source)
        _check(config, run, shards.origin)
        _check_shards(config, run, shards)
    else:
        work = sharding.plan(open_source(source, split), f"{run.root}/shards", config.model.size, MIN_SIZE)
        _check(config, run, work.origin)
    held_out = open_source(eval_source, eval_split, held_out=True, flag="--eval_split")
    captioned = (row.captions[0] for row in held_out.rows() if row.captions)
    prompts = config.tracking.prompts or list(islice(captioned, GRID_PROMPTS))
    _check_names(config, config.eval.dino.name, config.eval.clip.name)
    placement = _place(config)
    from .evaluate.watch import start_evaluator

    with _claimed(run, config):
        evaluator = start_evaluator(cluster.connect(), config, held_out, run)
        log.info("Loading the scoring networks and the reference pictures.")
        cluster.get(evaluator.prepare.remote())
        if work:
            sharding.shard(work)
            shards = Shards(work.out)
            _check_shards(config, run, shards)
        assert shards
        scoring = evaluator.follow.remote()
        scoring.future().add_done_callback(_warn_if_failed)
        _train(config, shards, run, prompts, placement)
        log.info("Training is done. Waiting for the last scores.")
        series = cluster.get(scoring)
    results = [storage.read_json(run.score_path(series, step)) for step in run.numbers(f"scores/{series}")]
    for result in results:
        scores = "  ".join(f"{name} {value:.4g}" for name, value in result["scores"].items())
        log.info("step %7d  %s", result["protocol"]["step"], scores)
    return results


def _check(config: Config, run: Run, origin: str) -> None:
    cluster.check_lasting(run.root)
    config.train.check_world_size(config.parallel.workers or 1)
    run.check(config, origin=origin)


def _check_shards(config: Config, run: Run, shards: Shards) -> None:
    if shards.picture_size < config.model.size:
        raise TigerError(
            f"{shards.root} holds pictures of {shards.picture_size} px, too small to teach {config.model.size} px. "
            f"Shard again with --size {config.model.size}, or lower model.size."
        )
    shards.check_files()
    run.check(config, fingerprint=shards.fingerprint)


def _check_names(config: Config, *others: str) -> None:
    from .pretrained import check_name

    for name in (*(tower.name for tower in config.used_towers.values()), *others):
        check_name(name)


def _place(config: Config) -> Any:
    cluster.connect()
    from .train.on_ray import place

    return place(config)


def _claimed(run: Run, config: Config) -> AbstractContextManager[None]:
    from .tracking import tracked

    return run.claimed(config, tracked)


def _captions_of(shards: Shards) -> list[str]:
    numbers = generator(0, Purpose.PROMPTS).choice(shards.samples, min(GRID_PROMPTS, shards.samples), replace=False)
    return [sample.captions[0] for sample in shards.read(numbers).values()]


def _train(config: Config, shards: Shards, run: Run, prompts: Sequence[str], placement: Any) -> None:
    from .train import loop
    from .train.ranks import Ranks, best_device

    start = latest.step if (latest := run.latest()) else 0
    if start == config.train.steps:
        log.info("%s has reached step %d already. Raise train.steps to go on.", run.root, start)
        return
    where = f"{placement.workers} {'GPU' if placement.gpu else 'CPU'} worker(s)" if placement else best_device()
    log.info("Training from step %d on %s samples, on %s.", start, f"{shards.samples:,}", where)
    work = partial(loop.train, config, shards, run, prompts)
    with _progress(run, config, start):
        if placement:
            from .train.on_ray import train_on_ray

            train_on_ray(work, run, placement)
        else:
            work(Ranks(best_device()))


@contextmanager
def _progress(run: Run, config: Config, start: int) -> Iterator[None]:
    follower = LogFollower(run)
    follower.new_records()

    def show() -> None:
        for record in follower.new_records()[-1:]:
            speed = record["speed/pictures_per_second"]
            note = f"{speed:,.0f} pictures/s, d {record['loss/d']:.2f}, g {record['loss/g']:.2f}"
            bar.show(record["step"], speed / config.train.batch_size, note)

    with Progress("Training", "step", config.train.steps, start) as bar, repeating(show, 1, 10):
        yield


def _warn_if_failed(scoring: Any) -> None:
    if error := scoring.exception():
        log.warning("Scoring has stopped, and training goes on: %s", getattr(error, "cause", error))
