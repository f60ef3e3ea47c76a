"""Twice affine and leaky ReLU in one pass over the map, and all five of its gradients in another.

It is an operator, not an `autograd.Function`, to which torch 2.11's compiler can hand zeros for its gradient.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiles import channels_last, like, rounds_for, tiling


@triton.jit
def _values(values: tl.tensor, channel: tl.tensor, C: tl.constexpr) -> tuple:
    """Loads the two scales and shifts of this program's image, from (4, batch, C)."""
    own = ()  # type: tuple
    for i in tl.static_range(4):
        at = values + (i * tl.num_programs(2) + tl.program_id(2)) * C + channel
        own += (tl.load(at, mask=channel < C, other=0.0).to(tl.float32),)
    return own


@triton.jit
def _places(
    tile: tl.tensor, channel: tl.tensor, PIXELS: tl.constexpr, C: tl.constexpr, TILE_P: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a tile's offsets in the map, and the mask of those that lie within this program's image."""
    pixel = tile * TILE_P + tl.arange(0, TILE_P)[:, None]
    return (tl.program_id(2).to(tl.int64) * PIXELS + pixel) * C + channel, (pixel < PIXELS) & (channel < C)


@triton.jit
def modulate_kernel(
    x: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    SLOPE: tl.constexpr,
    ROUNDS: tl.constexpr,
    PIXELS: tl.constexpr,
    C: tl.constexpr,
    TILE_P: tl.constexpr,
    TILE_C: tl.constexpr,
) -> None:
    channel = tl.program_id(1) * TILE_C + tl.arange(0, TILE_C)[None, :]
    scale_1, shift_1, scale_2, shift_2 = _values(values, channel, C)
    for tile in range(ROUNDS):
        place, live = _places(tl.program_id(0) * ROUNDS + tile, channel, PIXELS, C, TILE_P)
        y = tl.load(x + place, mask=live, other=0.0).to(tl.float32) * scale_1 + shift_1
        y = y * tl.where(y > 0, 1.0, SLOPE) * scale_2 + shift_2
        tl.store(out + place, (y * tl.where(y > 0, 1.0, SLOPE)).to(out.dtype.element_ty), mask=live)


@triton.jit
def gradient_kernel(
    x: tl.tensor,
    values: tl.tensor,
    gradient: tl.tensor,
    by_x: tl.tensor,
    sums: tl.tensor,  # (programs for one image, 4, batch, C)
    SLOPE: tl.constexpr,
    ROUNDS: tl.constexpr,
    PIXELS: tl.constexpr,
    C: tl.constexpr,
    TILE_P: tl.constexpr,
    TILE_C: tl.constexpr,
) -> None:
    channel = tl.program_id(1) * TILE_C + tl.arange(0, TILE_C)[None, :]
    scale_1, shift_1, scale_2, shift_2 = _values(values, channel, C)
    zeros = tl.zeros((TILE_P, TILE_C), tl.float32)
    totals = (zeros, zeros, zeros, zeros)
    for tile in range(ROUNDS):
        place, live = _places(tl.program_id(0) * ROUNDS + tile, channel, PIXELS, C, TILE_P)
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
        at = sums + ((tl.program_id(0) * 4 + i) * tl.num_programs(2) + tl.program_id(2)) * C + channel
        tl.store(at, tl.sum(totals[i], 0)[None, :], mask=channel < C)


def _plan(x: Tensor) -> tuple[tuple[int, int, int], tuple[int, ...]]:
    """Returns the launch grid, and the kernels' last five arguments."""
    batch, channels, height, width = x.shape
    tile, across = tiling(x)
    tiles = triton.cdiv(height * width, tile[0])
    rounds = min(tiles, rounds_for(batch * tiles * across))
    return (triton.cdiv(tiles, rounds), across, batch), (rounds, height * width, channels, *tile)


@torch.library.custom_op("tiger::modulate", mutates_args=())
def modulate(x: Tensor, values: Tensor, slope: float) -> Tensor:
    (grid, sizes), out = _plan(x), like(x)
    with torch.cuda.device_of(x):
        modulate_kernel[grid](channels_last(x), values.contiguous(), out, slope, *sizes)
    return out


@torch.library.custom_op("tiger::modulate_gradients", mutates_args=())
def gradients(x: Tensor, values: Tensor, gradient: Tensor, slope: float) -> tuple[Tensor, Tensor]:
    """Returns the gradients by `x` and by `values`, each in its input's dtype."""
    (grid, sizes), by_x = _plan(x), like(x)
    sums = x.new_empty((grid[0], *values.shape), dtype=torch.float32)
    with torch.cuda.device_of(x):
        gradient_kernel[grid](channels_last(x), values.contiguous(), channels_last(gradient), by_x, sums, slope, *sizes)
    return by_x, sums.sum(0).to(values.dtype)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.slope = inputs[2]


modulate.register_autograd(lambda ctx, g: (*gradients(*ctx.saved_tensors, g, ctx.slope), None), setup_context=_save)
modulate.register_fake(lambda x, *_: like(x))
gradients.register_fake(lambda x, values, *_: (like(x), values.new_empty(values.shape)))
