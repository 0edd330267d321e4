"""Horizontal pooling in Triton, optionally after a norm and LeakyReLU: pixels [N T, H, W, C] -> [N, P, T, C].

A program owns a chunk of one frame's channels. It walks the columns, keeping each row's sum and maximum, and
every band size comes from those. Forward reads the pixels once and writes the parts.

A band's maximum splits its gradient evenly over all pixels that reach it, as `amax` does. So the backward
walks the columns twice, the second time from cache: first for each row's maximum and its number of ties, then
for the gradient. Under a norm it runs twice: once for the sums over the batch, which reads the pixels, and
once for their gradient, which reads and writes them.
"""

from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.language import tensor as Block
from triton.language import tuple as Blocks

from gait_kernels.backbone.batch_norm.kernel import (
    leak,
    load_batch_terms,
    load_norm,
    normalize,
    store_sums,
    total_sums,
)
from gait_kernels.backbone.maps import SLOPE
from gait_kernels.settings import setting
from gait_kernels.tiles import ceil_div, channel_tile, load_rows, locate, power_of_two, run, store_rows

_UNROLL = constexpr(2)  # columns whose loads are in flight together


@triton.jit
def _over_bands(values: Block, h: Block, H: constexpr, ROWS: constexpr, MAXIMUM: constexpr) -> Block:
    """Give each row the maximum or the sum of its band of ROWS rows."""
    TILE_H: constexpr = values.shape[0]
    TILE_C: constexpr = values.shape[1]
    result = values
    if TILE_H % ROWS != 0:
        for band in range(H // ROWS):
            mine = (h // ROWS == band)[:, None]
            if MAXIMUM:
                result = tl.where(
                    mine, tl.max(tl.where(mine, values, -float("inf")), axis=0)[None, :], result
                )
            else:
                result = tl.where(mine, tl.sum(tl.where(mine, values, 0.0), axis=0)[None, :], result)
    elif ROWS > 1:
        cut = tl.reshape(values, (TILE_H // ROWS, ROWS, TILE_C))
        reduced = tl.max(cut, axis=1, keep_dims=True) if MAXIMUM else tl.sum(cut, axis=1, keep_dims=True)
        result = tl.reshape(tl.broadcast_to(reduced, (TILE_H // ROWS, ROWS, TILE_C)), (TILE_H, TILE_C))
    return result


@triton.jit
def _load_column(
    pixels: Block, norm: Blocks, h: Block, w: Block, c: Block, H: constexpr, W: constexpr, C: constexpr
) -> tuple[Block, Block]:
    """Column w minus the norm's mean, and before the activation. Without a norm, the column twice."""
    centred = load_rows(pixels, h * W + w, h < H, c, C).to(tl.float32)
    y = centred
    if norm is not None:
        centred, y = normalize(centred, norm)
    return centred, y


@triton.jit(do_not_specialize=["steps"])
def _pool_bands(
    pixels: Block,
    coefficients: Block,
    out: Block,
    steps: Block,
    H: constexpr,
    W: constexpr,
    C: constexpr,
    FIRST_PARTS: constexpr,
    TILE_H: constexpr,
    TILE_C: constexpr,
    SLOPE: constexpr,
) -> None:
    frame, _, chunk = locate(1, tl.cdiv(C, TILE_C))
    h, c = tl.arange(0, TILE_H), chunk * TILE_C + tl.arange(0, TILE_C)
    pixels += frame * (H * W * C)
    out += (frame // steps * FIRST_PARTS[len(FIRST_PARTS) - 1] * steps + frame % steps) * C
    norm: Blocks = load_norm(coefficients, c, C) if coefficients is not None else None

    total, peak = tl.zeros((TILE_H, TILE_C), tl.float32), tl.full((TILE_H, TILE_C), -float("inf"), tl.float32)
    for w in tl.range(W, loop_unroll_factor=_UNROLL):
        x = _load_column(pixels, norm, h, w, c, H, W, C)[1]
        if coefficients is not None:
            x = leak(x, x, SLOPE)
        total, peak = total + x, tl.maximum(peak, x)  # a NaN reaches the output through the sum

    for level in tl.static_range(len(FIRST_PARTS) - 1):
        _store_level(out, total, peak, h, c, steps, H, W, C, FIRST_PARTS[level], FIRST_PARTS[level + 1])


@triton.jit
def _store_level(
    out: Block,
    total: Block,
    peak: Block,
    h: Block,
    c: Block,
    steps: Block,
    H: constexpr,
    W: constexpr,
    C: constexpr,
    FIRST: constexpr,
    STOP: constexpr,
) -> None:
    ROWS: constexpr = H // (STOP - FIRST)
    pooled = _over_bands(total, h, H, ROWS, False) * (1 / (ROWS * W)) + _over_bands(peak, h, H, ROWS, True)
    store_rows(out, (FIRST + h // ROWS).to(tl.int64) * steps, (h < H) & (h % ROWS == 0), c, C, pooled)


@triton.jit
def _level_gradient(
    grad: Block,
    peak: Block,
    ties: Block,
    h: Block,
    c: Block,
    steps: Block,
    H: constexpr,
    W: constexpr,
    C: constexpr,
    FIRST: constexpr,
    STOP: constexpr,
) -> tuple[Block, Block]:
    """What one band size gives to each pixel of a row, and what more to each of the row's maxima."""
    ROWS: constexpr = H // (STOP - FIRST)
    g = load_rows(grad, (FIRST + h // ROWS).to(tl.int64) * steps, h < H, c, C).to(tl.float32)
    reaches = peak == _over_bands(peak, h, H, ROWS, True)
    band_ties = _over_bands(tl.where(reaches, ties, 0.0), h, H, ROWS, False)
    return g * (1 / (ROWS * W)), tl.where(reaches, g / tl.maximum(band_ties, 1.0), 0.0)


@triton.jit(do_not_specialize=["steps"])
def _pool_bands_backward(
    grad: Block,
    pixels: Block,
    coefficients: Block,
    partials: Block,
    sums: Block,
    d_pixels: Block,
    steps: Block,
    H: constexpr,
    W: constexpr,
    C: constexpr,
    FIRST_PARTS: constexpr,
    TILE_H: constexpr,
    TILE_C: constexpr,
    SLOPE: constexpr,
) -> None:
    """Run one pass of the backward: the norm's sums into `partials`, or the gradient into `d_pixels`."""
    frame, _, chunk = locate(1, tl.cdiv(C, TILE_C))
    h, c = tl.arange(0, TILE_H), chunk * TILE_C + tl.arange(0, TILE_C)
    pixels += frame * (H * W * C)
    grad += (frame // steps * FIRST_PARTS[len(FIRST_PARTS) - 1] * steps + frame % steps) * C
    norm: Blocks = load_norm(coefficients, c, C) if coefficients is not None else None

    zeros = tl.zeros((TILE_H, TILE_C), tl.float32)
    peak, ties = zeros - float("inf"), zeros
    for w in tl.range(W, loop_unroll_factor=_UNROLL):
        y = _load_column(pixels, norm, h, w, c, H, W, C)[1]
        ties = tl.where(y > peak, 1.0, tl.where(y == peak, ties + 1, ties))
        peak = tl.maximum(peak, y)

    to_each, to_maxima = zeros, zeros
    for level in tl.static_range(len(FIRST_PARTS) - 1):
        shares = _level_gradient(
            grad, peak, ties, h, c, steps, H, W, C, FIRST_PARTS[level], FIRST_PARTS[level + 1]
        )
        to_each, to_maxima = to_each + shares[0], to_maxima + shares[1]
    to_maxima += to_each

    terms: Blocks = load_batch_terms(coefficients, sums, c, C) if sums is not None else None
    products, gradients = zeros, zeros
    for w in tl.range(W, loop_unroll_factor=_UNROLL):
        centred, y = _load_column(pixels, norm, h, w, c, H, W, C)
        dy = tl.where(y == peak, to_maxima, to_each)
        if coefficients is not None:
            dy = leak(y, dy, SLOPE)
        if partials is not None:
            products, gradients = products + dy * centred, gradients + dy
        else:
            if coefficients is not None:
                dy = norm[1] * (dy - (terms[0] * centred + terms[1]))
            store_rows(d_pixels + frame * (H * W * C), h * W + w, h < H, c, C, dy)
    if partials is not None:
        store_sums(partials, frame, coefficients, products, gradients, c, C)


def _run(
    kernel: triton.JITFunction,
    pixels: Tensor,
    steps: int,
    bands: tuple[int, ...],
    slope: float,
    *tensors: Any,
) -> None:
    frames, height, width, channels = pixels.shape
    rows = power_of_two(height)
    tile = channel_tile(
        channels, max(8, setting("horizontal_pool", pixels).tile * 2 // pixels.itemsize // rows)
    )
    sizes = (steps, height, width, channels, tuple(accumulate(bands, initial=0)), rows, tile, slope)
    run(kernel, "horizontal_pool", frames * ceil_div(channels, tile), *tensors, *sizes)


def forward(
    pixels: Tensor, coefficients: Tensor | None, steps: int, bands: tuple[int, ...], slope: float = SLOPE
) -> Tensor:
    out = pixels.new_empty(len(pixels) // steps, sum(bands), steps, pixels.shape[3])
    _run(_pool_bands, pixels, steps, bands, slope, pixels, coefficients, out)
    return out


def backward(
    grad: Tensor,
    pixels: Tensor,
    coefficients: Tensor | None,
    synchronized: bool,
    bands: tuple[int, ...],
    slope: float = SLOPE,
) -> tuple[Tensor, Tensor]:
    inputs = (pixels, grad.shape[2], bands, slope, grad, pixels, coefficients)
    own, total = pixels.new_empty((2, 0), dtype=torch.float32), None
    if coefficients is not None:
        partials = own.new_empty(len(pixels), 2, pixels.shape[3])
        _run(_pool_bands_backward, *inputs, partials, None, None)
        own, total = total_sums(partials, synchronized)
    d_pixels = torch.empty_like(pixels)
    _run(_pool_bands_backward, *inputs, None, total, d_pixels)
    return d_pixels, own
