"""The high-capacity generator (section 3.2 of the paper)."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .depthwise import DilatedDepthwise

SLOPE = 0.2


def _mlp(condition_dim: int, width: int, start: float) -> nn.Sequential:
    last = nn.Linear(width, width)
    nn.init.zeros_(last.weight)
    nn.init.constant_(last.bias, start)
    return nn.Sequential(nn.Linear(condition_dim, width), nn.ReLU(), last)


class Affine(nn.Module):
    """The two MLPs that scale and shift each channel by the condition, starting as the identity."""

    def __init__(self, condition_dim: int, width: int) -> None:
        super().__init__()
        self.scale = _mlp(condition_dim, width, start=1.0)
        self.shift = _mlp(condition_dim, width, start=0.0)


class DeepFusion(nn.Module):
    """Twice affine and leaky ReLU, then a 3x3 convolution, with nearest 2x upsampling before it if `upsample`."""

    def __init__(self, condition_dim: int, width_in: int, width_out: int, upsample: bool) -> None:
        super().__init__()
        self.affines = nn.ModuleList(Affine(condition_dim, width_in) for _ in range(2))
        self.conv, self.upsample = nn.Conv2d(width_in, width_out, 3, padding=1), upsample
        self.fixed: list[Tensor] | None = None

    def arranged(self) -> list[Tensor]:
        """The weights as `forward` uses them: the kernel, and each layer of the four MLPs stacked."""
        kernel: Tensor = self.conv.weight
        if self.upsample:
            # An input pixel fills a 2x2 square, so it meets the sum of the kernel at four shifts. That is one 4x4
            # transposed convolution, with 4/9 of the arithmetic.
            kernel = F.pad(kernel.flip(2, 3).transpose(0, 1), (1, 1, 1, 1))  # (in, out, 5, 5)
            kernel = kernel[:, :, 1:] + kernel[:, :, :-1]
            kernel = kernel[:, :, :, 1:] + kernel[:, :, :, :-1]  # (in, out, 4, 4)
        mlps: list[Any] = [mlp for affine in self.affines for mlp in (affine.scale, affine.shift)]
        first, second = ([mlp[i] for mlp in mlps] for i in (0, 2))
        return [
            kernel,
            torch.cat([layer.weight for layer in first]),
            torch.cat([layer.bias for layer in first]),
            torch.stack([layer.weight for layer in second]),
            torch.stack([layer.bias for layer in second]),
        ]

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        kernel, weight, bias, last_weight, last_bias = self.fixed or self.arranged()
        hidden = F.relu(F.linear(condition, weight, bias)).unflatten(1, (4, -1)).transpose(0, 1)  # (4, batch, width)
        values = torch.baddbmm(last_bias[:, None], hidden, last_weight.mT)[..., None, None]
        for scale, shift in ((values[0], values[1]), (values[2], values[3])):
            x = F.leaky_relu(torch.addcmul(shift, x, scale), SLOPE, inplace=True)
        if self.upsample:
            return F.conv_transpose2d(x, kernel, self.conv.bias, stride=2, padding=1)
        return F.conv2d(x, kernel, self.conv.bias, padding=1)


class GlobalFusion(nn.Sequential):
    """Depthwise 3x3, dilated depthwise 5x5 and 1x1, added to the input. Multiplied in, it saturates or diverges.

    Of the `parts` that it has, the last starts at zero. With none, it is DF-GAN's block.
    """

    def __init__(self, width: int, parts: Sequence[str]) -> None:
        makers = {
            "local": lambda: nn.Conv2d(width, width, 3, padding=1, groups=width),
            "dilated": lambda: DilatedDepthwise(width),
            "mix": lambda: nn.Conv2d(width, width, 1),
        }
        super().__init__(OrderedDict((part, makers[part]()) for part in parts))
        for parameter in self[-1].parameters() if parts else ():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).add_(x) if len(self) else x


class HFBlock(nn.Module):
    """Doubles the map. What treats each pixel alone (the shortcut, the first affines) runs before the upsampling."""

    def __init__(self, condition_dim: int, width_in: int, width_out: int, depth: int, parts: Sequence[str]) -> None:
        super().__init__()
        self.shortcut = nn.Conv2d(width_in, width_out, 1) if width_in != width_out else nn.Identity()
        self.deep = nn.ModuleList(
            DeepFusion(condition_dim, width_out if i else width_in, width_out, upsample=not i) for i in range(depth)
        )
        self.fusion = GlobalFusion(width_out, parts)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        branch = x
        for deep in self.deep:
            branch = deep(branch, condition)
        shortcut = self.shortcut(x)
        with torch.autocast(x.device.type, enabled=False):  # CUDA's autocast would widen the upsampled map to fp32
            shortcut = F.interpolate(shortcut, scale_factor=2.0)
        return self.fusion(branch).add_(shortcut)


def level_widths(size: int, width: int) -> list[int]:
    """The maps' widths, from `size` px down to 4."""
    return [width * min(8, 2**level) for level in range((size // 4).bit_length())]


class Generator(nn.Module):
    """Noise and a sentence vector to a picture in about [-1, 1]: without `tanh`, clamp it for display."""

    def __init__(
        self,
        size: int,
        width: int,
        noise_dim: int,
        sentence_dim: int,
        bf16: bool = False,
        deep_fusions: int = 2,
        global_fusion: Sequence[str] = ("local", "dilated", "mix"),
        tanh: bool = False,
    ) -> None:
        super().__init__()
        widths, self.tanh = level_widths(size, width)[::-1], tanh
        self.noise_dim = noise_dim
        self.bf16 = bf16
        self.stem = nn.Linear(noise_dim, 4 * 4 * widths[0])
        self.blocks = nn.ModuleList(
            HFBlock(noise_dim + sentence_dim, a, b, deep_fusions, global_fusion) for a, b in pairwise(widths)
        )
        self.to_rgb = nn.Conv2d(width, 3, 3, padding=1)

    def for_drawing(self) -> Self:
        """Arranges the weights once, where they are now, and not in every call. It cannot be trained afterwards."""
        dtype = torch.bfloat16 if self.bf16 else self.stem.weight.dtype
        for module in self.requires_grad_(False).modules():
            if isinstance(module, DeepFusion):
                kernel, *rest = (tensor.to(dtype) for tensor in module.arranged())
                module.fixed = [kernel.contiguous(memory_format=torch.channels_last), *rest]
        return self

    def forward(self, noise: Tensor, sentence: Tensor) -> Tensor:
        # Autocast is entered here because DeepSpeed switches off one that is entered around its engine.
        with torch.autocast(noise.device.type, torch.bfloat16, enabled=self.bf16):
            condition = torch.cat([noise, sentence], dim=1)
            x = self.stem(noise).unflatten(1, (4, 4, -1)).permute(0, 3, 1, 2)  # (batch, width, 4, 4), channels-last
            for block in self.blocks:
                x = block(x, condition)
            x = self.to_rgb(F.leaky_relu(x, SLOPE, inplace=True)).to(noise.dtype)
        return x.tanh() if self.tanh else x
