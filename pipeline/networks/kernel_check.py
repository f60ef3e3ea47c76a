"""Holds each Triton kernel to torch's own operations in fp64, which is far tighter than a whole step can be held."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...models.depthwise import Depthwise
from ...models.generator import modulate
from .fastpath import FastPath, check_errors, relative_error

SHAPE = (2, 40, 17, 13)  # with part-filled tiles every way
ROUNDING = {torch.float32: 1e-4, torch.bfloat16: 1e-2}


def check_kernels(path: FastPath, dtype: torch.dtype, device: torch.device) -> None:
    if path.triton:
        errors = kernel_errors(SHAPE, dtype, device)
        check_errors({f"the {name} kernel": (error, ROUNDING[dtype]) for name, error in errors.items()})


@torch.enable_grad()
def kernel_errors(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> dict[str, float]:
    """Each kernel's figure is the worst relative error of its output and its gradients."""
    x, upstream = (_eighths(shape).to(device, dtype, memory_format=torch.channels_last) for _ in range(2))
    values = _eighths((4, *shape[:2])).to(x).requires_grad_()
    errors = {"modulation": _worst(modulate(x.requires_grad_(), values, True), modulate, [x, values], upstream)}
    for name, layer in {"local": Depthwise(shape[1], False), "dilated": Depthwise(shape[1], True)}.items():
        layer.triton = True
        formula = partial(F.conv2d, padding="same", dilation=layer.dilation, groups=shape[1])
        errors[name] = _worst(layer.to(device)(x), formula, [x, *layer.parameters()], upstream)
    return errors


def _eighths(shape: Sequence[int]) -> Tensor:
    """Returns random odd eighths, which no rounding takes across leaky ReLU's kink, where its gradient jumps."""
    return (2 * torch.randint(-8, 8, shape) + 1) / 8


def _worst(found: Tensor, formula: Callable[..., Tensor], inputs: list[Tensor], upstream: Tensor) -> float:
    wide = [tensor.detach().double().contiguous().requires_grad_() for tensor in inputs]
    expected = formula(*wide)
    ours = [found, *torch.autograd.grad(found, inputs, upstream)]
    return max(map(relative_error, ours, [expected, *torch.autograd.grad(expected, wide, upstream.double())]))
