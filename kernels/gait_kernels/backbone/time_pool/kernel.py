"""The last residual block's sum and its maximum over time in Triton: pixels [N T, H, W, C] -> [N, H, W, C].

A program owns a tile of the output's pixels and a chunk of channels, and walks through time. The forward
reads the branch and the shortcut once, and never writes the block's output. The activation never falls, so
the maximum can come before it.

Equal maxima share the gradient evenly, as with `amax`. So the forward also keeps their number, and the means
of the branch and of the shortcut over them. The norms' sums over the batch need no more than those, and the
backward makes one pass over the large tensors, which writes both their gradients.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.language import tensor as Block
from triton.language import tuple as Blocks

from gait_kernels.backbone.batch_norm.kernel import leak, load_batch_terms, load_norm, normalize
from gait_kernels.backbone.max_pool.kernel import CHANNEL_TILE
from gait_kernels.settings import setting
from gait_kernels.tiles import (
    ceil_div,
    channel_tile,
    load_rows,
    load_tile,
    locate,
    run,
    store_rows,
    store_tile,
)

_SIZES = ["count", "area", "steps"]


@triton.jit
def _own_pixels(area: Block, steps: Block, C: constexpr, TILE_R: constexpr, TILE_C: constexpr) -> Blocks:
    """This program's pixels of the output, the same ones in each clip's first frame, and its channels."""
    block, _, chunk = locate(1, tl.cdiv(C, TILE_C))
    r = block * TILE_R + tl.arange(0, TILE_R)
    return r, r // area * area * steps + r % area, chunk * TILE_C + tl.arange(0, TILE_C)


@triton.jit
def _load_sum(inputs: Blocks, norms: Blocks, index: Block, exists: Block, c: Block, C: constexpr) -> Blocks:
    """The branch and the shortcut in fp32, and the block's sum. Both kernels round that alike."""
    x = load_rows(inputs[0], index, exists, c, C).to(tl.float32)
    other = load_rows(inputs[1], index, exists, c, C).to(tl.float32)
    y = other
    if len(norms) > 1:
        y = normalize(other, norms[1])[1]
    return x, other, normalize(x, norms[0])[1] + y


@triton.jit
def _load_norms(coefficients: Blocks, c: Block, C: constexpr) -> Blocks:
    norms: Blocks = ()
    for k in tl.static_range(len(coefficients)):
        norms += (load_norm(coefficients[k], c, C),)
    return norms


@triton.jit(do_not_specialize=_SIZES)
def _pool_time(
    out: Block,
    inputs: Blocks,
    coefficients: Blocks,
    kept: Blocks,
    count: Block,
    area: Block,
    steps: Block,
    C: constexpr,
    TILE_R: constexpr,
    TILE_C: constexpr,
    SLOPE: constexpr,
) -> None:
    r, index, c = _own_pixels(area, steps, C, TILE_R, TILE_C)
    norms, zeros = _load_norms(coefficients, c, C), tl.zeros((TILE_R, TILE_C), tl.float32)
    peak, ties, branch, shortcut = zeros - float("inf"), zeros, zeros, zeros
    for _ in tl.range(steps, loop_unroll_factor=2):
        x, other, y = _load_sum(inputs, norms, index, r < count, c, C)
        higher, equal = (y > peak) | (y != y), y == peak
        ties = tl.where(higher, 1.0, tl.where(equal, ties + 1, ties))
        branch = tl.where(higher, x, tl.where(equal, branch + x, branch))
        shortcut = tl.where(higher, other, tl.where(equal, shortcut + other, shortcut))
        peak, index = tl.where(higher, y, peak), index + area
    store_tile(out, r, count, c, C, leak(peak, peak, SLOPE))
    values = peak, ties, branch / ties, shortcut / ties
    for k in tl.static_range(len(kept)):
        store_tile(kept[k], r, count, c, C, values[k])


@triton.jit(do_not_specialize=_SIZES)
def _pool_time_backward(
    d_peak: Block,
    inputs: Blocks,
    coefficients: Blocks,
    sums: Blocks,
    kept: Blocks,
    d_inputs: Blocks,
    count: Block,
    area: Block,
    steps: Block,
    C: constexpr,
    TILE_R: constexpr,
    TILE_C: constexpr,
) -> None:
    r, index, c = _own_pixels(area, steps, C, TILE_R, TILE_C)
    norms, peak = _load_norms(coefficients, c, C), load_tile(kept[0], r, count, c, C)
    share = load_tile(d_peak, r, count, c, C).to(tl.float32) / tl.maximum(
        load_tile(kept[1], r, count, c, C), 1
    )
    terms: Blocks = ()
    for k in tl.static_range(len(sums)):
        terms += (load_batch_terms(coefficients[k], sums[k], c, C),)
    for _ in range(steps):
        loaded = _load_sum(inputs, norms, index, r < count, c, C)
        dy = tl.where(loaded[2] == peak, share, 0.0)
        for k in tl.static_range(2):
            dx = dy
            if k < len(sums):
                dx = norms[k][1] * (dy - (terms[k][0] * (loaded[k] - norms[k][0]) + terms[k][1]))
            store_rows(d_inputs[k], index, r < count, c, C, dx)
        index += area


def _run(
    kernel: triton.JITFunction, pooled: Tensor, steps: int, tensors: tuple[Any, ...], *options: Any
) -> None:
    clips, height, width, channels = pooled.shape
    count, tile = clips * height * width, channel_tile(channels, CHANNEL_TILE)
    rows = max(1, setting("time_pool", pooled).tile * 2 // pooled.itemsize // tile)
    programs, sizes = ceil_div(count, rows) * ceil_div(channels, tile), (count, height * width, steps)
    run(kernel, "time_pool", programs, pooled, *tensors, *sizes, channels, rows, tile, *options)


def forward(
    pixels: Tensor, shortcut: Tensor, coefficients: tuple[Tensor, ...], steps: int, slope: float
) -> tuple[Tensor, Tensor]:
    """The output; and in fp32, the maxima before the activation, their number, and each norm's mean input."""
    out = pixels.new_empty(len(pixels) // steps, *pixels.shape[1:])
    kept = out.new_empty((2 + len(coefficients), *out.shape), dtype=torch.float32)
    _run(_pool_time, out, steps, ((pixels, shortcut), coefficients, kept.unbind()), slope)
    return out, kept


def backward(
    d_peak: Tensor,
    inputs: tuple[Tensor, ...],
    coefficients: tuple[Tensor, ...],
    sums: tuple[Tensor, ...],
    kept: Tensor,
    steps: int,
) -> tuple[Tensor, ...]:
    """The gradients of both inputs, from that of the maxima before the activation."""
    d_inputs = tuple(map(torch.empty_like, inputs))
    _run(_pool_time_backward, d_peak, steps, (inputs, coefficients, sums, kept[:2].unbind(), d_inputs))
    return d_inputs
