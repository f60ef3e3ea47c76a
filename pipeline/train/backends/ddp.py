"""Plain data parallelism, and one process alone."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .learner import Learner


class Ddp(Learner):
    def __init__(self, module: nn.Module, rate: float) -> None:
        super().__init__(module, rate)
        self._wrapped: Any = DistributedDataParallel(module) if dist.is_initialized() else module

    def forward(self, *inputs: Any, last: bool) -> Any:
        self._wrapped.require_backward_grad_sync = last
        return self._wrapped(*inputs)
