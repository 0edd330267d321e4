"""Batch norm's statistics in Triton, and the arithmetic that the kernels which apply them share.

A program owns up to 16 tiles of pixels and a chunk of channels, and the maps are read once. It sums in fp32
about the mean of its first tile, so that neither an offset nor the length of the batch costs precision, and
writes its count, sum and sum of squares in fp64. Those add up across programs and across devices. A second,
tiny launch turns the totals into coefficients. There are no atomics.

Which pixel of a window a max pool takes depends on the sign of the norm's weight, and not on the statistics.
So where a pool follows, the same pass also writes those "picked" pixels. The activation and the backward's
sums then read a quarter of the bytes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.language import tensor as Block
from triton.language import tuple as Blocks

from gait_kernels.backbone.batch_norm import rows as _rows
from gait_kernels.backbone.batch_norm.reference import over_processes
from gait_kernels.backbone.max_pool.kernel import (
    Tiling,
    load_sign,
    load_window,
    locate_cells,
    pixel_at,
    store_window,
)
from gait_kernels.backbone.max_pool.reference import empty_picks
from gait_kernels.tiles import ceil_div, load_rows, load_tile, load_vector, locate, run, store_vector

TILES_PER_SUM = 16

_MEAN, _SCALE, _BIAS = constexpr(_rows.MEAN), constexpr(_rows.SCALE), constexpr(_rows.BIAS)
_INVERSE_STD, _INVERSE_COUNT = constexpr(_rows.INVERSE_STD), constexpr(_rows.INVERSE_COUNT)
_UNBIASED_VARIANCE = constexpr(_rows.UNBIASED_VARIANCE)


@triton.jit
def load_norm(coefficients: Block, c: Block, C: constexpr) -> Blocks:
    return (
        load_vector(coefficients, _MEAN, c, C),
        load_vector(coefficients, _SCALE, c, C),
        load_vector(coefficients, _BIAS, c, C),
    )


@triton.jit
def normalize(x: Block, norm: Blocks) -> tuple[Block, Block]:
    """x - mean, and the norm's output. One fma, so that every kernel rounds alike and sees the same ties."""
    centred = x.to(tl.float32) - norm[0]
    scale, bias = tl.broadcast_to(norm[1], centred.shape), tl.broadcast_to(norm[2], centred.shape)
    return centred, tl.fma(centred, scale, bias)


@triton.jit
def leak(y: Block, value: Block, SLOPE: constexpr) -> Block:
    """`value` times LeakyReLU's slope at y: the activation for value = y, and its backward for a gradient."""
    return tl.where(y <= 0, 0.0, value) if SLOPE == 0 else tl.where(y > 0, value, value * SLOPE)


@triton.jit
def load_gradients(grad: Block, other_grad: Block, r: Block, count: Block, c: Block, C: constexpr) -> Block:
    """An activation's gradient in fp32, plus that from its second reader if it has one."""
    total = load_tile(grad, r, count, c, C).to(tl.float32)
    if other_grad is not None:
        total += load_tile(other_grad, r, count, c, C).to(tl.float32)
    return total


@triton.jit
def store_sums(
    partials: Block,
    block: Block,
    coefficients: Block,
    products: Block,
    gradients: Block,
    c: Block,
    C: constexpr,
) -> None:
    """Write a program's share of the weight's and the bias's gradient, from tiles of dy (x - mean) and dy."""
    inverse_std = tl.load(coefficients + _INVERSE_STD * C + c, mask=c < C, other=0.0)
    store_vector(partials, 2 * block, c, C, tl.sum(products, axis=0) * inverse_std)
    store_vector(partials, 2 * block + 1, c, C, tl.sum(gradients, axis=0))


@triton.jit
def load_batch_terms(coefficients: Block, sums: Block, c: Block, C: constexpr) -> tuple[Block, Block]:
    """Load a and b of the input's gradient, which is scale (dy - a (x - mean) - b)."""
    share = load_vector(coefficients, _INVERSE_COUNT, c, C)
    slope = load_vector(sums, 0, c, C) * load_vector(coefficients, _INVERSE_STD, c, C)
    return slope * share, load_vector(sums, 1, c, C) * share


def total_sums(partials: Tensor, synchronized: bool) -> tuple[Tensor, Tensor]:
    """Add up partial sums [blocks, 2, C], and return those of this process and of all processes."""
    own = partials.sum(dim=0)
    return own, over_processes(own, synchronized)


@triton.jit
def store_moments(
    partials: Block,
    block: Block,
    count: Block,
    pivot: Block,
    sums: Block,
    squares: Block,
    c: Block,
    C: constexpr,
) -> None:
    """Write a program's count, sum and sum of squares, from tiles of x - pivot and of its square."""
    shift, about_pivot = pivot.to(tl.float64), tl.sum(sums, axis=0).to(tl.float64)
    total = about_pivot + shift * count.to(tl.float64)
    total_squares = tl.sum(squares, axis=0).to(tl.float64) + shift * (about_pivot + total)
    store_vector(partials, 3 * block, c, C, tl.zeros_like(total) + count.to(tl.float64))
    store_vector(partials, 3 * block + 1, c, C, total)
    store_vector(partials, 3 * block + 2, c, C, total_squares)


@triton.jit(do_not_specialize=["count"])
def _sum_moments(
    pixels: Block,
    partials: Block,
    weight: Block,
    picked: Block,
    places: Block,
    count: Block,
    H: constexpr,
    W: constexpr,
    C: constexpr,
    POOL: constexpr,
    STRIDE: constexpr,
    TILE_R: constexpr,
    TILE_C: constexpr,
    TILES: constexpr,
) -> None:
    block, _, chunk = locate(1, tl.cdiv(C, TILE_C))
    c = chunk * TILE_C + tl.arange(0, TILE_C)
    first = block * (TILES * TILE_R)
    own = tl.minimum(count - first, TILES * TILE_R).to(tl.int32)
    sign = load_sign(weight, 0, c, C) if picked is not None else 1.0

    index, exists = pixel_at(locate_cells(first, count, H, W, STRIDE, TILE_R), 0, 0, H, W, STRIDE)
    pivot = tl.sum(load_rows(pixels, index, exists, c, C).to(tl.float32), axis=0) / tl.minimum(own, TILE_R)
    sums, squares = tl.zeros((TILE_R, TILE_C), tl.float32), tl.zeros((TILE_R, TILE_C), tl.float32)
    counts = tl.zeros((TILE_R,), tl.int32)
    for start in range(0, own, TILE_R):
        cells = locate_cells(first + start, count, H, W, STRIDE, TILE_R)
        cell, best, place = load_window(pixels, cells, sign, c, H, W, C, POOL, STRIDE)
        for k in tl.static_range(STRIDE * STRIDE):
            inside = pixel_at(cells, k // STRIDE, k % STRIDE, H, W, STRIDE)[1]
            centred = tl.where(inside[:, None], cell[k] - pivot[None, :], 0.0)
            sums, squares, counts = sums + centred, squares + centred * centred, counts + inside.to(tl.int32)
        if picked is not None:
            store_window(picked, places, cells, best, place, c, H, W, C, POOL, STRIDE)
    store_moments(partials, block, tl.sum(counts, axis=0), pivot, sums, squares, c, C)


@triton.jit
def _finish_moments(
    moments: Block,
    weight: Block,
    bias: Block,
    coefficients: Block,
    eps: Block,
    C: constexpr,
    TILE_C: constexpr,
) -> None:
    c = tl.program_id(0) * TILE_C + tl.arange(0, TILE_C)
    count = tl.load(moments + c, mask=c < C, other=2.0)
    mean = tl.load(moments + C + c, mask=c < C, other=0.0) / count
    variance = tl.load(moments + 2 * C + c, mask=c < C, other=0.0) / count - mean * mean
    variance = tl.where(variance < 0, 0.0, variance)
    inverse_std = 1 / tl.sqrt(variance + eps)
    scale = tl.load(weight + c, mask=c < C, other=0.0).to(tl.float32) * inverse_std.to(tl.float32)
    store_vector(coefficients, _MEAN, c, C, mean)
    store_vector(coefficients, _SCALE, c, C, scale)
    store_vector(coefficients, _BIAS, c, C, tl.load(bias + c, mask=c < C, other=0.0))
    store_vector(coefficients, _INVERSE_STD, c, C, inverse_std)
    store_vector(coefficients, _INVERSE_COUNT, c, C, 1 / count)
    store_vector(coefficients, _UNBIASED_VARIANCE, c, C, variance * count / (count - 1))


def moments(pixels: Tensor, weight: Tensor, pool: int) -> tuple[Tensor, Tensor, Tensor]:
    tiling = Tiling(pixels, pool, "moments", TILES_PER_SUM)
    partials = pixels.new_empty((tiling.blocks, 3, pixels.shape[-1]), dtype=torch.float64)
    picked, places = empty_picks(pixels, pool)
    pooling = (weight, picked, places if pool == 3 else None) if pool > 1 else (None, None, None)
    tiling.run(_sum_moments, (pixels, partials, *pooling), TILES_PER_SUM)
    return partials.sum(dim=0), picked, places


def coefficients(moments: Tensor, weight: Tensor, bias: Tensor, eps: float, synchronized: bool) -> Tensor:
    moments, channels = over_processes(moments, synchronized), len(weight)
    out = moments.new_empty((6, channels), dtype=torch.float32)
    run(_finish_moments, "moments", ceil_div(channels, 256), moments, weight, bias, out, eps, channels, 256)
    return out
