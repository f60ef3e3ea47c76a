"""Global fusion's depthwise convolutions. torch's dilated one is slow, and torch.compile transposes for the other."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import kernels


class Depthwise(nn.Conv2d):
    """One filter per channel: 3x3 taps side by side, or if `dilated`, 5x5 taps 3 pixels apart."""

    triton = False

    def __init__(self, width: int, dilated: bool) -> None:
        size, dilation = (5, 3) if dilated else (3, 1)
        super().__init__(width, width, size, padding=size // 2 * dilation, dilation=dilation, groups=width)

    def forward(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        if self.triton:
            return kernels.depthwise.convolve(x, self.weight, self.bias, self.dilation[0])
        if self.dilation[0] == 1 or torch.compiler.is_exporting():  # another runtime has its own kernel
            return super().forward(x)
        # Never in bf16: on some CPUs, with channels-last maps, the weight's gradient comes out as garbage.
        with torch.autocast(x.device.type, enabled=False):
            return _by_phases(x.to(self.weight.dtype), self.weight, self.bias).to(x.dtype)


def _by_phases(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Computes the dilated convolution as an undilated one on 9 interleaved sub-maps, which is faster."""
    batch, channels, height, width = x.shape
    rows, columns = -(-height // 3), -(-width // 3)
    x = F.pad(x.permute(0, 2, 3, 1), (0, 0, 0, 3 * columns - width, 0, 3 * rows - height))
    x = x.reshape(batch, rows, 3, columns, 3, channels).permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
    x = F.conv2d(x.permute(0, 3, 1, 2), weight, bias, padding=2, groups=channels).permute(0, 2, 3, 1)
    x = x.unflatten(0, (batch, 3, 3)).permute(0, 3, 1, 4, 2, 5).reshape(batch, 3 * rows, 3 * columns, channels)
    return x[:, :height, :width].permute(0, 3, 1, 2)
