import ipaddress
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.making import BIN, SHORT, refusal, wait_until
from tests.servers import need, started
from tiger_gan.pipeline.distributed import cluster


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def listening(process):
    """The addresses that anything in the process's network namespace listens on."""
    with suppress(OSError):
        if os.readlink(f"/proc/{process.pid}/ns/net") != os.readlink("/proc/self/ns/net"):
            tables = (Path(f"/proc/{process.pid}/net/{kind}").read_text() for kind in ("tcp", "tcp6"))
            rows = [row.split() for table in tables for row in table.splitlines()]
            words = [re.findall(".{8}", row[1].partition(":")[0]) for row in rows if row[3] == "0A"]
            return {b"".join(int(word, 16).to_bytes(4, sys.byteorder) for word in address) for address in words}
    return set()


def test_a_private_ray_keeps_to_loopback_and_out_of_the_home(images, tmp_path):
    for program in ("strace", "unshare", "ip"):
        need(program)
    (home := tmp_path / "home").mkdir()
    quiet = ("RAY_", "MLFLOW_", "DO_NOT_TRACK", "GLOO_", "PYTEST_", "CI", "XDG_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(quiet)} | {
        "HOME": str(home)
    }
    # In a network namespace of its own, so that a call that should not be made reaches nothing.
    alone = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    trace = [*alone, "strace", "-f", "--seccomp-bpf", "-e", "trace=connect", "-o", tmp_path / "trace"]
    job = ["pretrain", *SHORT, "--source", images, "--eval_source", images, "--run", tmp_path / "run"]
    bound = set()
    with started([*trace, BIN / "tiger", *job, "--parallel.workers", 2], tmp_path / "log", env=environment) as process:
        wait_until(lambda: bound.update(listening(process)) or process.poll() is not None, seconds=400, every=0.5)
    assert process.returncode == 0, (tmp_path / "log").read_text()
    reached = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text()))
    assert bound
    assert reached
    assert [str(ipaddress.ip_address(address)) for address in bound | reached if not is_loopback(address)] == []
    assert list(home.rglob("*")) == []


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
