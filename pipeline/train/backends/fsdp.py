"""FSDP2. Each network is one unit: the penalty's second backward pass does not survive finer ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from ..ranks import Ranks
from .learner import Learner, Tensors


def make_mesh(ranks: Ranks, hybrid: bool) -> DeviceMesh:
    """Hybrid: sharded within a node and replicated across nodes, if they have equally many ranks."""
    per_node = set(ranks.gather(ranks.local_size))
    if hybrid and len(per_node) == 1 and ranks.local_size < ranks.size:
        shape = (ranks.size // ranks.local_size, ranks.local_size)
        return init_device_mesh(ranks.device.type, shape, mesh_dim_names=("replicate", "shard"))
    return init_device_mesh(ranks.device.type, (ranks.size,))


class Fsdp(Learner):
    def __init__(self, module: nn.Module, rate: float, mesh: DeviceMesh) -> None:
        self._sharded: Any = fully_shard(module, mesh=mesh, reshard_after_forward=False)
        super().__init__(module, rate)

    def forward(self, *inputs: Any, last: bool) -> Any:
        self._sharded.set_requires_gradient_sync(last)
        return self._sharded(*inputs)

    def gradient_norm(self) -> Tensor:
        norm: Any = super().gradient_norm()
        return norm.full_tensor()

    @contextmanager
    def frozen(self) -> Iterator[None]:
        self._sharded.unshard()
        with super().frozen():
            yield
        self._sharded.reshard()

    def pieces(self) -> Tensors:
        return {name: parameter.detach().to_local() for name, parameter in self.parameters.items()}

    def piece(self, name: str, whole: Tensor) -> Tensor:
        return self._moment(name, whole).to_local()

    def whole(self, name: str, piece: Tensor) -> Tensor:
        like = self.parameters[name]
        return DTensor.from_local(
            piece, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        ).full_tensor()

    def _moment(self, name: str, whole: Tensor) -> Any:
        like = self.parameters[name]
        return distribute_tensor(
            whole.to(like.device, like.dtype), like.device_mesh, like.placements, src_data_rank=None
        ).clone()

    def _whole_moment(self, name: str, moment: Any) -> Tensor:
        return moment.full_tensor()
