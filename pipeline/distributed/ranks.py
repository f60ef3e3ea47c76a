"""This process's place among the workers, and the little that they tell each other outside the gradients."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

GRACE_SECONDS = 60  # so that our watchdog, which says more, fires before torch's timeout


def best_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def has_fast_bf16(device: torch.device) -> bool:
    """Other CPUs emulate bf16, which is many times slower than fp32."""
    return device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()


@dataclass
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    _side: Any = None  # a CPU group, so that agreeing never waits for a GPU

    def join(self, timeout: float, store: dist.Store | None = None) -> None:
        """Starts the process groups, through `store` or else at the address in the launcher's variables."""
        on_gpu, limit = self.device.type == "cuda", timedelta(seconds=timeout + GRACE_SECONDS)
        if on_gpu:
            torch.cuda.set_device(self.device)
        # FSDP and DeepSpeed make groups of their own, and give those no timeout but torch's default.
        vars(dist.distributed_c10d).update(default_pg_timeout=limit, default_pg_nccl_timeout=limit)
        if not dist.is_initialized():
            backend = "nccl" if on_gpu else "gloo"
            dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=limit)
        self._side = dist.new_group(backend="gloo", timeout=limit)

    @property
    def joined(self) -> bool:
        return self._side is not None

    def leave(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()

    def mean(self, values: Tensor) -> list[float]:
        if self.size > 1:
            dist.all_reduce(values)
        return (values / self.size).tolist()

    def barrier(self) -> None:
        self.any(False)

    def any(self, wish: bool) -> bool:
        """Waits for all the ranks, and returns whether any of them passed True."""
        count = torch.tensor(int(wish))
        if self.size > 1:
            dist.all_reduce(count, group=self._side)
        return bool(count)

    def gather[T](self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._side)
        return values

    @contextmanager
    def one_per_node_first(self) -> Iterator[None]:
        """Runs the block on each node's first rank before its others, which then find its downloads in the cache."""
        if self.local_rank:
            self.barrier()
        yield
        if not self.local_rank:
            self.barrier()
