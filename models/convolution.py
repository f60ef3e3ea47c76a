"""Deep fusion's 3x3 convolution, with nearest 2x upsampling before it if `upsample`, in the least arithmetic.

Wide ones on a CPU use Winograd's F(4x4, 3x3) (Lavin and Gray, 2015): 36 products for a tile of 16 pixels, not 144.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_exporting

WIDE = 256  # input channels; with fewer, transforming the tiles costs what it saves
POINTS = (0, 1, -1, 2, -2)  # at which rows and kernels are evaluated as polynomials; infinity is the sixth


def _evaluating(terms: int) -> np.ndarray:
    return np.vstack([np.vander(POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _transforms(upsample: bool) -> list[np.ndarray]:
    """For a flattened tile of the input, for a flattened kernel, and from their products to a tile of the output."""
    tile, kernel, out = np.linalg.inv(_evaluating(6)).T, _evaluating(3), _evaluating(4)
    if upsample:  # four pixels make the six, and those are then zero at one point: 25 products
        tile = tile @ np.eye(4)[[0, 1, 1, 2, 2, 3]]
        needed = np.abs(tile).sum(1) > 1e-9
        tile, kernel, out = tile[needed], kernel[needed], out[needed]
    return [np.kron(along_one_axis, along_one_axis) for along_one_axis in (tile, kernel, out.T)]


TRANSFORMS = {upsample: [matrix.tolist() for matrix in _transforms(upsample)] for upsample in (False, True)}


def arrange(weight: Tensor, upsample: bool) -> Tensor:
    """The kernel for `convolve`."""
    # The transforms would magnify bf16's rounding, and another runtime has its own convolutions.
    if weight.is_cpu and weight.shape[1] >= WIDE and not (torch.is_autocast_enabled("cpu") or is_exporting()):
        taps = weight.flatten(2).permute(2, 1, 0)  # (9, in, out)
        return torch.tensordot(weight.new_tensor(TRANSFORMS[upsample][1]), taps, 1)
    if not upsample:
        return weight
    # An input pixel fills a 2x2 square, so it meets the sum of the kernel at four shifts. That is one 4x4 transposed
    # convolution, with 4/9 of the arithmetic.
    kernel = F.pad(weight.flip(2, 3).transpose(0, 1), (1, 1, 1, 1))  # (in, out, 5, 5)
    kernel = kernel[:, :, 1:] + kernel[:, :, :-1]
    return kernel[:, :, :, 1:] + kernel[:, :, :, :-1]  # (in, out, 4, 4)


def convolve(x: Tensor, kernel: Tensor, upsample: bool) -> Tensor:
    if kernel.ndim == 3:
        return _by_tiles(x, kernel, upsample)
    if upsample:
        return F.conv_transpose2d(x, kernel, stride=2, padding=1)
    return F.conv2d(x, kernel, padding=1)


def _by_tiles(x: Tensor, kernel: Tensor, upsample: bool) -> Tensor:
    into, _, back = map(x.new_tensor, TRANSFORMS[upsample])
    apart = 2 if upsample else 4
    tiles = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1)).unfold(1, apart + 2, apart).unfold(2, apart + 2, apart)
    batch, rows, columns, channels = tiles.shape[:4]
    spectra = into @ tiles.permute(4, 5, 0, 1, 2, 3).reshape(into.shape[1], -1)
    products = spectra.unflatten(1, (-1, channels)) @ kernel  # (points, tiles, out)
    out = (back @ products.flatten(1)).view(4, 4, batch, rows, columns, -1).permute(2, 3, 0, 4, 1, 5)
    return out.reshape(batch, 4 * rows, 4 * columns, -1).permute(0, 3, 1, 2)
