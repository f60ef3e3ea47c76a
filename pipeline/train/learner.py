"""A network with its optimiser, kept in step across ranks. The step knows nothing else of the cluster."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

Tensors = dict[str, Tensor]
BETAS = (0.0, 0.9)


class Learner:
    """Plain data parallelism: every rank holds everything."""

    def __init__(self, module: nn.Module, rate: float) -> None:
        self.module = module
        self.adam = torch.optim.Adam(module.parameters(), rate, BETAS, fused=True)
        self._wrapped: Any = module
        if dist.is_initialized():
            self._wrapped = DistributedDataParallel(module, broadcast_buffers=False)

    def forward(self, *inputs: Any, last: bool) -> Any:
        """Gradients are exchanged in the backward pass of the `last` micro-batch only."""
        self._wrapped.require_backward_grad_sync = last
        return self._wrapped(*inputs)

    def step(self) -> Tensor:
        """Applies the gradient, and returns its norm."""
        norm = nn.utils.get_total_norm([p.grad for p in self.module.parameters() if p.grad is not None])
        self.adam.step()
        self.adam.zero_grad()
        return norm

    def weights(self) -> Tensors:
        return {name: parameter.detach() for name, parameter in self.module.named_parameters()}

    def adam_state(self) -> Tensors:
        """`NAME.exp_avg`, `NAME.exp_avg_sq` and `NAME.step` for each parameter; nothing before the first step."""
        state = self.adam.state
        return {
            f"{name}.{key}": value
            for name, p in self.module.named_parameters()
            for key, value in state.get(p, {}).items()
        }

    def load_adam_state(self, tensors: Tensors) -> None:
        for name, parameter in self.module.named_parameters() if tensors else ():
            # Fused Adam walks memory in order, so each moment must be laid out as its parameter is.
            state = {
                key: torch.empty_like(parameter).copy_(tensors[f"{name}.{key}"]) for key in ("exp_avg", "exp_avg_sq")
            }
            self.adam.state[parameter] = {"step": tensors[f"{name}.step"].to(parameter.device, copy=True), **state}
