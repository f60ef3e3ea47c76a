"""Hands the parts of an evaluation to workers: one in this process, or several on Ray."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .. import cluster
from ..config import Config
from ..errors import TigerError
from .worker import Worker

RESTARTS = 100


class Pool:
    def __init__(self, config: Config) -> None:
        self.worker = Worker(config)

    def each(self, method: str, jobs: Iterable[Sequence[Any]]) -> Iterator[Any]:
        """In the jobs' order."""
        return (getattr(self.worker, method)(*job) for job in jobs)

    def everyone(self, method: str) -> list[Any]:
        return list(self.each(method, [()]))


class RayPool(Pool):
    """A worker that dies is started again, and does its part again."""

    def __init__(self, config: Config) -> None:
        self.ray, settings = cluster.connect(), config.eval
        gpus = {node["NodeID"]: node["Resources"].get("GPU", 0) for node in self.ray.nodes() if node["Alive"]}
        if settings.gpus > sum(gpus.values()):
            raise TigerError(f"eval.gpus is {settings.gpus}, and the cluster has {sum(gpus.values()):g}. Lower it.")
        # Without `eval.gpus` a worker reserves nothing, and shares a device: the trainers may hold all there is.
        options = {
            "num_cpus": 0,
            "max_restarts": RESTARTS,
            "max_task_retries": RESTARTS,
            "scheduling_strategy": "SPREAD",
        }
        sharing: dict[str, Any] = {}
        if with_gpus := [node for node, count in gpus.items() if count]:
            sharing["label_selector"] = {"ray.io/node-id": f"in({','.join(with_gpus)})"}
            sharing["runtime_env"] = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
        self.actors = [
            self.ray.remote(**options, **({"num_gpus": 1} if i < settings.gpus else sharing))(Worker).remote(config, i)
            for i in range(settings.workers or settings.gpus or 1)
        ]

    def each(self, method: str, jobs: Iterable[Sequence[Any]]) -> Iterator[Any]:
        """Whoever is free takes the next job, so a slow worker holds up one part at most."""
        idle, busy, results = list(self.actors), dict[Any, Any](), []
        for job in jobs:
            if not idle:
                idle.append(busy.pop(self.ray.wait(list(busy))[0][0]))
            results.append(getattr(actor := idle.pop(), method).remote(*job))
            busy[results[-1]] = actor
            while results and results[0] not in busy:
                yield cluster.get(results.pop(0))
        yield from map(cluster.get, results)

    def everyone(self, method: str) -> list[Any]:
        return list(map(cluster.get, [getattr(actor, method).remote() for actor in self.actors]))


@contextmanager
def working(config: Config, on_ray: bool = False) -> Iterator[Pool]:
    if not (on_ray or config.eval.gpus or (config.eval.workers or 1) > 1):
        yield Pool(config)
        return
    pool = RayPool(config)
    try:
        yield pool
    finally:
        for actor in pool.actors:
            pool.ray.kill(actor)
