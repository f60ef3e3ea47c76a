"""How each score's own code turns bytes into a network's input. Each gives floats from 0 to 255."""

import torch
import torch.nn.functional as F
from torch import Tensor

CAPTION_PREFIX = "A photo depicts "  # CLIPScore's, which GigaGAN's evaluation uses


def resize(images: Tensor, size: int, filter: str = "bicubic") -> Tensor:
    """With the bicubic filter it is clean-fid's resize, on the device: antialiased, clipped and not rounded."""
    # On a GPU, channels-last is for the tensor cores, which true fp32 does not use.
    layout = torch.contiguous_format if images.is_cuda else torch.channels_last
    x = images.contiguous(memory_format=layout).float()
    return F.interpolate(x, size, mode=filter, antialias=True).clamp(0, 255)


def as_pillow(images: Tensor, size: int) -> Tensor:
    """Pillow's bicubic resize of bytes, which does the width and then the height, and rounds after each."""
    x = images.float()
    for shape in ((images.shape[2], size), (size, size)):
        x = F.interpolate(x, shape, mode="bicubic", antialias=True).add(0.5).floor().clamp(0, 255)
    return x


def as_gigagan(images: Tensor, size: int) -> Tensor:
    """GigaGAN's code takes bytes to [-1, 1] and back without rounding, which lowers some by a level."""
    levels = ((torch.arange(256) / 255 * 2 - 1 + 1) * 127.5).floor()  # on the CPU, as there
    return as_pillow(levels.to(images.device, non_blocking=True)[images.int()], size)


def as_galip(images: Tensor, size: int) -> Tensor:
    """GALIP's code takes the nearest pixel, and maps [-1, 1] to [0, 1] twice, so CLIP sees no level below grey."""
    return (F.interpolate(images.float(), size, mode="nearest") + 255) / 2
