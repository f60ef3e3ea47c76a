"""Runs the loop on Ray Train's workers, and starts them again when they fail or the cluster changes."""

import ipaddress
import logging
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig

from .. import storage
from ..config.schema import Config
from ..distributed.ranks import GRACE_SECONDS, Ranks
from ..distributed.stopping import stop_is_wanted
from ..errors import TigerError
from ..progress import repeating
from ..runs.logs import FLUSH_SECONDS
from ..runs.rewinding import rewind, set_aside_damaged
from ..runs.run import Run
from ..train.memory import out_of_memory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placement:
    workers: int
    gpu: bool
    cpus: int  # for each worker
    idle: int = 0  # GPUs that neither train nor score


def place(config: Config, gpu: bool | None = None) -> Placement:
    """The most workers that are allowed and fit the cluster now. Ray would wait for ever for what it does not have.

    A job that is under way passes `gpu`, the kind of workers that it has, and takes whatever fits.
    """
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cpus, gpus = ([int(node.get(kind, 0)) for node in nodes] for kind in ("CPU", "GPU"))
    starting = gpu is None
    gpu = any(gpus) and config.train.device != "cpu" if gpu is None else gpu
    room = sum(map(min, cpus, gpus)) - config.eval.gpus if gpu else sum(cpus)
    most = config.parallel.workers or (config.train.groups if gpu else config.parallel.min_workers or 1)
    least = config.parallel.min_workers or config.parallel.workers or 1
    if not (fitting := [size for size in config.train.world_sizes if least <= size <= min(most, room)]):
        raise TigerError(
            f"The run needs {least} worker(s) or more, and the cluster has {room} {'GPUs' if gpu else 'CPUs'} for "
            "them. Lower parallel.workers, or add nodes. "
            f"The batch can be shared by {', '.join(map(str, config.train.world_sizes))}."
        )
    workers = fitting[-1]
    if not gpu:
        each = max(n for n in range(1, max(cpus) + 1) if sum(c // n for c in cpus) >= workers)
        return Placement(workers, gpu, each)
    idle = sum(gpus) - config.eval.gpus - workers
    unreserved = max(size for size in config.train.world_sizes if size <= min(most, room + config.eval.gpus))
    if starting and idle and unreserved > workers:
        raise TigerError(
            f"With eval.gpus {config.eval.gpus}, {workers} GPUs would train in place of {unreserved}, and {idle} would "
            "be idle. Set eval.gpus to 0, so that scoring shares the trainers' GPUs, "
            f"or accept it with --parallel.workers {workers}."
        )
    return Placement(workers, gpu, 1, idle)


def train_on_ray(loop: Callable[[Ranks], None], config: Config, run: Run) -> None:
    """Until the run is finished or asked to stop. Every try resumes from the newest checkpoint."""
    placement, failures = place(config), 0
    while True:
        before = run.latest_step()
        log.info("Starting %d %s worker(s).", placement.workers, "GPU" if placement.gpu else "CPU")
        if placement.idle:
            run.note(
                f"{placement.idle} of the cluster's GPUs are idle, while {placement.workers} train. Each worker needs "
                f"a CPU too, and the batch can be shared by {', '.join(map(str, config.train.world_sizes))} workers"
                f"{f', up to parallel.workers, {config.parallel.workers}' if config.parallel.workers else ''}."
            )
        try:
            _try(loop, config, run, placement)
        except ray.train.TrainingFailedError as error:
            failures = failures + 1 if run.latest_step() == before else 1
            if failures > config.parallel.restarts:
                raise TigerError(
                    f"Training failed {failures} time(s) with no new checkpoint. The last time:\n{error}"
                ) from None
            run.note(f"Training failed, and restarts from its newest checkpoint: {str(error).strip().splitlines()[-1]}")
            set_aside_damaged(run)
            rewind(run, other_course=False)
        if run.latest_step() == config.train.steps or stop_is_wanted():
            return
        placement = _wait_for_room(config, placement.gpu)


def _wait_for_room(config: Config, gpu: bool) -> Placement:
    """A lost node may be replaced, so this waits as long as for a hung rank."""
    deadline = time.monotonic() + config.parallel.timeout
    while True:
        try:
            return place(config, gpu)
        except TigerError:
            if time.monotonic() > deadline or stop_is_wanted():
                raise
            time.sleep(2)


class _NoGroup(Backend):
    share_cuda_visible_devices = True


class _FileRendezvous(TorchConfig):
    """For a Ray on loopback. The usual rendezvous would listen on every address, and query the DNS."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _NoGroup


class _Prefixes(FSSpecHandler):
    def create_dir(self, path: str, recursive: bool) -> None:
        """S3 has no folders. s3fs would list the whole bucket or create it, which keys for one prefix may not."""


def scratch_filesystem(path: str) -> PyFileSystem | None:
    """What Ray Train reaches `path` through; None leaves a local path to Ray."""
    return None if storage.is_local(path) else PyFileSystem(_Prefixes(storage.filesystem(path)))


def _try(loop: Callable[[Ranks], None], config: Config, run: Run, placement: Placement) -> None:
    private, timeout = ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback, config.parallel.timeout

    def work() -> None:
        context = ray.train.get_context()
        world = context.get_world_rank(), context.get_world_size()
        device = ray.train.torch.get_device() if placement.gpu else torch.device("cpu")
        ranks = Ranks(device, *world, context.get_local_rank(), context.get_local_world_size())
        with tempfile.TemporaryDirectory(prefix="tiger-") as folder:
            ranks.join(
                timeout, dist.FileStore(broadcast_from_rank_zero(f"{folder}/store"), ranks.size) if private else None
            )
            try:
                loop(ranks)
            except Exception:
                if ranks.size > 1:  # Ray kills the others once this one has failed, so let them write their logs
                    time.sleep(2 * FLUSH_SECONDS)
                raise

    def pass_on_a_stop() -> None:
        """The user's, or our own when more workers would fit."""
        with suppress(TigerError, OSError):
            if stop_is_wanted() or place(config, placement.gpu).workers > placement.workers:
                run.ask_to_stop()

    # Ray Train needs a folder that all nodes see. Checkpoints are ours, so nothing in it is kept.
    scratch = f"{run.root}/ray"
    trainer = TorchTrainer(
        work,
        torch_config=_FileRendezvous() if private else TorchConfig(timeout_s=int(timeout + GRACE_SECONDS)),
        scaling_config=ScalingConfig(
            num_workers=placement.workers, use_gpu=placement.gpu, resources_per_worker={"CPU": placement.cpus}
        ),
        run_config=RunConfig(  # type: ignore[arg-type]
            name=uuid.uuid4().hex,
            storage_path=scratch.removeprefix("s3://"),
            storage_filesystem=scratch_filesystem(scratch),
            # Ray's own retries would keep a size that may no longer fit.
            failure_config=FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
        ),
    )
    run.ask_to_stop(False)
    try:
        with repeating(pass_on_a_stop, 1, patience=10):
            trainer.fit()
    except ray.train.WorkerGroupError as error:
        for cause in error.worker_failures.values():
            if isinstance(cause := getattr(cause, "_base_exc", cause), TigerError):  # which no restart would mend
                raise cause from None
            cause = getattr(cause, "health_check_failure", cause)
            if isinstance(cause, ray.exceptions.OutOfMemoryError):  # Ray has killed the worker, to save its node
                raise out_of_memory(config, placement.workers, str(cause).partition("\n")[0]) from None
        raise
    except SystemExit:  # Ray Train answers Ctrl-C by exiting with 0, as if the run had ended well
        raise KeyboardInterrupt from None
    finally:
        run.ask_to_stop(False)
        storage.remove(scratch)
