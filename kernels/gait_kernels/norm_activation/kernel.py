"""Norm, LeakyReLU and an optional 2x2 max pool in Triton, on pixels [F, H, W, C].

A program owns a tile of windows (of 2x2 pixels, or of one without the pool) and a chunk of channels.
Forward reads the pixels once and writes the output. Nothing else is saved: the backward recomputes.

Backward takes two passes, since each pixel's gradient needs sums over the whole batch. Both read the pixels
and the output's gradient. The first writes partial sums, and also the output once more if a convolution
needs it for its weight's gradient. The second writes the pixels' gradient.

The activation never falls, so the pool can come before it. A window's gradient goes to its first maximum in
row-major order. An odd last row or column is in no whole window, but still has its share in the statistics.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.language import tensor as Block
from triton.language import tuple as Blocks

from gait_kernels.batch_norm.kernel import (
    CHANNEL_TILE,
    TILES_PER_SUM,
    leak,
    load_batch_terms,
    load_norm,
    normalize,
    store_sums,
)
from gait_kernels.maps import SLOPE
from gait_kernels.settings import setting
from gait_kernels.tiles import channel_tile, load_rows, locate, run, store_rows


@triton.jit
def _locate_windows(
    first: Block, count: Block, H: constexpr, W: constexpr, SIDE: constexpr, TILE_R: constexpr
) -> tuple[Block, Blocks, Block, Block]:
    """For windows `first` onward: the first pixel, which pixels exist, the output, and if that does."""
    ROWS: constexpr = (H + SIDE - 1) // SIDE
    COLUMNS: constexpr = (W + SIDE - 1) // SIDE
    index = (first % (ROWS * COLUMNS)).to(tl.int32) + tl.arange(0, TILE_R)  # int64 division is slow
    frame = first // (ROWS * COLUMNS) + index // (ROWS * COLUMNS)
    row, column = index // COLUMNS % ROWS, index % COLUMNS
    inside = first + tl.arange(0, TILE_R) < count
    right, below = inside & (column * SIDE + SIDE <= W), inside & (row * SIDE + SIDE <= H)
    pixel = frame * (H * W) + (row * W + column) * SIDE
    cell = frame * ((H // SIDE) * (W // SIDE)) + (row * (W // SIDE) + column)
    return pixel, (inside, right, below, right & below), cell, right & below


@triton.jit
def _load_windows(
    pixels: Block,
    pixel: Block,
    exists: Blocks,
    norm: Blocks,
    c: Block,
    W: constexpr,
    C: constexpr,
    SIDE: constexpr,
) -> tuple[Blocks, Block, Block, Block]:
    """Each pixel minus the mean; then the first maximum's normalised value, centred value and place."""
    best_centred, best = normalize(load_rows(pixels, pixel, exists[0], c, C), norm)
    every: Blocks = (best_centred,)
    place = tl.zeros(best.shape, tl.int32)
    for k in tl.static_range(1, SIDE * SIDE):
        centred, y = normalize(load_rows(pixels, pixel + k // SIDE * W + k % SIDE, exists[k], c, C), norm)
        every += (centred,)
        best_centred, place = tl.where(y > best, centred, best_centred), tl.where(y > best, k, place)
        best = tl.maximum(best, y, propagate_nan=tl.PropagateNan.ALL)
    return every, best, best_centred, place


@triton.jit(do_not_specialize=["count"])
def _activate(
    pixels: Block, coefficients: Block, out: Block, count: Block,
    H: constexpr, W: constexpr, C: constexpr, SIDE: constexpr, TILE_R: constexpr, TILE_C: constexpr,
    SLOPE: constexpr,
) -> None:  # fmt: skip
    block, _, chunk = locate(1, tl.cdiv(C, TILE_C))
    c = chunk * TILE_C + tl.arange(0, TILE_C)
    pixel, exists, cell, whole = _locate_windows(block * TILE_R, count, H, W, SIDE, TILE_R)
    y = _load_windows(pixels, pixel, exists, load_norm(coefficients, c, C), c, W, C, SIDE)[1]
    store_rows(out, cell, whole, c, C, leak(y, y, SLOPE))


@triton.jit(do_not_specialize=["count"])
def _activate_backward_sums(
    grad: Block, pixels: Block, coefficients: Block, partials: Block, out: Block, count: Block,
    H: constexpr, W: constexpr, C: constexpr, SIDE: constexpr, TILE_R: constexpr, TILE_C: constexpr,
    SLOPE: constexpr,
    TILES: constexpr,
) -> None:  # fmt: skip
    block, _, chunk = locate(1, tl.cdiv(C, TILE_C))
    c = chunk * TILE_C + tl.arange(0, TILE_C)
    norm = load_norm(coefficients, c, C)
    first = block * (TILES * TILE_R)

    products, gradients = tl.zeros((TILE_R, TILE_C), tl.float32), tl.zeros((TILE_R, TILE_C), tl.float32)
    for start in range(0, tl.minimum(count - first, TILES * TILE_R).to(tl.int32), TILE_R):
        pixel, exists, cell, whole = _locate_windows(first + start, count, H, W, SIDE, TILE_R)
        window = _load_windows(pixels, pixel, exists, norm, c, W, C, SIDE)
        y, centred = window[1], window[2]
        dy = leak(y, load_rows(grad, cell, whole, c, C).to(tl.float32), SLOPE)
        products += dy * centred
        gradients += dy
        if out is not None:
            store_rows(out, cell, whole, c, C, leak(y, y, SLOPE))
    store_sums(partials, block, coefficients, products, gradients, c, C)


@triton.jit(do_not_specialize=["count"])
def _activate_backward(
    grad: Block, pixels: Block, coefficients: Block, sums: Block, d_pixels: Block, count: Block,
    H: constexpr, W: constexpr, C: constexpr, SIDE: constexpr, TILE_R: constexpr, TILE_C: constexpr,
    SLOPE: constexpr,
) -> None:  # fmt: skip
    block, _, chunk = locate(1, tl.cdiv(C, TILE_C))
    c = chunk * TILE_C + tl.arange(0, TILE_C)
    norm = load_norm(coefficients, c, C)
    slope, offset = load_batch_terms(coefficients, sums, c, C)
    pixel, exists, cell, whole = _locate_windows(block * TILE_R, count, H, W, SIDE, TILE_R)

    every, y, _centred, place = _load_windows(pixels, pixel, exists, norm, c, W, C, SIDE)
    dy = leak(y, load_rows(grad, cell, whole, c, C).to(tl.float32), SLOPE)
    for k in tl.static_range(SIDE * SIDE):
        dx = norm[1] * (tl.where(place == k, dy, 0.0) - (slope * every[k] + offset))
        store_rows(d_pixels, pixel + k // SIDE * W + k % SIDE, exists[k], c, C, dx)


class _Plan:
    """The tiling of one launch, in which a program takes `tiles` tiles of windows."""

    def __init__(self, pixels: Tensor, pool: bool, family: str, tiles: int = 1) -> None:
        frames, height, width, channels = pixels.shape
        if not pool:  # the shape of a frame does not matter then, so layers share a compiled kernel
            frames, height, width = frames * height * width, 1, 1
        side = 2 if pool else 1
        windows = frames * triton.cdiv(height, side) * triton.cdiv(width, side)
        tile = channel_tile(channels, CHANNEL_TILE)
        rows = max(1, setting(family, pixels).tile * 2 // pixels.itemsize // (tile * side))
        self.family, self.blocks = family, triton.cdiv(windows, tiles * rows)
        self.programs = self.blocks * triton.cdiv(channels, tile)
        self.sizes = (windows, height, width, channels, side, rows, tile)


def empty_output(pixels: Tensor, pool: bool) -> Tensor:
    frames, height, width, channels = pixels.shape
    return pixels.new_empty(frames, height >> pool, width >> pool, channels)


def forward(pixels: Tensor, coefficients: Tensor, pool: bool, slope: float = SLOPE) -> Tensor:
    out, plan = empty_output(pixels, pool), _Plan(pixels, pool, "norm_activation")
    run(_activate, plan.family, plan.programs, pixels, coefficients, out, *plan.sizes, slope)
    return out


def backward_sums(
    grad: Tensor, pixels: Tensor, coefficients: Tensor, pool: bool, out: Tensor | None, slope: float = SLOPE
) -> Tensor:
    """The partial sums [blocks, 2, C]. `out`, if given, is filled with the forward's output."""
    plan = _Plan(pixels, pool, "norm_activation_sums", TILES_PER_SUM)
    partials = pixels.new_empty((plan.blocks, 2, pixels.shape[3]), dtype=torch.float32)
    tensors = (grad, pixels, coefficients, partials, out)
    run(_activate_backward_sums, plan.family, plan.programs, *tensors, *plan.sizes, slope, TILES_PER_SUM)
    return partials


def backward(
    grad: Tensor, pixels: Tensor, coefficients: Tensor, sums: Tensor, pool: bool, slope: float = SLOPE
) -> Tensor:
    d_pixels, plan = torch.empty_like(pixels), _Plan(pixels, pool, "norm_activation")
    run(
        _activate_backward,
        plan.family,
        plan.programs,
        grad,
        pixels,
        coefficients,
        sums,
        d_pixels,
        *plan.sizes,
        slope,
    )
    return d_pixels
