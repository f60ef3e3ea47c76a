"""Triton kernels for a 5x5 depthwise convolution dilated by 3, on channels-last maps, summed in fp32.

Pixels 3 rows apart share most of their taps, so the unit of work is a strip: four such pixels of one column. For each
column of taps, eight loads then serve all four, in place of twenty. A program takes a tile of strips by channels.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 1024  # strips times channels in a tile: 8 channels for each of a program's 128 threads, which is one load
ROUNDS = 16  # tiles that one program sums for the weight's gradient


@triton.jit
def _strips(
    tile: tl.tensor, count: tl.tensor, H: tl.constexpr, W: tl.constexpr, TILE_S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each one's first pixel, as its number in the batch, its row and its column. Twelve rows hold three strips."""
    strip = tile * TILE_S + tl.arange(0, TILE_S)
    per_column: tl.constexpr = (H + 11) // 12 * 3
    column, level = strip % W, strip // W % per_column
    row = tl.where(strip < count, level // 3 * 12 + level % 3, H + 6)  # past the batch's end, no tap is inside
    return ((strip // W // per_column).to(tl.int64) * H + row) * W + column, row, column


@triton.jit
def _tap(
    at: tl.tensor, row: tl.tensor, live: tl.tensor, down: tl.constexpr, H: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    """The tile `down` rows away, zero outside its own picture."""
    inside = (row + down >= 0) & (row + down < H)
    return tl.load(at + down * STRIDE, mask=live & inside[:, None], other=0.0).to(tl.float32)


@triton.jit
def _column(at: tl.tensor, row: tl.tensor, live: tl.tensor, H: tl.constexpr, STRIDE: tl.constexpr) -> tuple:
    """All that a strip meets in one column of taps."""
    return (
        _tap(at, row, live, -6, H, STRIDE),
        _tap(at, row, live, -3, H, STRIDE),
        _tap(at, row, live, 0, H, STRIDE),
        _tap(at, row, live, 3, H, STRIDE),
        _tap(at, row, live, 6, H, STRIDE),
        _tap(at, row, live, 9, H, STRIDE),
        _tap(at, row, live, 12, H, STRIDE),
        _tap(at, row, live, 15, H, STRIDE),
    )


@triton.jit
def convolve_kernel(
    x: tl.tensor,
    taps: tl.tensor,  # (5 columns, 5 rows, C)
    bias: tl.tensor,
    out: tl.tensor,
    strips: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    C: tl.constexpr,
    TILE_S: tl.constexpr,
    TILE_C: tl.constexpr,
) -> None:
    pixel, row, column = _strips(tl.program_id(0), strips, H, W, TILE_S)
    channel = tl.program_id(1) * TILE_C + tl.arange(0, TILE_C)[None, :] + tl.zeros((TILE_S, TILE_C), tl.int32)
    place, real = pixel[:, None] * C + channel, channel < C
    a = tl.load(bias + channel, mask=real, other=0.0)
    b, c, d = a, a, a
    for j in range(5):
        right = 3 * j - 6
        live = real & ((column + right >= 0) & (column + right < W))[:, None]
        near = _column(x + place + right * C, row, live, H, W * C)
        for i in tl.static_range(5):
            weight = tl.load(taps + (j * 5 + i) * C + channel, mask=real, other=0.0)
            a += near[i] * weight
            b += near[i + 1] * weight
            c += near[i + 2] * weight
            d += near[i + 3] * weight
    totals = (a, b, c, d)
    for i in tl.static_range(4):
        inside = real & (row + 3 * i < H)[:, None]
        tl.store(out + place + 3 * i * W * C, totals[i].to(out.dtype.element_ty), mask=inside)


@triton.jit
def weight_gradient_kernel(
    x: tl.tensor,
    gradient: tl.tensor,
    sums: tl.tensor,  # (programs, 5 rows, C): partial sums rather than atomics, so that the result is repeatable
    strips: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    C: tl.constexpr,
    TILE_S: tl.constexpr,
    TILE_C: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:
    # A program takes one column of taps. The five that read the same strips run side by side, and share the cache.
    program = tl.program_id(0)
    right = 3 * (program % 5) - 6
    channel = tl.program_id(1) * TILE_C + tl.arange(0, TILE_C)
    zeros, real = tl.zeros((TILE_S, TILE_C), tl.float32), (channel < C)[None, :]
    a, b, c, d, e = zeros, zeros, zeros, zeros, zeros
    for tile in range(ROUNDS):
        pixel, row, column = _strips(program // 5 * ROUNDS + tile, strips, H, W, TILE_S)
        place = pixel[:, None] * C + channel[None, :]
        live = real & ((column + right >= 0) & (column + right < W))[:, None]
        near = _column(x + place + right * C, row, live, H, W * C)
        for i in tl.static_range(4):
            g = _tap(gradient + place, row, live, 3 * i, H, W * C)
            a += g * near[i]
            b += g * near[i + 1]
            c += g * near[i + 2]
            d += g * near[i + 3]
            e += g * near[i + 4]
    totals = (a, b, c, d, e)
    for i in tl.static_range(5):
        tl.store(sums + (program * 5 + i) * C + channel, tl.sum(totals[i], 0), mask=channel < C)


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _tiling(x: Tensor) -> tuple[int, int, int]:
    """The strips in `x`, and the strips and channels in one tile."""
    channels = min(64, triton.next_power_of_2(x.shape[1]))
    return x.shape[0] * triton.cdiv(x.shape[2], 12) * 3 * x.shape[3], TILE // channels, channels


@torch.library.custom_op("tiger::dilated_depthwise", mutates_args=())
def dilated_depthwise(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`conv2d(x, weight, bias, padding=6, dilation=3, groups=channels)`, in the type of `x`."""
    _, channels, height, width = x.shape
    strips, tile_s, tile_c = _tiling(x)
    taps = weight[:, 0].permute(2, 1, 0).float().contiguous()
    out = torch.empty_like(x, memory_format=torch.channels_last)
    with torch.cuda.device_of(x):
        convolve_kernel[triton.cdiv(strips, tile_s), triton.cdiv(channels, tile_c)](
            _channels_last(x), taps, bias.float().contiguous(), out, strips, height, width, channels, tile_s, tile_c
        )
    return out


@torch.library.custom_op("tiger::dilated_depthwise_weight_gradient", mutates_args=())
def _weight_gradient(x: Tensor, gradient: Tensor) -> Tensor:
    _, channels, height, width = x.shape
    strips, tile_s, tile_c = _tiling(x)
    rounds = min(ROUNDS, triton.cdiv(strips, tile_s))
    parts = triton.cdiv(strips, tile_s * rounds)
    sums = x.new_empty((parts, 5, 5, channels), dtype=torch.float32)
    with torch.cuda.device_of(x):
        weight_gradient_kernel[parts * 5, triton.cdiv(channels, tile_c)](
            _channels_last(x), _channels_last(gradient), sums, strips, height, width, channels, tile_s, tile_c, rounds
        )
    return sums.sum(0).permute(2, 1, 0).contiguous()[:, None]


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x, weight, bias = ctx.saved_tensors
    return (
        dilated_depthwise(gradient, weight.flip(2, 3), torch.zeros_like(bias)),
        _weight_gradient(x, gradient).to(weight.dtype),
        gradient.sum((0, 2, 3), dtype=bias.dtype),
    )


dilated_depthwise.register_autograd(_backward, setup_context=_save)
dilated_depthwise.register_fake(lambda x, weight, bias: torch.empty_like(x, memory_format=torch.channels_last))
_weight_gradient.register_fake(lambda x, gradient: x.new_empty((x.shape[1], 1, 5, 5), dtype=torch.float32))
