"""Runs a function on chosen nodes of the Ray cluster, whatever their resources are being used for."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from .. import plugins
from ..distributed import cluster


@dataclass(frozen=True)
class Node:
    id: str
    cpus: int
    gpus: int

    def slots(self, gpu: bool) -> int:
        """How many training workers the node can hold."""
        return min(self.cpus, self.gpus) if gpu else self.cpus


def ray_nodes() -> list[Node]:
    alive = (node for node in cluster.connect().nodes() if node["Alive"])
    return [Node(node["NodeID"], *(int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))) for node in alive]


def on_nodes[T](calls: Iterable[tuple[Node, Callable[[], T]]]) -> list[T]:
    """The calls run at once. Each sees all its node's GPUs, in a process that ends with it and so frees its memory."""
    environment = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
    task = cluster.connect().remote(num_cpus=0, max_calls=1, max_retries=0, runtime_env=environment)(_call)
    started = [
        task.options(label_selector={"ray.io/node-id": node.id}).remote(call, plugins.allowed()) for node, call in calls
    ]
    return [cluster.get(result) for result in started]


def _call[T](function: Callable[[], T], modules: set[str]) -> T:
    plugins.allow(modules)
    return function()
