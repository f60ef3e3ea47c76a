"""Triton kernels for a 5x5 depthwise convolution dilated by 3, on channels-last maps, summed in fp32.

A map is read as a matrix of pixels by channels, and each program takes a tile of it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 2048  # values that a program holds at once: 16 for each of its 128 threads
ROUNDS = 32  # tiles that one program sums for the weight's gradient


@triton.jit
def _tap(
    x: tl.tensor,
    pixel: tl.tensor,
    channel: tl.tensor,
    live: tl.tensor,
    down: tl.tensor,
    right: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """The tile `down` rows and `right` columns away, zero outside its own picture."""
    row = pixel // W % H + down
    column = pixel % W + right
    inside = (row >= 0) & (row < H) & (column >= 0) & (column < W)
    at = (pixel + down * W + right).to(tl.int64)[:, None] * C + channel[None, :]
    return tl.load(x + at, mask=live & inside[:, None], other=0.0).to(tl.float32)


@triton.jit
def convolve_kernel(
    x: tl.tensor,
    taps: tl.tensor,  # (25, C)
    bias: tl.tensor,
    out: tl.tensor,
    pixels: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    C: tl.constexpr,
    TILE_P: tl.constexpr,
    TILE_C: tl.constexpr,
) -> None:
    pixel = tl.program_id(0) * TILE_P + tl.arange(0, TILE_P)
    channel = tl.program_id(1) * TILE_C + tl.arange(0, TILE_C)
    live = (pixel < pixels)[:, None] & (channel < C)[None, :]
    total = tl.zeros((TILE_P, TILE_C), tl.float32) + tl.load(bias + channel, mask=channel < C, other=0.0)[None, :]
    for i in range(5):
        for j in tl.static_range(5):
            weight = tl.load(taps + (i * 5 + j) * C + channel, mask=channel < C, other=0.0)
            total += _tap(x, pixel, channel, live, 3 * i - 6, 3 * j - 6, H, W, C) * weight[None, :]
    tl.store(out + pixel.to(tl.int64)[:, None] * C + channel[None, :], total.to(out.dtype.element_ty), mask=live)


@triton.jit
def weight_gradient_kernel(
    x: tl.tensor,
    gradient: tl.tensor,
    sums: tl.tensor,  # (programs, 5, C): partial sums rather than atomics, so that the result is repeatable
    pixels: tl.tensor,
    H: tl.constexpr,
    W: tl.constexpr,
    C: tl.constexpr,
    TILE_P: tl.constexpr,
    TILE_C: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:
    # A program takes one row of taps. The five that read the same pixels run side by side, and share the cache.
    program = tl.program_id(0)
    down = 3 * (program % 5) - 6
    channel = tl.program_id(1) * TILE_C + tl.arange(0, TILE_C)
    zeros = tl.zeros((TILE_P, TILE_C), tl.float32)
    a, b, c, d, e = zeros, zeros, zeros, zeros, zeros
    for tile in range(ROUNDS):
        pixel = (program // 5 * ROUNDS + tile) * TILE_P + tl.arange(0, TILE_P)
        live = (pixel < pixels)[:, None] & (channel < C)[None, :]
        g = _tap(gradient, pixel, channel, live, 0, 0, H, W, C)
        a += g * _tap(x, pixel, channel, live, down, -6, H, W, C)
        b += g * _tap(x, pixel, channel, live, down, -3, H, W, C)
        c += g * _tap(x, pixel, channel, live, down, 0, H, W, C)
        d += g * _tap(x, pixel, channel, live, down, 3, H, W, C)
        e += g * _tap(x, pixel, channel, live, down, 6, H, W, C)
    at = sums + program * 5 * C + channel
    tl.store(at, tl.sum(a, 0), mask=channel < C)
    tl.store(at + C, tl.sum(b, 0), mask=channel < C)
    tl.store(at + 2 * C, tl.sum(c, 0), mask=channel < C)
    tl.store(at + 3 * C, tl.sum(d, 0), mask=channel < C)
    tl.store(at + 4 * C, tl.sum(e, 0), mask=channel < C)


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _tiling(x: Tensor, tile: int) -> tuple[int, int, int]:
    """The pixels in `x`, and the pixels and channels in one tile."""
    channels = min(64, triton.next_power_of_2(x.shape[1]))
    return x.numel() // x.shape[1], tile // channels, channels


@torch.library.custom_op("tiger::dilated_depthwise", mutates_args=())
def dilated_depthwise(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`conv2d(x, weight, bias, padding=6, dilation=3, groups=channels)`, in the type of `x`."""
    _, channels, height, width = x.shape
    pixels, tile_p, tile_c = _tiling(x, TILE)
    taps = weight.reshape(channels, 25).T.float().contiguous()
    out = torch.empty_like(x, memory_format=torch.channels_last)
    with torch.cuda.device_of(x):
        convolve_kernel[triton.cdiv(pixels, tile_p), triton.cdiv(channels, tile_c)](
            _channels_last(x), taps, bias.float().contiguous(), out, pixels, height, width, channels, tile_p, tile_c
        )
    return out


@torch.library.custom_op("tiger::dilated_depthwise_weight_gradient", mutates_args=())
def _weight_gradient(x: Tensor, gradient: Tensor) -> Tensor:
    _, channels, height, width = x.shape
    pixels, tile_p, tile_c = _tiling(x, TILE // 2)  # five running sums share the registers
    rounds = min(ROUNDS, triton.cdiv(pixels, tile_p))
    parts = triton.cdiv(pixels, tile_p * rounds)
    sums = x.new_empty((parts, 25, channels), dtype=torch.float32)
    with torch.cuda.device_of(x):
        weight_gradient_kernel[parts * 5, triton.cdiv(channels, tile_c)](
            _channels_last(x), _channels_last(gradient), sums, pixels, height, width, channels, tile_p, tile_c, rounds
        )
    return sums.sum(0).T.contiguous().view(channels, 1, 5, 5)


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
