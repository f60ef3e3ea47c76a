"""DeepSpeed's ZeRO, around our own fp32 Adam. Its mixed precision stays off: the networks enter autocast themselves."""

import logging
import os
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed import utils
from torch import Tensor, nn

from ..ranks import Ranks
from .learner import MOMENTS, Adam, Learner, Tensors

utils.logger.setLevel(logging.WARNING)
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or a CPU run compiles it first, for 18 s


class Zero(Learner):
    """Stages 1 and 2: whole weights, and Adam's state in one flat partition."""

    def __init__(self, module: nn.Module, adam: Adam, ranks: Ranks, settings: dict[str, Any]) -> None:
        super().__init__(module, adam)
        self.ranks, self.shard_group = ranks, dist.group.WORLD
        os.environ["LOCAL_RANK"] = str(ranks.device.index or 0)  # which DeepSpeed takes for the device's number
        deepspeed.init_distributed(dist.get_backend(), dist_init_required=False)
        self.engine = deepspeed.initialize(model=module, optimizer=self.adam, config=settings)[0]
        # Its own checks launch kernels for each weight and wait for the GPU. Adam's hook makes the same check.
        self.engine.optimizer.check_grad_overflow = self.engine.optimizer.compute_grad_norm = False

    def forward(self, *inputs: Any, last: bool) -> Any:
        return self.engine(*inputs)

    def backward(self, loss: Tensor, last: bool) -> None:
        self.engine.backward(loss, scale_wrt_gas=False)
        if not last:
            self.engine.step()  # it counts micro-batches by these calls

    def step(self) -> Tensor:
        self.engine.step()
        return self.norm if self.engine.was_step_applied() else torch.full((), torch.nan, device=self.ranks.device)

    def assign(self, name: str, shard: Tensor) -> None:
        super().assign(name, shard)
        self._set_stepped(name, shard)

    def _set_stepped(self, name: str, shard: Tensor) -> None:
        utils.safe_set_full_fp32_param(self.parameters[name], shard)

    def close(self) -> None:
        self.engine.destroy()

    def adam_state(self) -> Tensors:
        tensors = {}
        for state in self.adam.state.values():  # the one partition's, once it has stepped
            for name, parameter in self.stepped.items():
                tensors[f"{name}.step"] = state["step"]
                tensors.update({f"{name}.{k}": utils.safe_get_full_optimizer_state(parameter, k) for k in MOMENTS})
        return tensors

    def load_adam_state(self, tensors: Tensors) -> None:
        # DeepSpeed's setters need a state to write into, and leave Adam's step count alone.
        flat = self._partition()
        step = tensors[f"{next(iter(self.stepped))}.step"].to(flat.device, copy=True)
        self.adam.state[flat] = {"step": step, **{key: torch.zeros_like(flat) for key in MOMENTS}}
        for name in self.stepped:
            for key in MOMENTS if f"{name}.step" in tensors else ():
                self._set_moment(name, key, tensors[f"{name}.{key}"])

    def _partition(self) -> Tensor:
        return self.engine.optimizer.single_partition_of_fp32_groups[0]

    def _set_moment(self, name: str, key: str, full: Tensor) -> None:
        self.engine.optimizer._lazy_init_hp_params_optimizer_state()
        utils.safe_set_full_optimizer_state(self.parameters[name], self.local_shard(name, full), key)


class Zero3(Zero):
    """Stage 3: each weight is flattened, padded and cut between the ranks too."""

    def __init__(self, module: nn.Module, adam: Adam, ranks: Ranks, settings: dict[str, Any]) -> None:
        # Gathered as one unit, so that DeepSpeed's hooks stay outside the compiled graph.
        utils.set_z3_leaf_modules(module, [type(module)])
        super().__init__(module, adam, ranks, settings)

    def forward(self, *inputs: Any, last: bool) -> Any:
        # DeepSpeed knows that a unit's backward pass is over only when a gradient reaches its input.
        return self.engine(inputs[0].detach().requires_grad_(torch.is_grad_enabled()), *inputs[1:])

    def shard(self, name: str) -> Tensor:
        return self.parameters[name].ds_tensor.detach()

    def _set_stepped(self, name: str, shard: Tensor) -> None:
        utils.safe_set_local_fp32_param(self.parameters[name], shard)

    def local_shard(self, name: str, full: Tensor) -> Tensor:
        like = self.parameters[name].ds_tensor
        padded = F.pad(full.flatten(), (0, len(like) * self.ranks.size - full.numel()))
        return padded.view(self.ranks.size, -1)[self.ranks.rank].to(like, copy=True)

    def full_tensor(self, name: str, shard: Tensor) -> Tensor:
        shards = [torch.empty_like(shard) for _ in range(self.ranks.size)]
        dist.all_gather(shards, shard)
        return torch.cat(shards)[: self.parameters[name].ds_numel].view(self.parameters[name].ds_shape)

    def _partition(self) -> Tensor:
        (flat,) = self.engine.optimizer.fp32_partitioned_groups_flat
        return flat

    def _set_moment(self, name: str, key: str, full: Tensor) -> None:
        utils.safe_set_local_optimizer_state(self.parameters[name], self.local_shard(name, full), key)
