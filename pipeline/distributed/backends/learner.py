"""A network with its optimizer. This base holds everything on every rank, and backends override what they shard."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

Tensors = dict[str, Tensor]
MOMENTS = ("exp_avg", "exp_avg_sq")


class Adam(NamedTuple):
    rate: float
    betas: tuple[float, float]
    max_norm: float | None  # of the whole network's gradient, beyond which it is scaled down


class Learner:
    shard_group: Any = None  # the ranks among which Adam's state is divided

    def __init__(self, module: nn.Module, adam: Adam, shards: Iterable[Tensor] | None = None) -> None:
        """Adam updates the `shards`, which by default are the parameters themselves. Frozen ones are left alone."""
        self.module = module
        self.parameters: dict[str, Any] = dict(module.named_parameters())
        self.shards = dict(zip(self.parameters, shards or self.parameters.values(), strict=True))
        self.stepped = {name: shard for name, shard in self.shards.items() if self.parameters[name].requires_grad}
        self.adam: Any = torch.optim.Adam(self.stepped.values(), adam.rate, adam.betas, fused=True)
        self.settings = adam
        self.adam.register_step_pre_hook(self._skip_or_clip)

    def set_rate(self, rate: float) -> None:
        """On a GPU the rate becomes a tensor there, which a replayed CUDA graph reads anew. Nothing waits."""
        (group,) = self.adam.param_groups
        if torch.is_tensor(group["lr"]):
            group["lr"].fill_(rate)
        else:
            device = next(iter(self.stepped.values())).device
            group["lr"] = torch.full((), rate, dtype=torch.float32, device=device) if device.type == "cuda" else rate

    def forward(self, *inputs: Any, last: bool) -> Any:
        """Gradients need only be exchanged in the backward pass of the `last` micro-batch."""
        return self.module(*inputs)

    def backward(self, loss: Tensor, last: bool) -> None:
        """Adds to the gradient, which ends as the mean over the ranks."""
        loss.backward()

    def step(self) -> Tensor:
        """Applies the gradient and returns its norm before clipping, which all ranks share. NaN changes nothing."""
        self.adam.step()
        self.adam.zero_grad()
        return self.norm

    def _skip_or_clip(self, adam: Any, *_: object) -> None:
        (group,) = adam.param_groups
        self.norm = nn.utils.get_total_norm([p.grad for p in group["params"] if p.grad is not None])
        if self.shard_group:
            dist.all_reduce(self.norm.square_(), group=self.shard_group)
            self.norm.sqrt_()
        adam.found_inf = (~self.norm.isfinite()).float()  # fused Adam reads it on the device, so nothing waits
        if self.settings.max_norm:  # and divides the gradient by this
            adam.grad_scale = (self.norm / self.settings.max_norm).clamp(min=1).float()
        group["capturable"] = self.norm.is_cuda and torch.cuda.is_current_stream_capturing()

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """For calling the bare module inside another network's loss, which must leave no gradient here."""
        trained = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        for parameter in trained:
            parameter.requires_grad = False
        yield
        for parameter in trained:
            parameter.requires_grad = True

    def local_shards(self) -> Tensors:
        """This rank's part of each weight."""
        return {name: self.shard(name) for name in self.parameters}

    def shard(self, name: str) -> Tensor:
        return self.shards[name].detach()

    def assign(self, name: str, shard: Tensor) -> None:
        """Overwrites this rank's part of a weight, and any copy that the optimizer steps."""
        self.shard(name).copy_(shard)

    def local_shard(self, name: str, full: Tensor) -> Tensor:
        """A copy of this rank's part of something that is shaped like the weight `name`."""
        return torch.empty_like(self.parameters[name]).copy_(full)

    def full_tensor(self, name: str, shard: Tensor) -> Tensor:
        """The reverse of `local_shard`. All ranks must call it together."""
        return shard

    def adam_state(self) -> Tensors:
        """Full tensors, as `NAME.exp_avg`, `NAME.exp_avg_sq` and `NAME.step`; nothing before a weight's first step."""
        tensors = {}
        for name, stepped in self.stepped.items():
            if state := self.adam.state.get(stepped):
                tensors[f"{name}.step"] = state["step"]
                tensors.update({f"{name}.{key}": self.full_tensor(name, state[key]) for key in MOMENTS})
        return tensors

    def load_adam_state(self, tensors: Tensors) -> None:
        for name, stepped in self.stepped.items():
            if f"{name}.step" not in tensors:
                continue
            moments = {key: self.local_shard(name, tensors[f"{name}.{key}"]) for key in MOMENTS}
            self.adam.state[stepped] = {"step": tensors[f"{name}.step"].to(stepped.device, copy=True), **moments}

    def close(self) -> None:
        """Lets go of what garbage collection would not free."""
