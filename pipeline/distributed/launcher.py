"""Finds this process's rank under `deepspeed` or `torchrun`, and refuses a world that is not the one paid for."""

import os
from typing import TYPE_CHECKING

from ..config.schema import Config
from ..errors import TigerError
from . import cluster

if TYPE_CHECKING:
    import torch

    from .ranks import Ranks


def launched_rank() -> int | None:
    return int(os.environ["RANK"]) if "RANK" in os.environ else None


def _count(*names: str) -> int:
    """Reads a count from whichever of these variables the launcher sets. It is 1 without a launcher."""
    given = [int(os.environ[name]) for name in names if name in os.environ]
    return given[0] if given and launched_rank() is not None else 1


def launched_size() -> int:
    return _count("WORLD_SIZE")


def check_world(config: Config) -> None:
    size, nodes = launched_size(), _count("GROUP_WORLD_SIZE", "CROSS_SIZE")
    config.train.check_world_size(size)
    if (config.parallel.workers or size) != size:
        raise TigerError(
            f"parallel.workers is {config.parallel.workers}, but the launcher started {size}. Make them agree."
        )
    # Without a hostfile, `deepspeed` trains on the first node and ends well, while the others idle.
    allocated = int(os.environ.get("SLURM_JOB_NUM_NODES", nodes))
    gpus = int(os.environ.get("SLURM_GPUS_ON_NODE", 0)) * allocated
    if nodes != allocated or gpus not in (0, size):
        raise TigerError(
            f"SLURM allocated {allocated} node(s){f' with {gpus} GPUs' if gpus else ''}, but the world is {size} "
            f"rank(s) on {nodes}. Submit launch/train.sbatch, which uses them all. "
            f"The batch can be shared by {', '.join(map(str, config.train.world_sizes))} ranks."
        )


def _local_size() -> int:
    return _count("LOCAL_WORLD_SIZE", "LOCAL_SIZE")


def launched_device(config: Config) -> "torch.device":
    """The device of this process, as one of a launcher's ranks."""
    import torch

    # Under a driver that is too old, torch counts GPUs that it cannot use.
    if config.train.device == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    if (gpus := torch.cuda.device_count()) < _local_size():
        raise TigerError(f"{_local_size()} ranks were started on a node with {gpus} GPUs. Start one for each GPU.")
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]))


def join_world(config: Config) -> "Ranks":
    """Joins the launcher's process group. Without a launcher, this process is a world of one."""
    import torch

    from .ranks import Ranks, best_device

    if config.train.device == "cpu":
        os.environ["DS_ACCELERATOR"] = "cpu"  # or DeepSpeed would move the networks to a GPU that it finds
    if (rank := launched_rank()) is None:
        ranks = Ranks(torch.device("cpu") if config.train.device == "cpu" else best_device())
        if config.parallel.backend != "ddp":  # the others need a process group even so
            os.environ.update(cluster.loopback_collectives())
            ranks.join(config.parallel.timeout, torch.distributed.HashStore())
        return ranks
    ranks = Ranks(launched_device(config), rank, launched_size(), int(os.environ["LOCAL_RANK"]), _local_size())
    ranks.join(config.parallel.timeout)
    return ranks
