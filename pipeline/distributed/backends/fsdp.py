"""FSDP2. Each network is one unit: the penalty's second backward pass does not survive finer ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from ..ranks import Ranks
from .learner import Adam, Learner


def make_mesh(ranks: Ranks, hybrid: bool) -> DeviceMesh:
    """Hybrid: sharded within a node and replicated across nodes, if they have equally many ranks."""
    per_node = set(ranks.gather(ranks.local_size))
    if hybrid and len(per_node) == 1 and ranks.local_size < ranks.size:
        shape = (ranks.size // ranks.local_size, ranks.local_size)
        return init_device_mesh(ranks.device.type, shape, mesh_dim_names=("replicate", "shard"))
    return init_device_mesh(ranks.device.type, (ranks.size,))


class Fsdp(Learner):
    """Adam steps the plain tensors inside the DTensors, which spares a dispatch for each weight in each operation."""

    def __init__(self, module: nn.Module, adam: Adam, mesh: DeviceMesh) -> None:
        self._sharded: Any = fully_shard(module, mesh=mesh, reshard_after_forward=False)
        self.shard_group = mesh.get_group(mesh.ndim - 1)
        weights: list[Any] = list(module.parameters())
        super().__init__(module, adam, [weight.detach().to_local() for weight in weights])

    def forward(self, *inputs: Any, last: bool) -> Any:
        self._sharded.set_requires_gradient_sync(last)
        return self._sharded(*inputs)

    @torch.no_grad()
    def step(self) -> Tensor:
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                self.shards[name].grad, parameter.grad = parameter.grad.to_local(), None
        return super().step()

    @contextmanager
    def frozen(self) -> Iterator[None]:
        self._sharded.unshard()
        with super().frozen():
            yield
        self._sharded.reshard()

    def local_shard(self, name: str, full: Tensor) -> Tensor:
        like = self.parameters[name]
        sharded = distribute_tensor(
            full.to(like.device, like.dtype), like.device_mesh, like.placements, src_data_rank=None
        )
        return sharded.to_local().clone()

    def full_tensor(self, name: str, shard: Tensor) -> Tensor:
        like = self.parameters[name]
        return DTensor.from_local(
            shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        ).full_tensor()
