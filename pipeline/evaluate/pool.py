"""Hands the parts of an evaluation to workers: one in this process, or several on Ray."""

import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from .. import plugins
from ..config.metrics import METRICS
from ..config.schema import Config
from ..distributed import cluster
from ..errors import TigerError
from .selection import load_metrics, module_of
from .worker import Identities, Worker, check_same

RESTARTS = 10  # of one worker, with no part done in between
POLL_SECONDS = 2.0


class Pool:
    """`shares_gpu` says whether a job that trains beside it would have to wait for it."""

    def __init__(self, config: Config) -> None:
        self.metrics = load_metrics(config.eval.metrics)
        self.worker = Worker(config, self.metrics)
        self.shares_gpu = self.worker.device.type == "cuda"

    def each(self, method: str, jobs: Iterable[Sequence[Any]]) -> Iterator[Any]:
        """The results, in the jobs' order."""
        return (getattr(self.worker, method)(*job) for job in jobs)

    def identities(self) -> Identities:
        """Loads the feature extractors."""
        return self.worker.identities()

    def close(self) -> None:
        """Ends the workers that are processes of their own."""


class RayPool(Pool):
    """A worker that is lost is replaced on the nodes that the cluster has by then, and its part is done again."""

    def __init__(self, config: Config) -> None:
        self.config, self.metrics, self.ray = config, load_metrics(config.eval.metrics), cluster.connect()
        settings, gpus = config.eval, sum(self._gpu_nodes().values())
        if settings.gpus > gpus:
            raise TigerError(f"eval.gpus is {settings.gpus}, and the cluster has {gpus:g}. Lower it.")
        for name in self.metrics.keys() - METRICS.keys():  # the workers get its code, as they may not see its file
            self.ray.cloudpickle.register_pickle_by_value(module_of(name))
        count = settings.workers or settings.gpus or 1
        self.shares_gpu, self._closed = bool(gpus) and count > settings.gpus, False
        self._identities: Identities | None = None
        self.actors = [self._start(number) for number in range(count)]

    def each(self, method: str, jobs: Iterable[Sequence[Any]]) -> Iterator[Any]:
        """Whoever is free takes the next job, so a slow worker holds up one part at most."""
        waiting, idle, losses = deque(enumerate(jobs)), list(range(len(self.actors))), Counter[int]()
        busy, done, following = dict[Any, Any](), {}, 0
        while waiting or busy:
            while waiting and idle:
                number, (index, job) = idle.pop(), waiting.popleft()
                busy[getattr(self.actors[number], method).remote(*job)] = number, index, job
            (ready,), _ = self.ray.wait(list(busy))
            number, index, job = busy.pop(ready)
            idle.append(number)
            try:
                done[index], losses[number] = self.ray.get(ready), 0
            except self.ray.exceptions.RayTaskError:
                cluster.get(ready)  # raises the job's own error
            except self.ray.exceptions.RayError as error:
                losses[number] += 1
                if self._closed or losses[number] > RESTARTS:
                    raise TigerError(f"A scoring worker was lost for good: {error} The same command goes on.") from None
                self.ray.kill(self.actors[number])
                self.actors[number] = self._start(number)
                waiting.appendleft((index, job))
            while following in done:
                yield done.pop(following)
                following += 1

    def identities(self) -> Identities:
        first, *others = self.each("identities", [()] * len(self.actors))
        for other in others:
            check_same(other, first)
        self._identities = first
        return first

    def close(self) -> None:
        self._closed = True
        for actor in self.actors:
            self.ray.kill(actor)

    def _start(self, number: int) -> Any:
        """Without `eval.gpus` a worker reserves nothing, and shares a device: the trainers may hold all there is."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        options: dict[str, Any] = {"num_cpus": 0, "scheduling_strategy": "SPREAD"}
        device = 0
        if number < self.config.eval.gpus:
            options["num_gpus"] = 1
        elif self.shares_gpu:
            device, node = divmod(number, len(nodes := self._wait_for_gpu_nodes()))
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(nodes[node], soft=False)
            options["runtime_env"] = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
        return self.ray.remote(**options)(Worker).remote(
            self.config, self.metrics, device, self._identities, plugins.allowed()
        )

    def _gpu_nodes(self) -> dict[str, float]:
        alive = (node for node in self.ray.nodes() if node["Alive"])
        return {node["NodeID"]: gpus for node in alive if (gpus := node["Resources"].get("GPU", 0))}

    def _wait_for_gpu_nodes(self) -> list[str]:
        """A lost node may be replaced, so this waits as long as training does."""
        deadline = time.monotonic() + self.config.parallel.timeout
        while not (nodes := sorted(self._gpu_nodes())):
            if self._closed or time.monotonic() > deadline:
                raise TigerError("The cluster has no GPU left to score on. Add a node, and run the same command again.")
            time.sleep(POLL_SECONDS)
        return nodes


@contextmanager
def working(config: Config, on_ray: bool = False) -> Iterator[Pool]:
    on_ray = on_ray or bool(config.eval.gpus) or (config.eval.workers or 1) > 1
    with closing(RayPool(config) if on_ray else Pool(config)) as pool:
        yield pool
