"""Joins the Ray cluster that `RAY_ADDRESS` names, as in a Ray job, or else starts a private one."""

import atexit
import json
import logging
import os
import secrets
import shutil
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from itertools import islice, starmap
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from .. import storage
from ..errors import TigerError

_starters: list[ThreadPool] = []
MAX_THREADS = 8  # beyond which the interpreter's lock is the limit
FAIR_SHARE = {  # of a machine that has other work
    "RAY_worker_niceness": "0",  # at Ray's 15, any ordinary process takes 97% of a core that it shares with a worker
    "OMP_WAIT_POLICY": "PASSIVE",  # or threads spend their share spinning, for one that has lost its core
}


def connect() -> Any:
    """Returns the `ray` module, connected."""
    address = os.environ.get("RAY_ADDRESS", "local")
    if address == "local" and "ray" not in sys.modules:  # Ray reads these when it is imported
        os.environ.update(private_environment())
    import ray

    if ray.is_initialized():
        return ray
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address != "local":
        try:
            ray.init(address, runtime_env={"env_vars": _worker_environment()}, **options)
        except (ConnectionError, ValueError) as error:
            raise TigerError(
                f"RAY_ADDRESS is {address}, which cannot be joined: {error} Correct or unset it."
            ) from None
        return ray
    home, real_home = tempfile.mkdtemp(prefix="tiger-ray-"), os.path.expanduser("~")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    os.environ["HOME"] = private_home(Path(home))
    # Workers that were started ahead would lack the real home, and so never get a task.
    options["_system_config"] = {"prestart_worker_first_driver": False, "enable_worker_prestart": False}
    try:
        variables = {**_worker_environment(), "HOME": real_home}
        _on_a_lasting_thread(
            partial(ray.init, "local", include_dashboard=False, runtime_env={"env_vars": variables}, **options)
        )
    finally:
        os.environ["HOME"] = real_home
    return ray


def _on_a_lasting_thread(start: Callable[[], object]) -> None:
    """Linux kills Ray's processes when the thread that started them ends, and Ray then ends this process."""
    if threading.current_thread() is threading.main_thread():
        start()
    else:
        _starters.append(ThreadPool(1))
        _starters[-1].apply(start)


def _worker_environment() -> dict[str, str]:
    """The driver's `FAIR_SHARE`, less what a submitted job sets itself: Ray refuses a variable that comes twice."""
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    given = job.get("runtime_env", {}).get("env_vars", {})
    return {name: os.environ.get(name, value) for name, value in FAIR_SHARE.items() if name not in given}


def cores() -> int:
    """Returns how many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def private_environment() -> dict[str, str]:
    """Returns the variables for a Ray that listens on loopback only, needs a token, and sends no telemetry."""
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this is what keeps it on loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # a process that would have nothing to watch
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        **loopback_collectives(),
    }


def loopback_collectives() -> dict[str, str]:
    return {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "NCCL_SOCKET_IFNAME": "lo"}


def private_home(folder: Path) -> str:
    """Makes `folder` a home in which Ray's head does not ask the cloud metadata addresses who hosts it."""
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return str(folder)


def get(reference: Any) -> Any:
    """A task's result. A user's mistake comes back as itself, without Ray's traceback."""
    import ray

    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, TigerError | OSError):
            raise error.cause from None
        raise
    except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError, ray.exceptions.NodeDiedError) as error:
        raise TigerError(f"A worker was lost again and again: {error} The same command goes on.") from None


class TaskPool:
    """The workers for a number of jobs: Ray's, or this process's threads where starting a Ray would gain nothing."""

    def __init__(self, jobs: int, cpus: float = 1, small: bool = False, most: int | None = None) -> None:
        """With `most`, no more jobs than that run at once, and `size` stays the limit though the cluster grows."""
        self.cpus, self.ray, self.fixed = cpus, None, bool(most)
        nodes = [cores()]
        if "RAY_ADDRESS" in os.environ or (jobs > 1 and not small):
            self.ray = connect()
            nodes = [int(node["Resources"].get("CPU", 0)) for node in self.ray.nodes() if node["Alive"]]
        self.room = max(1, min(jobs, int(sum(nodes) / cpus)))  # jobs that would fit at once
        self.size = min(self.room, most or self.room)  # jobs that run at once
        self.threads = max(1, min(MAX_THREADS, max(nodes), sum(nodes) // self.size))  # for each

    def each[T](self, function: Callable[..., T], jobs: Iterable[tuple[Any, ...]]) -> Generator[T, None, None]:
        """Yields results as they come. After a failure it waits for the running jobs, so that none is left writing."""
        if self.ray:
            yield from self._on_ray(self.ray, function, iter(jobs))
        elif self.size == 1:
            yield from starmap(function, jobs)
        else:
            with ThreadPool(self.size) as pool:  # whose threads, unlike an executor's, do not hold up Ctrl-C
                try:
                    yield from pool.imap_unordered(lambda job: function(*job), jobs)
                except (Exception, GeneratorExit):
                    pool.terminate()
                    pool.join()
                    raise

    def _on_ray[T](self, ray: Any, function: Callable[..., T], jobs: Iterator[tuple[Any, ...]]) -> Iterator[T]:
        # Ray would fill one node first, and a few jobs' threads would then share its cores.
        strategy = "SPREAD" if self.size < self.room else "DEFAULT"
        task, shared = ray.remote(num_cpus=self.cpus, scheduling_strategy=strategy)(_call), ray.put(function)
        pending = list[Any]()
        try:
            while True:
                slots = max(1, int(ray.cluster_resources().get("CPU", 0) / self.cpus))
                wanted = (self.size if self.fixed else 2 * slots) - len(pending)
                pending += [task.remote(shared, *job) for job in islice(jobs, max(wanted, 0))]
                if not pending:
                    return
                (ready,), pending = ray.wait(pending)
                yield get(ready)
        except (Exception, GeneratorExit):
            if pending:
                ray.wait(pending, num_returns=len(pending))
            raise


def _call[T](function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments)


def check_shared(path: str) -> None:
    """On a worker: refuses a folder that is on the driver's own disk, where the worker's files would be lost."""
    if not storage.exists(path):
        raise TigerError(
            f"The node {socket.gethostname()} cannot see {path}. Use s3://, or a disk that all nodes share."
        )


def check_lasting(path: str) -> None:
    """Refuses to write into a Ray job's copy of the working folder, which Ray deletes."""
    if "/runtime_resources/working_dir_files/" in storage.resolve(path):
        raise TigerError(f"{path} is inside this job's upload, which Ray deletes. Give an absolute path, or s3://.")
