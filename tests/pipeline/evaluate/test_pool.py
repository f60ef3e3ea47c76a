import os
import sys
import tempfile

import pytest

from tests.making import ROOT, put, run_process
from tiger_gan import TigerError
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.distributed.cluster import private_environment, private_home
from tiger_gan.pipeline.evaluate.selection import load_metrics
from tiger_gan.pipeline.evaluate.worker import Worker

# Its nodes only claim to have a GPU. The metric's file is gone before a worker could import it.
REPLACED = """
import os, time, types
import ray
from ray.cluster_utils import Cluster
from tiger_gan.pipeline.evaluate import pool
from tiger_gan.pipeline.config.recipes import load_config

class Worker:
    def __init__(self, config, metrics, number, expected, modules):
        self.facts = ray.get_runtime_context().get_node_id(), metrics["mine:sharpness"].network.__name__, expected

    def identities(self):
        return {"net": "weights"}

    def where(self):
        return self.facts

pool.Worker, cluster = Worker, Cluster()
options = {"num_cpus": 0, "node_ip_address": "127.0.0.1", "object_store_memory": 80 * 2**20}
try:
    cluster.add_node(include_dashboard=False, **options)
    first = cluster.add_node(num_gpus=1, **options)
    ray.init(cluster.address)
    config = load_config("tiny", ["--eval.metrics=mine:sharpness"])
    pool.load_metrics(config.eval.metrics)
    os.remove("mine.py")
    with pool.working(config, on_ray=True) as workers:
        known = workers.identities()
        assert workers.shares_gpu
        assert list(workers.each("where", [()])) == [(first.node_id, "edge_strength", None)]
        cluster.remove_node(first, allow_graceful=True)
        later = []
        pool.time = types.SimpleNamespace(  # the new node comes only once the pool waits for one
            monotonic=time.monotonic, sleep=lambda _: later.append(cluster.add_node(num_gpus=1, **options))
        )
        found = list(workers.each("where", [()] * 2))
        assert found == [(later[0].node_id, "edge_strength", known)] * 2
finally:
    ray.shutdown()
    cluster.shutdown()
"""


def test_scoring_goes_on_when_the_gpu_nodes_are_replaced_and_takes_a_users_metric_along(tmp_path):
    put(tmp_path, {"mine.py": (ROOT / "tests/examples/metric.py").read_text()})
    environment = {**os.environ, **private_environment(), "HOME": private_home(tmp_path)}
    environment.pop("CUDA_VISIBLE_DEVICES", None)  # Ray would refuse more GPUs than it names
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:  # a socket's path has at most 107 bytes
        run_process(sys.executable, "-c", REPLACED, cwd=tmp_path, env=environment | {"RAY_TMPDIR": short}, timeout=120)


def test_a_replacement_with_other_weights_or_another_precision_is_refused():
    config = load_config("tiny", ["--eval.metrics=fd_dinov2"])
    known = Worker(config, metrics := load_metrics(config.eval.metrics)).identities()
    assert Worker(config, metrics, expected=known).identities() == known
    with pytest.raises(TigerError, match="networks differ"):
        Worker(config, metrics, expected={"dino": known["dino"] | {"precision": "fp16"}}).identities()
