"""Real servers, on loopback. Each is ended by its own process id."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager, suppress

import fsspec
import psutil
import pytest

from tests.making import BIN, wait_until
from tests.web import gateway
from tiger_gan.pipeline import storage
from tiger_gan.pipeline.distributed import cluster


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def need(program):
    """A user's tests skip what is not installed. CI installs everything, and never skips."""
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(signal.SIGKILL)
    process.wait()


@contextmanager
def started(command, log, **options):
    with open(log, "ab") as file:
        process = subprocess.Popen([str(word) for word in command], stdout=file, stderr=file, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            kill_tree(process)


def wait_for_port(process, port, log):
    wait_until(lambda: answers(port) or process.poll() is not None, every=0.1)
    assert process.poll() is None, log.read_text()[-3000:]


@contextmanager
def mlflow_server(folder, port):
    command = [BIN / "mlflow", "server", "--host", "127.0.0.1", "--port", port, "--workers", 1]
    stores = ["--backend-store-uri", f"sqlite:///{folder}/server.db", "--artifacts-destination", folder / "artifacts"]
    environment = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with started([*command, *stores], folder / "mlflow.log", env=environment, cwd=folder) as process:
        wait_for_port(process, port, folder / "mlflow.log")
        yield f"http://127.0.0.1:{port}"


class S3:
    """SeaweedFS."""

    def __init__(self, folder):
        self.folder, self.ports, self.stack = folder, free_ports(8), ExitStack()
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports[0]}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
        }

    def start(self):
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        command = ["weed", "server", f"-dir={self.folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
        command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=100", "-s3.port.iceberg=0"]
        command += ["-volume.preStopSeconds=0"]
        command += [f"-{name}={port}" for name, port in zip(names, self.ports, strict=True)]
        log, thrifty = self.folder / "weed.log", {"GOMAXPROCS": "1", "GOGC": "400"}  # which halves its idle CPU time
        self.process = process = self.stack.enter_context(
            started(command, log, env={**os.environ, **self.environment, **thrifty}, cwd=self.folder)
        )
        wait_for_port(process, self.ports[0], log)

    def restart(self):
        """As a pre-empted server would: it gets TERM, and comes back on the same disk and ports."""
        self.process.terminate()
        self.process.wait(90)
        self.start()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    need("weed")
    server = S3(tmp_path_factory.mktemp("s3"))
    with server.stack, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_") and name != "AWS_EC2_METADATA_DISABLED"]:
            patch.delenv(name)
        for name, value in server.environment.items():
            patch.setenv(name, value)
        server.start()
        storage.filesystem("s3://").mkdir("tests")
        yield server


@pytest.fixture
def bucket(s3_server):
    return f"s3://tests/{uuid.uuid4().hex}"


@pytest.fixture
def s3_rule(s3_server, monkeypatch):
    """A function that puts a `gateway` before the S3 server, to refuse what another store or a policy would."""
    with ExitStack() as stack:

        def apply(rule, tls=None, **options):
            url = stack.enter_context(gateway(s3_server.ports[0], rule, tls))
            monkeypatch.setattr(storage, "OUTAGE_SECONDS", 10)
            once = {"retries": {"total_max_attempts": 1}}
            monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": url, "config_kwargs": once, **options})

        yield apply


@contextmanager
def ray_head(folder, cpus, jobs=False):
    """Yields the environment of a client, and the cluster's address. Taking `jobs` costs a dozen more processes."""
    gcs, dashboard, agent, client = free_ports(4)
    hub = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    environment = {**os.environ, **cluster.private_environment(), "HOME": cluster.private_home(folder), "HF_HOME": hub}
    environment["PYTHONUNBUFFERED"] = "1"
    environment |= {"PATH": f"{BIN}:{os.environ['PATH']}", "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}"}
    environment["RAY_raylet_start_wait_time_s"] = "120"  # other clusters may be starting on the same cores
    # So that a lost node is noticed in seconds.
    environment |= {"RAY_health_check_period_ms": "1000", "RAY_health_check_failure_threshold": "4"}
    command = [BIN / "ray", "start", "--head", "--block", "--node-ip-address", "127.0.0.1", "--num-cpus", cpus]
    command += ["--port", gcs, "--dashboard-port", dashboard, "--dashboard-agent-listen-port", agent]
    command += ["--ray-client-server-port", client, f"--include-dashboard={jobs}"]
    with started(command, folder / "ray.log", env=environment) as process:
        for port in (agent, dashboard) if jobs else (agent,):
            wait_for_port(process, port, folder / "ray.log")
        yield environment, f"127.0.0.1:{gcs}"


# `ray start` refuses to add a node to a cluster that keeps to loopback.
NODE = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

settings = RayParams(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", num_cpus=1, dashboard_agent_listen_port=0)
node = Node(settings, head=False)
print("Ray runtime started")
signal.pause()
"""


@contextmanager
def ray_node(folder, environment, address):
    log = folder / f"node-{uuid.uuid4().hex}.log"
    with started([sys.executable, "-c", NODE, address], log, env=environment) as process:
        wait_until(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield process


def need_root():
    if os.geteuid():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("it takes root")
