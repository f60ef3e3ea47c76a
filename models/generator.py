"""The high-capacity generator (section 3.2 of the paper)."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import kernels
from .convolution import arrange, convolve
from .depthwise import Depthwise

SLOPE = 0.2


def modulate(x: Tensor, values: Tensor, triton: bool = False) -> Tensor:
    """Applies an affine and a leaky ReLU, twice. `values` is (4, batch, width): scale, shift, scale, shift."""
    # torch.compile fuses the formula into the pass before it, but takes thirteen passes for its gradients.
    if triton and (torch.is_grad_enabled() or not torch.compiler.is_compiling()):
        return kernels.modulation.modulate(x, values, SLOPE)
    for scale, shift in values.unflatten(0, (2, 2))[..., None, None]:
        x = F.leaky_relu(torch.addcmul(shift, x, scale), SLOPE, inplace=True)
    return x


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


class Arranging(nn.Module):
    """A module that rearranges its weights for each pass, or once for inference."""

    fixed: list[Tensor] | None = None

    def arranged(self) -> list[Tensor]:
        raise NotImplementedError

    def weights(self) -> list[Tensor]:
        return self.fixed if self.fixed and not torch.compiler.is_exporting() else self.arranged()


class DeepFusion(Arranging):
    """Twice affine and leaky ReLU, then a 3x3 convolution, with nearest 2x upsampling before it if `upsample`."""

    triton = False

    def __init__(self, condition_dim: int, width_in: int, width_out: int, upsample: bool) -> None:
        super().__init__()
        self.affines = nn.ModuleList(Affine(condition_dim, width_in) for _ in range(2))
        self.conv, self.upsample = nn.Conv2d(width_in, width_out, 3, padding=1), upsample

    def arranged(self) -> list[Tensor]:
        """The weights as `forward` uses them: the kernel, and each layer of the four MLPs stacked."""
        mlps: list[Any] = [mlp for affine in self.affines for mlp in (affine.scale, affine.shift)]
        first, second = ([mlp[i] for mlp in mlps] for i in (0, 2))
        return [
            arrange(self.conv.weight, self.upsample),
            torch.cat([layer.weight for layer in first]),
            torch.cat([layer.bias for layer in first]),
            torch.stack([layer.weight for layer in second]),
            torch.stack([layer.bias for layer in second]),
        ]

    def forward(self, x: Tensor, condition: Tensor, pending_bias: Tensor | None = None) -> Tensor:
        """Leaves its own bias for the next module to add. `x`'s `pending_bias` goes into the shift, saving a pass."""
        kernel, weight, bias, last_weight, last_bias = self.weights()
        hidden = F.relu(F.linear(condition, weight, bias)).unflatten(1, (4, -1)).transpose(0, 1)  # (4, batch, width)
        values = torch.baddbmm(last_bias[:, None], hidden, last_weight.mT)
        if pending_bias is not None:
            values = torch.stack([values[0], (values[1] + values[0] * pending_bias).to(values.dtype), *values[2:]])
        return convolve(modulate(x, values, self.triton), kernel, self.upsample)


class GlobalFusion(nn.Sequential):
    """Depthwise 3x3, dilated depthwise 5x5 and 1x1, added to the input. Multiplied in, it saturates or diverges.

    Of the `parts` that it has, the last starts at zero. With none, it is DF-GAN's block.
    """

    def __init__(self, width: int, parts: Sequence[str]) -> None:
        makers = {
            "local": lambda: Depthwise(width, dilated=False),
            "dilated": lambda: Depthwise(width, dilated=True),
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
        branch, pending_bias = x, cast(Any, None)
        for deep in cast(Sequence[DeepFusion], self.deep):
            branch, pending_bias = deep(branch, condition, pending_bias), deep.conv.bias
        branch = branch + pending_bias.to(branch.dtype)[:, None, None]
        return add_upsampled(self.fusion(branch), self.shortcut(x))


def add_upsampled(large: Tensor, small: Tensor) -> Tensor:
    """Adds a nearest-upsampled map by broadcasting. Compiled, `interpolate`'s gradient would use fp32 atomics."""
    squares = large.permute(0, 2, 3, 1).unflatten(2, (-1, 2)).unflatten(1, (-1, 2))  # (batch, rows, 2, columns, 2, C)
    squares = squares + small.permute(0, 2, 3, 1)[:, :, None, :, None]
    return squares.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


def level_widths(size: int, width: int) -> list[int]:
    """The maps' widths, from `size` px down to 4."""
    return [width * min(8, 2**level) for level in range((size // 4).bit_length())]


class BaseGenerator(nn.Module):
    """Noise and a sentence vector to an image in about [-1, 1]: without `tanh`, clamp it for display."""

    def __init__(self, noise_dim: int, first_width: int, bf16: bool) -> None:
        super().__init__()
        self.noise_dim, self.bf16 = noise_dim, bf16
        self.stem = nn.Linear(noise_dim, 4 * 4 * first_width)

    def first_map(self, noise: Tensor) -> Tensor:
        return self.stem(noise).unflatten(1, (4, 4, -1)).permute(0, 3, 1, 2)  # (batch, width, 4, 4), channels-last

    @property
    def device(self) -> torch.device:
        return self.stem.weight.device

    def tensors(self) -> list[Tensor]:
        """Returns the weights, and the copies of them that `for_inference` made."""
        arranged = (module.fixed or () for module in self.modules() if isinstance(module, Arranging))
        return [*self.parameters(), *chain.from_iterable(arranged)]

    def use_triton(self, triton: bool) -> Self:
        for module in self.modules():
            if isinstance(module, DeepFusion | Depthwise):
                module.triton = triton
        return self

    def for_inference(self) -> Self:
        """Arranges the weights once, where they are now, and not in every call. It cannot be trained afterwards."""
        dtype = torch.bfloat16 if self.bf16 else self.stem.weight.dtype
        with self._autocast():
            for module in self.eval().requires_grad_(False).modules():
                if isinstance(module, Arranging):
                    module.fixed = [
                        tensor.to(dtype, memory_format=torch.channels_last if tensor.ndim == 4 else None)
                        for tensor in module.arranged()
                    ]
        return self

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)


class Generator(BaseGenerator):
    """The paper's generator."""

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
        grown_from: int | None = None,
    ) -> None:
        """One that is `grown_from` a smaller size has that model's blocks, and more that at first only enlarge."""
        widths = level_widths(grown_from or size, width)[::-1]
        super().__init__(noise_dim, widths[0], bf16)
        inherited, self.tanh = len(widths) - 1, tanh
        widths += [width] * (len(level_widths(size, width)) - len(widths))
        self.blocks = nn.ModuleList(
            HFBlock(noise_dim + sentence_dim, a, b, deep_fusions, global_fusion) for a, b in pairwise(widths)
        )
        for block in cast(Any, self.blocks[inherited:]):
            for parameter in block.deep[-1].conv.parameters():
                nn.init.zeros_(parameter)
        self.to_rgb = nn.Conv2d(width, 3, 3, padding=1)

    def forward(self, noise: Tensor, sentence: Tensor) -> Tensor:
        # Autocast is entered here because DeepSpeed switches off one that is entered around its engine.
        with self._autocast():
            condition = torch.cat([noise, sentence], dim=1)
            x = self.first_map(noise)
            for block in self.blocks:
                x = block(x, condition)
            x = self.to_rgb(F.leaky_relu(x, SLOPE, inplace=True)).to(noise.dtype)
        return x.tanh() if self.tanh else x
