"""Batch norm's statistics in Triton, and the arithmetic that the kernels which apply them share.

A program owns up to 16 tiles of pixels and a chunk of channels, and the maps are read once. It sums in fp32
about the mean of its first tile, so that neither an offset nor the length of the batch costs precision, and
writes its count, sum and sum of squares in fp64. Those add up across programs and across devices. A second,
tiny launch turns the totals into coefficients. There are no atomics.
"""

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.language import tensor as Block
from triton.language import tuple as Blocks

from gait_kernels.batch_norm import rows as _rows
from gait_kernels.settings import setting
from gait_kernels.tiles import channel_tile, load_tile, load_vector, locate, run, store_vector

TILES_PER_SUM = 16
# A wider chunk would make the partial sums large beside the pixels that they cover, and send the coefficients
# through shared memory.
CHANNEL_TILE = 64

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
def store_sums(
    partials: Block, block: Block, coefficients: Block, products: Block, gradients: Block, c: Block,
    C: constexpr,
) -> None:  # fmt: skip
    """Write a program's share of the weight's and the bias's gradient, from tiles of dy (x - mean) and dy."""
    inverse_std = tl.load(coefficients + _INVERSE_STD * C + c, mask=c < C, other=0.0)
    store_vector(partials, 2 * block, c, C, tl.sum(products, axis=0) * inverse_std)
    store_vector(partials, 2 * block + 1, c, C, tl.sum(gradients, axis=0))


@triton.jit
def load_batch_terms(coefficients: Block, sums: Block, c: Block, C: constexpr) -> tuple[Block, Block]:
    """a and b of the input's gradient, scale (dy - a (x - mean) - b)."""
    share = load_vector(coefficients, _INVERSE_COUNT, c, C)
    slope = load_vector(sums, 0, c, C) * load_vector(coefficients, _INVERSE_STD, c, C)
    return slope * share, load_vector(sums, 1, c, C) * share


def total_sums(partials: Tensor, synchronized: bool) -> tuple[Tensor, Tensor]:
    """[blocks, 2, C] -> the sums of this process, and those of all."""
    own = partials.sum(dim=0)
    if not synchronized:
        return own, own
    total = own.clone()
    dist.all_reduce(total)
    return own, total


@triton.jit(do_not_specialize=["count"])
def _sum_moments(
    pixels: Block, partials: Block, count: Block,
    C: constexpr, TILE_R: constexpr, TILE_C: constexpr, TILES: constexpr,
) -> None:  # fmt: skip
    block, _, chunk = locate(1, tl.cdiv(C, TILE_C))
    first = block * (TILES * TILE_R)
    own = tl.minimum(count - first, TILES * TILE_R).to(tl.int32)
    pixels += first * C
    r, c = tl.arange(0, TILE_R), chunk * TILE_C + tl.arange(0, TILE_C)

    x = load_tile(pixels, r, own, c, C).to(tl.float32)
    pivot = tl.sum(x, axis=0) / tl.minimum(own, TILE_R)
    sums = tl.where((r < own)[:, None], x - pivot[None, :], 0.0)
    squares = sums * sums
    for start in range(TILE_R, own, TILE_R):
        x = load_tile(pixels, start + r, own, c, C).to(tl.float32)
        centred = tl.where((start + r < own)[:, None], x - pivot[None, :], 0.0)
        sums += centred
        squares += centred * centred

    shift, about_pivot = pivot.to(tl.float64), tl.sum(sums, axis=0).to(tl.float64)
    total = about_pivot + shift * own.to(tl.float64)
    total_squares = tl.sum(squares, axis=0).to(tl.float64) + shift * (about_pivot + total)
    store_vector(partials, 3 * block, c, C, tl.zeros_like(total) + own.to(tl.float64))
    store_vector(partials, 3 * block + 1, c, C, total)
    store_vector(partials, 3 * block + 2, c, C, total_squares)


@triton.jit
def _finish_moments(
    moments: Block, weight: Block, bias: Block, coefficients: Block, eps: Block,
    C: constexpr, TILE_C: constexpr,
) -> None:  # fmt: skip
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


def moments(pixels: Tensor) -> Tensor:
    """Each channel's count, sum and sum of squares: fp64 [3, C]."""
    channels = pixels.shape[3]
    count, tile = pixels.numel() // channels, channel_tile(channels, CHANNEL_TILE)
    rows = setting("moments", pixels).tile * 2 // pixels.itemsize // tile
    blocks = triton.cdiv(count, TILES_PER_SUM * rows)
    partials = pixels.new_empty((blocks, 3, channels), dtype=torch.float64)
    programs = blocks * triton.cdiv(channels, tile)
    run(_sum_moments, "moments", programs, pixels, partials, count, channels, rows, tile, TILES_PER_SUM)
    return partials.sum(dim=0)


def coefficients(pixels: Tensor, weight: Tensor, bias: Tensor, eps: float, synchronized: bool) -> Tensor:
    totals, channels = moments(pixels), pixels.shape[3]
    if synchronized:
        dist.all_reduce(totals)
    out = pixels.new_empty((6, channels), dtype=torch.float32)
    run(_finish_moments, "moments", triton.cdiv(channels, 256), totals, weight, bias, out, eps, channels, 256)
    return out
