"""This process's place among the workers, and the little that they tell each other outside the gradients."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from .learner import Tensors


def best_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1

    def join(self, store: dist.Store | None = None) -> None:
        """Meets the other ranks, through `store` or else where the launcher's variables say."""
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(self.device)
        dist.init_process_group("nccl" if on_gpu else "gloo", store=store, rank=self.rank, world_size=self.size)

    def mean(self, values: Tensors) -> dict[str, float]:
        stacked = torch.stack(list(values.values()))
        if self.size > 1:
            dist.all_reduce(stacked)
        return dict(zip(values, (stacked / self.size).tolist(), strict=True))
