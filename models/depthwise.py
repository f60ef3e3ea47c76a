"""Global fusion's dilated depthwise convolution, which torch runs slowly on a GPU and, in bf16, wrongly on a CPU."""

from importlib.util import find_spec

import torch
from torch import Tensor, nn

HAS_TRITON = find_spec("triton") is not None  # torch brings it on Linux only
if HAS_TRITON:
    from .kernels import dilated_depthwise


class DilatedDepthwise(nn.Conv2d):
    """5x5 taps, 3 pixels apart, one filter per channel."""

    def __init__(self, width: int) -> None:
        super().__init__(width, width, 5, padding=6, dilation=3, groups=width)

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda and HAS_TRITON:
            assert self.bias is not None
            return dilated_depthwise(x, self.weight, self.bias)
        # Never in bf16: on a CPU, with channels-last maps, the weight's gradient would be garbage.
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.to(self.weight.dtype)).to(x.dtype)
