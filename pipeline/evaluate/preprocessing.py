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
    """Pillow's bicubic resize of squares, which does the width and then the height, and rounds after each."""
    identity = torch.eye(side := images.shape[-1], dtype=torch.float64, device=images.device)
    weights = F.interpolate(identity[None, None], (side, size), mode="bicubic", antialias=True)[0, 0]
    weights = (weights * 2**22).round() / 2**22  # its fixed point, which decides the many ties
    x = images.double()
    for _ in range(2):
        x = (x @ weights + 0.5).floor().clamp(0, 255).mT
    return x.float()


def as_gigagan(images: Tensor, size: int) -> Tensor:
    """GigaGAN's code takes bytes to [-1, 1] and back without rounding, which lowers some by a level."""
    levels = ((torch.arange(256) / 255 * 2 - 1 + 1) * 127.5).floor()  # on the CPU, as there
    return as_pillow(levels.to(images.device, non_blocking=True)[images.int()], size)


def as_galip(images: Tensor, size: int) -> Tensor:
    """GALIP's code takes the nearest pixel, and maps [-1, 1] to [0, 1] twice, so CLIP sees no level below grey."""
    return (F.interpolate(images.float(), size, mode="nearest") + 255) / 2
