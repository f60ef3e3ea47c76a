"""How a map is dealt out to programs of 128 threads. A tile is some places by some channels."""

import torch
import triton
from torch import Tensor

TILE = 1024  # 8 channels for each thread, which is one load
MOST_ROUNDS = 64
PROGRAMS = 512  # enough to fill a GPU


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.channels_last)


def tiling(x: Tensor, size: int = TILE) -> tuple[tuple[int, int], int]:
    """Returns a tile's shape, as pixels by channels, and how many tiles span the channels."""
    channels = min(64, triton.next_power_of_2(x.shape[1]))
    return (size // channels, channels), triton.cdiv(x.shape[1], channels)


def rounds_for(tiles: int) -> int:
    """Returns how many tiles one program accumulates before it reduces across its threads, which is slow."""
    return min(MOST_ROUNDS, triton.cdiv(tiles, PROGRAMS))
