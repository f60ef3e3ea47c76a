"""Follows a run, and scores its checkpoints as they appear."""

import time
from collections.abc import Iterator
from functools import cached_property
from itertools import count
from typing import Any

from .. import storage
from ..config import Config
from ..data.sources.rows import Source
from ..errors import Damaged
from ..run import Run
from ..train.checkpoint import Checkpoint
from .scorer import Scorer

POLL_SECONDS = 1.0


def watch(scorer: Scorer, run: Run, last_step: int) -> Iterator[dict[str, Any]]:
    """Scores the newest checkpoint first, and ends when training has ended and all are scored."""
    series = _series(run, scorer.protocol)
    damaged: set[int] = set()
    while True:
        ended = run.has_checkpoint(last_step) or run.facts()["status"] in ("FINISHED", "FAILED")
        scored = damaged.union(run.numbers(f"scores/{series}"))
        if waiting := [step for step in run.numbers("checkpoints") if step not in scored and run.has_checkpoint(step)]:
            step, claim = waiting[-1], f"{run.root}/scoring/{waiting[-1]:08d}.{series}"
            storage.write(claim, b"")  # keeps the trainer from removing the checkpoint
            try:
                if not run.has_checkpoint(step):
                    continue
                result = scorer.score(Checkpoint(run.checkpoint_path(step)))
                storage.write_json(run.score_path(series, step), {**result, "time": time.time()})
            except Damaged as error:
                run.note(f"Step {step} is not scored: {error}")
                damaged.add(step)
                continue
            finally:
                storage.remove(claim)
            yield result
        elif ended:
            return
        else:
            time.sleep(POLL_SECONDS)


def _series(run: Run, protocol: dict[str, Any]) -> int:
    """Each protocol has a numbered folder, and its own curves."""
    for series in count(1):
        path = f"{run.root}/scores/{series}/protocol.json"
        if not storage.is_file(path):
            storage.write_json(path, protocol)
        if storage.read_json(path) == protocol:
            break
    return series


class Evaluator:
    """The Ray actor. One that is restarted loads its networks again, and goes on from what is in the run."""

    def __init__(self, config: Config, source: Source, run: Run) -> None:
        self.config, self.source, self.run = config, source, run

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.config, self.source)

    def prepare(self) -> None:
        """Raises now what would otherwise be raised after training has begun."""
        self.scorer.protocol  # noqa: B018

    def follow(self) -> int:
        """Returns the number of the series that holds the scores."""
        for _ in watch(self.scorer, self.run, self.config.train.steps):
            pass
        return _series(self.run, self.scorer.protocol)


def start_evaluator(ray: Any, config: Config, source: Source, run: Run) -> Any:
    """Without `eval.gpus` it reserves nothing and shares a trainer's device: the trainers may hold all there is."""
    options: dict[str, Any] = {
        "num_cpus": 0,
        "num_gpus": config.eval.gpus,
        "max_restarts": 100,
        "max_task_retries": 100,
    }
    with_gpus = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
    if with_gpus and not config.eval.gpus:
        options["label_selector"] = {"ray.io/node-id": f"in({','.join(with_gpus)})"}
        options["runtime_env"] = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
    return ray.remote(**options)(Evaluator).remote(config, source, run)
