import os
import re
import subprocess
import sys

import pytest

from tests.making import BIN, SHORT, run_process

FROM_A_THREAD = """
import os, threading, time
from tiger_gan.pipeline.distributed import cluster
(thread := threading.Thread(target=cluster.connect)).start()
thread.join()
time.sleep(1)
ray = cluster.connect()
print(*ray.get(ray.remote(lambda: (os.nice(0), os.environ.get("OMP_WAIT_POLICY"))).remote(), timeout=60))
"""


def test_a_private_ray_outlives_its_thread_and_its_workers_have_the_drivers_priority_and_do_not_spin():
    assert run_process(sys.executable, "-c", FROM_A_THREAD).stdout == f"{os.nice(0)} PASSIVE\n"


@pytest.mark.skipif(sys.platform != "linux", reason="it reads GNU OpenMP's report")
def test_a_commands_own_openmp_threads_do_not_spin(shards, tmp_path):
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    command = [BIN / "tiger", "train", *SHORT, "--data", shards, "--run", tmp_path, "--towers.dino.name", "none_such"]
    done = subprocess.run(command, env=environment | {"OMP_DISPLAY_ENV": "VERBOSE"}, capture_output=True, text=True)
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", done.stderr)) == {"0"}
