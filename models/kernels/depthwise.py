"""A depthwise convolution of K x K taps, D pixels apart, that keeps the map's size.

Pixels D rows apart share most of their taps, so the unit of work is a strip: four such pixels of one column. For each
column of taps, K + 3 loads then serve all four, in place of 4 K. A program takes a tile of strips by channels.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiles import TILE, channels_last, like, rounds_for, tiling


@triton.jit
def _strips(
    tile: tl.tensor, count: tl.tensor, H: tl.constexpr, W: tl.constexpr, D: tl.constexpr, TILE_S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns each strip's first pixel: its index in the batch, its row and its column. 4 D rows hold D strips."""
    strip = tile * TILE_S + tl.arange(0, TILE_S)
    per_column: tl.constexpr = (H + 4 * D - 1) // (4 * D) * D
    column, level = strip % W, strip // W % per_column
    row = tl.where(strip < count, level // D * 4 * D + level % D, H + 2 * D)  # past the batch's end, no tap is inside
    return ((strip // W // per_column).to(tl.int64) * H + row) * W + column, row, column


@triton.jit
def _column(
    at: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    REACH: tl.constexpr,
    D: tl.constexpr,
    H: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tuple:
    """A strip's four pixels, with REACH more above and below. Outside its own image, they are zero."""
    pixels = ()  # type: tuple
    for i in tl.static_range(4 + 2 * REACH):
        inside = (row + (i - REACH) * D >= 0) & (row + (i - REACH) * D < H)
        pixels += (tl.load(at + (i - REACH) * D * STRIDE, mask=live & inside[:, None], other=0.0).to(tl.float32),)
    return pixels


@triton.jit
def convolve_kernel(
    x: tl.tensor,
    taps: tl.tensor,  # (K columns, K rows, C)
    bias: tl.tensor,
    out: tl.tensor,
    strips: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    C: tl.constexpr,
    K: tl.constexpr,
    D: tl.constexpr,
    TILE_S: tl.constexpr,
    TILE_C: tl.constexpr,
) -> None:
    pixel, row, column = _strips(tl.program_id(0), strips, H, W, D, TILE_S)
    channel = tl.program_id(1) * TILE_C + tl.arange(0, TILE_C)[None, :] + tl.zeros((TILE_S, TILE_C), tl.int32)
    place, real = pixel[:, None] * C + channel, channel < C
    a = tl.load(bias + channel, mask=real, other=0.0)
    b, c, d = a, a, a
    for j in range(K):
        right = (j - K // 2) * D
        live = real & ((column + right >= 0) & (column + right < W))[:, None]
        near = _column(x + place + right * C, row, live, K // 2, D, H, W * C)
        for i in tl.static_range(K):
            weight = tl.load(taps + (j * K + i) * C + channel, mask=real, other=0.0)
            a += near[i] * weight
            b += near[i + 1] * weight
            c += near[i + 2] * weight
            d += near[i + 3] * weight
    totals = (a, b, c, d)
    for i in tl.static_range(4):
        inside = real & (row + i * D < H)[:, None]
        tl.store(out + place + i * D * W * C, totals[i].to(out.dtype.element_ty), mask=inside)


@triton.jit
def weight_gradient_kernel(
    x: tl.tensor,
    gradient: tl.tensor,
    sums: tl.tensor,  # (programs, the bias and then K columns of K rows, C)
    strips: tl.tensor,
    ROUNDS: tl.constexpr,
    H: tl.constexpr,
    W: tl.constexpr,
    C: tl.constexpr,
    K: tl.constexpr,
    D: tl.constexpr,
    TILE_S: tl.constexpr,
    TILE_C: tl.constexpr,
) -> None:
    channel = tl.program_id(1) * TILE_C + tl.arange(0, TILE_C)
    real = (channel < C)[None, :]
    totals = ()  # type: tuple
    for _ in tl.static_range(1 + K * K):
        totals += (tl.zeros((TILE_S, TILE_C), tl.float32),)
    for tile in range(ROUNDS):
        pixel, row, column = _strips(tl.program_id(0) * ROUNDS + tile, strips, H, W, D, TILE_S)
        place = pixel[:, None] * C + channel[None, :]
        a, b, c, d = _column(gradient + place, row, real, 0, D, H, W * C)
        new = (totals[0] + a + b + c + d,)  # type: tuple
        for j in tl.static_range(K):
            live = real & ((column + (j - K // 2) * D >= 0) & (column + (j - K // 2) * D < W))[:, None]
            near = _column(x + place + (j - K // 2) * D * C, row, live, K // 2, D, H, W * C)
            for i in tl.static_range(K):
                new += (totals[1 + j * K + i] + a * near[i] + b * near[i + 1] + c * near[i + 2] + d * near[i + 3],)
        totals = new
    for i in tl.static_range(1 + K * K):
        tl.store(sums + (tl.program_id(0) * (1 + K * K) + i) * C + channel, tl.sum(totals[i], 0), mask=channel < C)


def _count_strips(x: Tensor, dilation: int) -> int:
    return x.shape[0] * triton.cdiv(x.shape[2], 4 * dilation) * dilation * x.shape[3]


@torch.library.custom_op("tiger::depthwise", mutates_args=())
def convolve(x: Tensor, weight: Tensor, bias: Tensor, dilation: int) -> Tensor:
    """`conv2d(x, weight, bias, padding="same", dilation=dilation, groups=channels)`, in the type of `x`."""
    _, channels, height, width = x.shape
    strips, (tile, across) = _count_strips(x, dilation), tiling(x)
    taps, bias = weight[:, 0].permute(2, 1, 0).float().contiguous(), bias.float().contiguous()
    out = like(x)
    with torch.cuda.device_of(x):
        convolve_kernel[triton.cdiv(strips, tile[0]), across](
            channels_last(x), taps, bias, out, strips, height, width, channels, len(taps), dilation, *tile
        )
    return out


@torch.library.custom_op("tiger::depthwise_weight_gradient", mutates_args=())
def weight_gradient(x: Tensor, gradient: Tensor, size: int, dilation: int) -> Tensor:
    """Returns the gradients as (1 + size x size, channels): the bias's, and then each tap's, column by column."""
    _, channels, height, width = x.shape
    strips, (tile, across) = _count_strips(x, dilation), tiling(x, TILE // 2)  # or its sums would not fit in registers
    rounds = rounds_for(triton.cdiv(strips, tile[0]) * across)
    sums = x.new_empty((triton.cdiv(strips, tile[0] * rounds), 1 + size**2, channels), dtype=torch.float32)
    with torch.cuda.device_of(x):
        weight_gradient_kernel[len(sums), across](
            *map(channels_last, (x, gradient)), sums, strips, rounds, height, width, channels, size, dilation, *tile
        )
    return sums.sum(0)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, int], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.dilation = inputs[3]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
    x, weight, bias = ctx.saved_tensors
    sums = weight_gradient(x, gradient, weight.shape[-1], ctx.dilation).to(weight.dtype)
    by_weight = sums[1:].unflatten(0, (*weight.shape[2:], 1)).permute(3, 2, 1, 0).contiguous()
    return convolve(gradient, weight.flip(2, 3), torch.zeros_like(bias), ctx.dilation), by_weight, sums[0], None


convolve.register_autograd(_backward, setup_context=_save)
convolve.register_fake(lambda x, *_: like(x))
weight_gradient.register_fake(lambda x, _, size, __: x.new_empty((1 + size**2, x.shape[1]), dtype=torch.float32))
