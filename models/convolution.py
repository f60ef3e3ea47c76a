"""Deep fusion's 3x3 convolution, with nearest 2x upsampling before it if `upsample`, in the least arithmetic."""

import torch
import torch.nn.functional as F
from torch import Tensor


def arrange(weight: Tensor, upsample: bool) -> Tensor:
    """Returns the kernel for `convolve`."""
    if not upsample:
        return weight
    # An input pixel fills a 2x2 square, so it meets the sum of the kernel at four shifts. That is one 4x4 transposed
    # convolution, with 4/9 of the arithmetic.
    kernel = (4 * weight).flip(2, 3).transpose(0, 1).contiguous(memory_format=torch.channels_last)
    return F.avg_pool2d(kernel, 2, stride=1, padding=1)  # (in, out, 4, 4)


def convolve(x: Tensor, kernel: Tensor, upsample: bool) -> Tensor:
    return F.conv_transpose2d(x, kernel, stride=2, padding=1) if upsample else F.conv2d(x, kernel, padding=1)
