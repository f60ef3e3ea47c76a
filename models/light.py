"""A generator that learns faster than the paper's on a small budget: normalised, and with no map at the full size."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .convolution import arrange, convolve
from .generator import SLOPE, Arranging, BaseGenerator, add_upsampled, level_widths

STYLE_DIM = 256
SENTENCE_SPREAD = 0.2  # of each value, beside the noise's 1. With more, the caption crowds the noise out
STEM_GAIN = 2  # by which the stem learns faster than the rest


class Convolution(Arranging):
    """A 3x3 convolution, with nearest 2x upsampling before it if `upsample`."""

    def __init__(self, width_in: int, width_out: int, upsample: bool) -> None:
        super().__init__()
        self.conv, self.upsample = nn.Conv2d(width_in, width_out, 3, bias=False), upsample

    def arranged(self) -> list[Tensor]:
        return [arrange(self.conv.weight, self.upsample)]

    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.weights()[0], self.upsample)


class LightBlock(nn.Module):
    """Doubles the map. Twice: each pixel is normalised, scaled and shifted by the style, and convolved."""

    def __init__(self, width_in: int, width_out: int) -> None:
        super().__init__()
        self.shortcut = nn.Conv2d(width_in, width_out, 1) if width_in != width_out else nn.Identity()
        self.layers = nn.ModuleList([Convolution(width_in, width_out, True), Convolution(width_out, width_out, False)])
        self.affines = nn.ModuleList(nn.Linear(STYLE_DIM, 2 * width) for width in (width_in, width_out))
        for parameter in self.affines.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        branch = x
        for affine, layer in zip(self.affines, self.layers, strict=True):
            scale, shift = affine(style)[:, :, None, None].chunk(2, dim=1)
            branch = F.layer_norm(branch.permute(0, 2, 3, 1), branch.shape[1:2]).permute(0, 3, 1, 2)
            branch = layer(F.leaky_relu(torch.addcmul(shift, branch, 1 + scale), SLOPE, inplace=True))
        return add_upsampled(branch, self.shortcut(x))


class LightGenerator(BaseGenerator):
    """Its blocks end at half the image's size, and the last convolution doubles that."""

    def __init__(
        self,
        size: int,
        width: int,
        noise_dim: int,
        sentence_dim: int,
        bf16: bool = False,
        tanh: bool = False,
        grown_from: int | None = None,
    ) -> None:
        widths = level_widths(grown_from or size, width)[:0:-1]
        super().__init__(noise_dim, widths[0], bf16)
        inherited, self.tanh = len(widths) - 1, tanh
        widths += widths[-1:] * (len(level_widths(size, width)) - 1 - len(widths))
        # Sentence vectors share a large mean, and differ little. Calibration sets these from the training captions.
        self.sentence_mean, self.sentence_std = nn.Buffer(torch.zeros(sentence_dim)), nn.Buffer(torch.ones(1))
        self.mapping = nn.Linear(noise_dim + sentence_dim, STYLE_DIM)
        self.blocks = nn.ModuleList(LightBlock(a, b) for a, b in pairwise(widths))
        self.to_rgb, self.rgb_bias = Convolution(widths[-1], 3, True), nn.Parameter(torch.zeros(3))
        with torch.no_grad():
            self.stem.weight *= 0.3 / STEM_GAIN
            self.stem.bias.normal_(0, 0.5 / STEM_GAIN)  # which tells the positions apart from the first step
            self.to_rgb.conv.weight *= 0.5
            for number in range(inherited, len(self.blocks)):
                self.get_parameter(f"blocks.{number}.layers.1.conv.weight").zero_()

    def forward(self, noise: Tensor, sentence: Tensor) -> Tensor:
        sentence = (sentence - self.sentence_mean) * (SENTENCE_SPREAD / self.sentence_std)
        with self._autocast():
            style = F.leaky_relu(self.mapping(torch.cat([noise, sentence], dim=1)), SLOPE)
            x = STEM_GAIN * self.first_map(noise)
            for block in self.blocks:
                x = block(x, style)
            x = self.to_rgb(F.leaky_relu(x, SLOPE, inplace=True)).to(noise.dtype) + self.rgb_bias[:, None, None]
        return x.tanh() if self.tanh else x
