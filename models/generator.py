"""The high-capacity generator (section 3.2 of the paper)."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise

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
    """Scales and shifts each channel by the condition, starting as the identity."""

    def __init__(self, condition_dim: int, width: int) -> None:
        super().__init__()
        self.scale = _mlp(condition_dim, width, start=1.0)
        self.shift = _mlp(condition_dim, width, start=0.0)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        return torch.addcmul(self.shift(condition)[:, :, None, None], x, self.scale(condition)[:, :, None, None])


class UpsampleConv(nn.Conv2d):
    """Nearest 2x upsampling, then a 3x3 convolution, as one 4x4 transposed convolution: 4/9 of the arithmetic."""

    def forward(self, x: Tensor) -> Tensor:
        # An input pixel fills a 2x2 square, so it meets the sum of the kernel at four shifts.
        kernel = F.pad(self.weight.flip(2, 3).transpose(0, 1), (1, 1, 1, 1))  # (in, out, 5, 5)
        kernel = kernel[:, :, 1:] + kernel[:, :, :-1]
        kernel = kernel[:, :, :, 1:] + kernel[:, :, :, :-1]  # (in, out, 4, 4)
        return F.conv_transpose2d(x, kernel, self.bias, stride=2, padding=1)


class DeepFusion(nn.Module):
    """Twice affine and leaky ReLU, then a 3x3 convolution."""

    def __init__(self, condition_dim: int, width_in: int, width_out: int, upsample: bool) -> None:
        super().__init__()
        self.affines = nn.ModuleList(Affine(condition_dim, width_in) for _ in range(2))
        self.conv = (UpsampleConv if upsample else nn.Conv2d)(width_in, width_out, 3, padding=1)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        for affine in self.affines:
            x = F.leaky_relu(affine(x, condition), SLOPE)
        return self.conv(x)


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
        return x + super().forward(x) if len(self) else x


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
        return self.fusion(branch) + shortcut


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

    def forward(self, noise: Tensor, sentence: Tensor) -> Tensor:
        # Autocast is entered here because DeepSpeed switches off one that is entered around its engine.
        with torch.autocast(noise.device.type, torch.bfloat16, enabled=self.bf16):
            condition = torch.cat([noise, sentence], dim=1)
            x = self.stem(noise).unflatten(1, (4, 4, -1)).permute(0, 3, 1, 2)  # (batch, width, 4, 4), channels-last
            for block in self.blocks:
                x = block(x, condition)
            x = self.to_rgb(F.leaky_relu(x, SLOPE)).to(noise.dtype)
        return x.tanh() if self.tanh else x
