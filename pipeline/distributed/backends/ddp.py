"""Plain data parallelism: one all-reduce of each network's whole gradient.

A compiled backward pass yields all its gradients at its end, so the buckets of torch's own wrapper would overlap
nothing, and its hooks would keep the step out of CUDA graphs.
"""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..graphs import between_graphs
from .learner import Adam, Learner

ALIGNMENT = 4  # values, without which fused Adam cannot load 16 bytes at once


class Ddp(Learner):
    def __init__(self, module: nn.Module, adam: Adam) -> None:
        super().__init__(module, adam)
        for weight in self.local_shards().values():
            dist.broadcast(weight, 0)

    def step(self) -> Tensor:
        parameters = [parameter for parameter in self.parameters.values() if parameter.grad is not None]
        sizes = [-(-p.numel() // ALIGNMENT) * ALIGNMENT for p in parameters]
        flat = parameters[0].new_zeros(sum(sizes))
        views = [part.as_strided(p.shape, p.stride()) for p, part in zip(parameters, flat.split(sizes), strict=True)]
        torch._foreach_copy_(views, [p.grad for p in parameters])
        for parameter, view in zip(parameters, views, strict=True):
            parameter.grad = view
        between_graphs(partial(dist.all_reduce, flat))
        flat /= dist.get_world_size()
        return super().step()
