"""Runs the loop on Ray Train's workers."""

import ipaddress
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import dataclass

import ray.train
import ray.train.torch
import torch.distributed as dist
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig, TorchTrainer

from .. import storage
from ..config import Config
from ..errors import TigerError
from ..run import Run
from .ranks import Ranks


@dataclass(frozen=True)
class Placement:
    workers: int
    gpu: bool
    cpus: int  # for each worker


def place(config: Config) -> Placement:
    """Fits the workers to the cluster as it is. Ray itself would wait for ever for what it does not have."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    if config.eval.gpus and config.eval.gpus >= gpus:
        raise TigerError(
            f"eval.gpus is {config.eval.gpus}, which leaves none of the cluster's {gpus} GPUs to train on. Set it to 0."
        )
    cpus = [int(node.get("CPU", 0)) for node in nodes]
    room, kind = (gpus - config.eval.gpus, "GPUs") if gpus else (sum(cpus), "CPUs")
    fitting = [size for size in config.train.world_sizes if size <= room]
    workers = config.parallel.workers or (max(fitting) if gpus else 1)
    if workers > room:
        raise TigerError(
            f"{workers} workers need as many {kind}, and the cluster has {room} for them. Lower parallel.workers."
        )
    if gpus:
        return Placement(workers, gpu=True, cpus=1)
    return Placement(
        workers, gpu=False, cpus=max(n for n in range(1, max(cpus) + 1) if sum(c // n for c in cpus) >= workers)
    )


class _NoGroup(Backend):
    share_cuda_visible_devices = True


class _FileRendezvous(TorchConfig):
    """For a Ray on loopback. The usual rendezvous would listen on every address, and query the DNS."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _NoGroup


def train_on_ray(loop: Callable[[Ranks], None], run: Run, placement: Placement) -> None:
    private = ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback

    def work() -> None:
        context = ray.train.get_context()
        ranks = Ranks(ray.train.torch.get_device(), context.get_world_rank(), context.get_world_size())
        with tempfile.TemporaryDirectory(prefix="tiger-") as folder:
            if private:
                ranks.join(dist.FileStore(broadcast_from_rank_zero(f"{folder}/store"), ranks.size))
            loop(ranks)

    # Ray Train needs a folder that all nodes see. Checkpoints are ours, so nothing in it is kept.
    scratch = f"{run.root}/ray"
    remote = None if storage.is_local(scratch) else PyFileSystem(FSSpecHandler(storage.filesystem(scratch)))
    trainer = TorchTrainer(
        work,
        torch_config=_FileRendezvous() if private else TorchConfig(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=placement.workers, use_gpu=placement.gpu, resources_per_worker={"CPU": placement.cpus}
        ),
        run_config=ray.train.RunConfig(
            name=uuid.uuid4().hex, storage_path=scratch.removeprefix("s3://"), storage_filesystem=remote,
            # Threads that spin while the evaluator has their partner's core make a CPU step three times slower.
            worker_runtime_env={"env_vars": {"GOMP_SPINCOUNT": "10000"}},
        ),
    )
    try:
        trainer.fit()
    except ray.train.WorkerGroupError as error:
        for cause in error.worker_failures.values():
            if isinstance(cause := getattr(cause, "_base_exc", cause), TigerError | OSError):
                raise cause from None
        raise
    except SystemExit:  # Ray Train answers Ctrl-C by exiting with 0, as if the run had ended well
        raise KeyboardInterrupt from None
    finally:
        storage.remove(scratch)
