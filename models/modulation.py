"""Deep fusion's work on each pixel: twice affine and leaky ReLU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import kernels

SLOPE = 0.2


def modulate(x: Tensor, values: Tensor) -> Tensor:
    """`values` is (4, batch, channels): a scale and a shift, and a second scale and shift."""
    if kernels.apply_to(x) and torch.is_grad_enabled():
        return _WithFusedGradients.apply(x, values)
    return _formula(x, values)


def _formula(x: Tensor, values: Tensor) -> Tensor:
    for scale, shift in values.unflatten(0, (2, 2))[..., None, None]:
        x = F.leaky_relu(torch.addcmul(shift, x, scale), SLOPE, inplace=True)
    return x


class _WithFusedGradients(torch.autograd.Function):
    """torch.compile fuses the formula well, but goes over the map thirteen times for its gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor) -> Tensor:
        ctx.save_for_backward(x, values)
        return _formula(x, values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return kernels.modulation.gradients(*ctx.saved_tensors, gradient, SLOPE)
