import ipaddress
import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.making import ROOT, wait_until
from tests.servers import need, started
from tests.wheel import install

TOYS = {"towers.clip": "clip", "towers.dino": "vit", "eval.clip": "clip", "eval.dino": "vit"}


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


@pytest.mark.long
def test_the_demo_runs_from_an_installed_wheel_and_keeps_to_loopback_and_out_of_the_home(tmp_path):
    for program in ("strace", "unshare", "ip"):
        need(program)
    installed = install(tmp_path)
    assert (installed / "tiger_gan/pipeline/inference/serving/page/index.html").is_file()
    (home := tmp_path / "home").mkdir()
    quiet = ("RAY_", "MLFLOW_", "DO_NOT_TRACK", "GLOO_", "PYTEST_", "CI", "XDG_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(quiet)} | {
        "HOME": str(home),
        "PYTHONPATH": f"{installed}:{ROOT}/tests/site",
    }
    # In a network namespace of its own, so that a call that should not be made reaches nothing.
    alone = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    # strace stops a thread at every call until its first traced one, and each thread begins with `set_robust_list`.
    trace = [*alone, "strace", "-f", "--seccomp-bpf", "-e", "trace=connect,set_robust_list", "-o", tmp_path / "trace"]
    job = ["demo", "--train.steps=4", "--eval.samples=8", "--model.width=4", "--eval.dino.size=32"]
    job += [f"--{key}.name=deep-toy-{kind}.random" for key, kind in TOYS.items()]
    job += ["--towers.resnet.name=resnet10t.random", "--train.calibration=16", "--tracking.prompts=[a]"]
    bound = set()
    with started(
        [*trace, installed / "bin/tiger", *job, "--parallel.workers", 2],
        tmp_path / "log",
        env=environment,
        cwd=tmp_path,
    ) as process:
        wait_until(lambda: bound.update(listening(process)) or process.poll() is not None, seconds=400, every=0.5)
    assert process.returncode == 0, (tmp_path / "log").read_text()
    run = tmp_path / "runs/demo/run"
    facts = json.loads((run / "run.json").read_text())
    assert facts["status"] == "FINISHED" and "commit" not in facts["code"]  # a checkout's code would name its commit
    assert (run / "samples/00000004.png").is_file()
    assert json.loads((run / "scores/1/00000004.json").read_text())["scores"]["fd_dinov2"] > 0
    reached = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text()))
    assert bound
    assert reached
    assert [str(ipaddress.ip_address(address)) for address in bound | reached if not is_loopback(address)] == []
    assert list(home.rglob("*")) == []
