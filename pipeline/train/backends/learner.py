"""A network with its optimiser. As it stands it holds everything on every rank; back ends override what they shard."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

Tensors = dict[str, Tensor]
BETAS = (0.0, 0.9)
MOMENTS = ("exp_avg", "exp_avg_sq")


class Learner:
    def __init__(self, module: nn.Module, rate: float) -> None:
        self.module = module
        self.parameters: dict[str, Any] = dict(module.named_parameters())
        self.adam: Any = torch.optim.Adam(self.parameters.values(), rate, BETAS, fused=True)

    def forward(self, *inputs: Any, last: bool) -> Any:
        """Gradients need only be exchanged in the backward pass of the `last` micro-batch."""
        raise NotImplementedError

    def backward(self, loss: Tensor, last: bool) -> None:
        """Adds to the gradient, which ends as the mean over the ranks."""
        loss.backward()

    def step(self) -> Tensor:
        """Applies the gradient and returns its norm, which all ranks share. If that is not finite, nothing changes."""
        norm = self.gradient_norm()
        self.adam.found_inf = (~norm.isfinite()).float()  # fused Adam reads it on the device, so nothing waits
        self.adam.step()
        self.adam.zero_grad()
        return norm

    def gradient_norm(self) -> Tensor:
        return nn.utils.get_total_norm([p.grad for p in self.parameters.values()])

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """For calling the bare module inside another network's loss, which must leave no gradient here."""
        self.module.requires_grad_(False)
        yield
        self.module.requires_grad_(True)

    def pieces(self) -> Tensors:
        """This rank's part of each weight."""
        return {name: parameter.detach() for name, parameter in self.parameters.items()}

    def piece(self, name: str, whole: Tensor) -> Tensor:
        """A copy of this rank's part of something that is shaped like the weight `name`."""
        return whole.to(self.parameters[name], copy=True)

    def whole(self, name: str, piece: Tensor) -> Tensor:
        """The reverse of `piece`. All ranks must call it together."""
        return piece

    def adam_state(self) -> Tensors:
        """Whole, as `NAME.exp_avg`, `NAME.exp_avg_sq` and `NAME.step`; nothing before the first step."""
        tensors = {}
        for name, parameter in self.parameters.items() if self.adam.state else ():
            state = self.adam.state[parameter]
            tensors[f"{name}.step"] = state["step"]
            tensors.update({f"{name}.{key}": self._whole_moment(name, state[key]) for key in MOMENTS})
        return tensors

    def load_adam_state(self, tensors: Tensors) -> None:
        for name, parameter in self.parameters.items():
            moments = {key: self._moment(name, tensors[f"{name}.{key}"]) for key in MOMENTS}
            self.adam.state[parameter] = {"step": tensors[f"{name}.step"].to(parameter.device, copy=True), **moments}

    def _moment(self, name: str, whole: Tensor) -> Tensor:
        return self.piece(name, whole)

    def _whole_moment(self, name: str, moment: Tensor) -> Tensor:
        return moment
