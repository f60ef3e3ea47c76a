"""All five gradients of twice affine and leaky ReLU, in one pass over the map and its gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiles import channels_last, rounds_for, tiling


@triton.jit
def gradient_kernel(
    x: tl.tensor,
    values: tl.tensor,  # (4, batch, C)
    gradient: tl.tensor,
    by_x: tl.tensor,
    sums: tl.tensor,  # (programs for one picture, 4, batch, C)
    rounds: tl.tensor,
    SLOPE: tl.constexpr,
    PIXELS: tl.constexpr,
    C: tl.constexpr,
    TILE_P: tl.constexpr,
    TILE_C: tl.constexpr,
) -> None:
    picture, apart = tl.program_id(2), tl.num_programs(2) * C
    channel = tl.program_id(1) * TILE_C + tl.arange(0, TILE_C)
    own, real = values + picture * C + channel, channel < C
    scale_1 = tl.load(own, mask=real, other=0.0).to(tl.float32)[None, :]
    shift_1 = tl.load(own + apart, mask=real, other=0.0).to(tl.float32)[None, :]
    scale_2 = tl.load(own + 2 * apart, mask=real, other=0.0).to(tl.float32)[None, :]
    shift_2 = tl.load(own + 3 * apart, mask=real, other=0.0).to(tl.float32)[None, :]
    zeros = tl.zeros((TILE_P, TILE_C), tl.float32)
    totals = (zeros, zeros, zeros, zeros)
    for tile in range(rounds):
        pixel = (tl.program_id(0) * rounds + tile) * TILE_P + tl.arange(0, TILE_P)[:, None]
        place, live = (picture.to(tl.int64) * PIXELS + pixel) * C + channel[None, :], (pixel < PIXELS) & real[None, :]
        first = tl.load(x + place, mask=live, other=0.0).to(tl.float32)
        outer = tl.load(gradient + place, mask=live, other=0.0).to(tl.float32)
        second = first * scale_1 + shift_1
        slope = tl.where(second > 0, 1.0, SLOPE)
        second *= slope
        outer *= tl.where(second * scale_2 + shift_2 > 0, 1.0, SLOPE)
        inner = outer * scale_2 * slope
        tl.store(by_x + place, (inner * scale_1).to(by_x.dtype.element_ty), mask=live)
        totals = (totals[0] + inner * first, totals[1] + inner, totals[2] + outer * second, totals[3] + outer)
    for i in tl.static_range(4):
        tl.store(sums + (tl.program_id(0) * 4 + i) * apart + picture * C + channel, tl.sum(totals[i], 0), mask=real)


@torch.library.custom_op("tiger::modulation_gradients", mutates_args=())
def gradients(x: Tensor, values: Tensor, gradient: Tensor, slope: float) -> tuple[Tensor, Tensor]:
    """By `x` and by `values`, each in its own type."""
    batch, channels, pixels = *x.shape[:2], x.shape[2] * x.shape[3]
    tile, across = tiling(x)
    tiles = triton.cdiv(pixels, tile[0])
    rounds = min(tiles, rounds_for(batch * tiles * across))
    by_x = torch.empty_like(x, memory_format=torch.channels_last)
    sums = x.new_empty((triton.cdiv(tiles, rounds), *values.shape), dtype=torch.float32)
    with torch.cuda.device_of(x):
        inputs = channels_last(x), values.contiguous(), channels_last(gradient)
        gradient_kernel[len(sums), across, batch](*inputs, by_x, sums, rounds, slope, pixels, channels, *tile)
    return by_x, sums.sum(0).to(values.dtype)


gradients.register_fake(
    lambda x, values, *_: (torch.empty_like(x, memory_format=torch.channels_last), values.new_empty(values.shape))
)
