"""Holds this device's fast paths to the plain formula. Each figure is an error relative to the plain result's norm."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...models import kernels
from ...models.depthwise import Depthwise
from ...models.generator import modulate
from ..config import Config
from ..drawing import Tiger
from ..errors import TigerError
from ..pretrained import load_text_encoder
from ..train.networks import build_generator
from . import plain

SHAPES = ((2, 64, 256, 256), (3, 512, 8, 8), (2, 70, 17, 13))
ROUNDING = {torch.float32: 1e-4, torch.bfloat16: 1e-2}
PICTURE_ERROR = 0.05  # of a whole generator in bf16


def check(config: Config, device: torch.device) -> dict[str, float]:
    """Each kernel's figure is the worst of its output and its gradients."""
    errors = {}
    for dtype, limit in ROUNDING.items():
        found = [kernel_errors(shape, dtype, device) for shape in SHAPES]
        for name in found[0]:
            errors[f"{name} in {str(dtype).removeprefix('torch.')}"] = max(one[name] for one in found), limit
    errors["a drawn picture"] = _picture_error(config, device), PICTURE_ERROR
    if wrong := [f"{name} ({error:.2g})" for name, (error, limit) in errors.items() if not error <= limit]:
        raise TigerError(
            f"The fast path is wrong on this machine: {', '.join(wrong)}. Do not train on it; report this."
        )
    return {name: error for name, (error, _) in errors.items()}


def kernel_errors(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> dict[str, float]:
    x, upstream = (_eighths(shape).to(device, dtype, memory_format=torch.channels_last) for _ in range(2))
    errors = {}
    if kernels.apply_to(x.requires_grad_()):
        values = _eighths((4, *shape[:2])).to(x).requires_grad_()
        errors["modulation"] = _worst(modulate(x, values), plain.modulate, [x, values], upstream)
    for name, layer in {"local": Depthwise(shape[1], False), "dilated": Depthwise(shape[1], True)}.items():
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            found = layer.to(device)(x)
        formula = partial(F.conv2d, padding="same", dilation=layer.dilation, groups=shape[1])
        errors[name] = _worst(found, formula, [x, *layer.parameters()], upstream)
    return errors


def _eighths(shape: Sequence[int]) -> Tensor:
    """Odd ones, from -15 to 15. No rounding then takes a value across leaky ReLU's kink, where its gradient jumps."""
    return (2 * torch.randint(-8, 8, shape) + 1) / 8


def _worst(found: Tensor, formula: Callable[..., Tensor], inputs: list[Tensor], upstream: Tensor) -> float:
    wide = [tensor.detach().double().contiguous().requires_grad_() for tensor in inputs]
    expected = formula(*wide)
    ours = [found, *torch.autograd.grad(found, inputs, upstream)]
    return max(map(_error, ours, [expected, *torch.autograd.grad(expected, wide, upstream.double())]))


def _error(found: Tensor, expected: Tensor) -> float:
    return float(((found.double() - expected).norm() / expected.double().norm()).detach().nan_to_num(1e9))


@torch.no_grad()
def _picture_error(config: Config, device: torch.device) -> float:
    """Over enough calls that the last are replayed from a CUDA graph, each with another prompt and noise."""
    text = load_text_encoder(config).to(device)
    generator = build_generator(config, text.dim).to(device)
    for parameter in generator.parameters():  # what starts at zero would hide whole branches
        if not parameter.any():
            parameter.normal_(0, 0.3 * parameter[0].numel() ** -0.5)
    tiger, errors = Tiger.from_weights(config, generator.state_dict(), text, device), []
    for number in range(6 if device.type == "cuda" else 1):
        tokens, noise = (
            text.tokenize([f"picture {number}"]).to(device),
            torch.randn(1, generator.noise_dim, device=device),
        )
        expected = plain.generate(generator, noise, plain.encode(text, tokens)).clamp(-1, 1)
        errors.append(_error(tiger.paint(tokens, noise).permute(0, 3, 1, 2) / 127.5 - 1, expected))
    return max(errors)
