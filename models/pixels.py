"""DF-GAN's discriminator, which judges pixels and is trained from scratch."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .generator import SLOPE, level_widths


class DownBlock(nn.Module):
    """Halves the map. The shortcut pools before its 1x1 convolution, which is the same for a quarter of the work."""

    def __init__(self, width_in: int, width_out: int) -> None:
        super().__init__()
        self.shortcut = nn.Conv2d(width_in, width_out, 1) if width_in != width_out else nn.Identity()
        self.first = nn.Conv2d(width_in, width_out, 4, stride=2, padding=1, bias=False)
        self.second = nn.Conv2d(width_out, width_out, 3, padding=1, bias=False)
        self.gain = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        branch = F.leaky_relu(self.second(F.leaky_relu(self.first(x), SLOPE)), SLOPE)
        return self.shortcut(F.avg_pool2d(x, 2)) + self.gain.to(branch.dtype) * branch


class PixelAdapter(nn.Module):
    """An image to a 4x4 map, 8 times `width` wide."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.from_rgb = nn.Conv2d(3, width, 3, padding=1)
        self.blocks = nn.Sequential(*(DownBlock(a, b) for a, b in pairwise(level_widths(size, width))))

    def forward(self, maps: list[Tensor]) -> Tensor:
        return self.blocks(self.from_rgb(maps[0]))


class PixelAssessor(nn.Module):
    """One score for a 4x4 map. With no `sentence_dim` it is the two-way output's other, unconditional way."""

    def __init__(self, width: int, sentence_dim: int) -> None:
        super().__init__()
        self.joint = nn.Conv2d(8 * width + sentence_dim, 2 * width, 3, padding=1, bias=False)
        self.score = nn.Conv2d(2 * width, 1, 4, bias=False)

    def forward(self, x: Tensor, sentence: Tensor | None = None) -> Tensor:
        if sentence is not None:
            x = torch.cat([x, sentence.to(x.dtype)[:, :, None, None].expand(-1, -1, 4, 4)], dim=1)
        return self.score(F.leaky_relu(self.joint(x), SLOPE)).flatten().to(self.score.weight.dtype)
