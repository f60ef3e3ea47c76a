import os
import re
import subprocess
import sys

import pytest

from tests.making import BIN, SHORT, refusal
from tiger_gan.pipeline.distributed import cluster


def test_a_mistake_on_a_worker_comes_back_as_its_message(shards, tmp_path):
    flags = ("--parallel.workers", 2, "--towers.dino.size", 70)
    assert refusal("train", *SHORT, "--data", shards, "--run", tmp_path, *flags).endswith("so its size cannot be 70.")


def test_a_private_rays_workers_have_the_drivers_priority_and_do_not_spin():
    ray = cluster.connect()
    worker = ray.remote(num_cpus=0)(lambda: (os.nice(0), os.environ.get("OMP_WAIT_POLICY")))
    assert ray.get(worker.remote()) == (os.nice(0), "PASSIVE")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads GNU OpenMP's report")
def test_a_commands_own_openmp_threads_do_not_spin(shards, tmp_path):
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    command = [BIN / "tiger", "train", *SHORT, "--data", shards, "--run", tmp_path, "--towers.dino.name", "none_such"]
    done = subprocess.run(command, env=environment | {"OMP_DISPLAY_ENV": "VERBOSE"}, capture_output=True, text=True)
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", done.stderr)) == {"0"}
