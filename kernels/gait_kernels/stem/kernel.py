"""The stem in Triton. Its convolution is so cheap that each kernel computes it again from the frames.

A program owns tiles of output pixels and a chunk of channels. It gathers each pixel's patch p, appends a 1,
and multiplies by the weight: x = p W. W is a matrix [K, C], with a row for the 1 if there is a bias.

    _stem_moments   reads the frames, and writes the partial moments of x
    _stem           reads the frames, and writes the activation
    _stem_backward  reads the frames and the activation's gradient, and writes partial sums. If the next
                    convolution needs the activation for its weight's gradient, it writes that again

The frames need no gradient, so that of x, scale (dy - a (x - mean) - b), is never formed. The weight's is

    scale (sum p^T dy - a sum p^T (x - mean) - b sum p^T)

One pass gives these three sums. The norm's own, of dy and of dy (x - mean), follow from the first, thanks to
the 1. There are no atomics.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.language import tensor as Block
from triton.language import tuple as Blocks

from gait_kernels.batch_norm.kernel import leak, load_norm, normalize, store_moments
from gait_kernels.convolution import output_size, split_geometry
from gait_kernels.launch import convolution_precision
from gait_kernels.max_pool.kernel import locate_cells
from gait_kernels.settings import setting
from gait_kernels.tiles import channel_tile, load_tile, locate, run, store_tile

_PIXELS_PER_SUM = 2048
_PATCH_TILE = 32
_CHANNEL_TILES = {"stem": 64, "stem_backward": 32}  # with 64, the backward's sums would spill
_SIZES = ["count", "steps", "out_steps"]
# An axis of the convolution is a tuple of these.
_KERNEL, _STRIDE, _PADDING, _DILATION, _SIZE, _OUT = (constexpr(index) for index in range(6))


@triton.jit
def _along(out: Block, tap: Block, size: Block, AXIS: constexpr) -> tuple[Block, Block, Block]:
    """On one axis: where each pixel's patch starts, how far in each tap lies, and which taps are inside."""
    start, offset = out * AXIS[_STRIDE] - AXIS[_PADDING], tap * AXIS[_DILATION]
    at = start[:, None] + offset[None, :]
    return start, offset, (at >= 0) & (at < size)


@triton.jit
def _load_patches(
    frames: Block,
    first: Block,
    sizes: Blocks,
    k: Block,
    TIME: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    INPUTS: constexpr,
    TILE_R: constexpr,
) -> Block:
    """Elements k of the patches of output pixels `first` onward, as [TILE_R, k]. Past the end they are 0."""
    count, steps, out_steps = sizes
    AREA: constexpr = ROWS[_KERNEL] * COLUMNS[_KERNEL]
    TAPS: constexpr = TIME[_KERNEL] * AREA
    frame, row, column, inside = locate_cells(first, count, ROWS[_OUT], COLUMNS[_OUT], 1, TILE_R)
    tap = k // INPUTS
    top, down, in_rows = _along(row, tap % AREA // COLUMNS[_KERNEL], ROWS[_SIZE], ROWS)
    left, right, in_columns = _along(column, tap % COLUMNS[_KERNEL], COLUMNS[_SIZE], COLUMNS)
    wanted = inside[:, None] & (tap < TAPS)[None, :] & in_rows & in_columns
    if steps is not None:
        begin, later, in_clip = _along(frame.to(tl.int32) % out_steps, tap // AREA, steps, TIME)
        frame = (frame.to(tl.int32) // out_steps).to(tl.int64) * steps + begin
        down, wanted = down + later * ROWS[_SIZE], wanted & in_clip
    start = ((frame * ROWS[_SIZE] + top) * COLUMNS[_SIZE] + left) * INPUTS
    offset = (down * COLUMNS[_SIZE] + right) * INPUTS + k % INPUTS
    patches = tl.load(frames + start[:, None] + offset[None, :], mask=wanted, other=0.0)
    return tl.where(inside[:, None] & (k == TAPS * INPUTS)[None, :], 1.0, patches).to(patches.dtype)


@triton.jit
def _convolve(
    frames: Block,
    matrix: Block,
    first: Block,
    sizes: Blocks,
    c: Block,
    TIME: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    INPUTS: constexpr,
    K: constexpr,
    C: constexpr,
    TILE_R: constexpr,
    TILE_K: constexpr,
    PRECISION: constexpr,
) -> Block:
    x = tl.zeros((TILE_R, c.shape[0]), tl.float32)
    for start in range(0, K, TILE_K):
        k = start + tl.arange(0, TILE_K)
        patches = _load_patches(frames, first, sizes, k, TIME, ROWS, COLUMNS, INPUTS, TILE_R)
        x = tl.dot(patches, load_tile(matrix, k, K, c, C), x, input_precision=PRECISION)
    return x


@triton.jit(do_not_specialize=_SIZES)
def _stem_moments(
    frames: Block,
    matrix: Block,
    partials: Block,
    count: Block,
    steps: Block,
    out_steps: Block,
    TIME: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    INPUTS: constexpr,
    K: constexpr,
    C: constexpr,
    TILE_R: constexpr,
    TILE_K: constexpr,
    TILE_C: constexpr,
    PIXELS: constexpr,
    PRECISION: constexpr,
) -> None:
    block, _, chunk = locate(1, tl.cdiv(C, TILE_C))
    r, c = tl.arange(0, TILE_R), chunk * TILE_C + tl.arange(0, TILE_C)
    first, sizes = block * PIXELS, (count, steps, out_steps)
    own = tl.minimum(count - first, PIXELS).to(tl.int32)

    pivot = tl.zeros((TILE_C,), tl.float32)
    sums, squares = tl.zeros((TILE_R, TILE_C), tl.float32), tl.zeros((TILE_R, TILE_C), tl.float32)
    for start in range(0, own, TILE_R):
        x = _convolve(
            frames,
            matrix,
            first + start,
            sizes,
            c,
            TIME,
            ROWS,
            COLUMNS,
            INPUTS,
            K,
            C,
            TILE_R,
            TILE_K,
            PRECISION,
        )
        if start == 0:
            pivot = tl.sum(x, axis=0) / tl.minimum(own, TILE_R)
        centred = tl.where((start + r < own)[:, None], x - pivot[None, :], 0.0)
        sums += centred
        squares += centred * centred
    store_moments(partials, block, own, pivot, sums, squares, c, C)


@triton.jit(do_not_specialize=_SIZES)
def _stem(
    frames: Block,
    matrix: Block,
    coefficients: Block,
    out: Block,
    count: Block,
    steps: Block,
    out_steps: Block,
    TIME: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    INPUTS: constexpr,
    K: constexpr,
    C: constexpr,
    TILE_R: constexpr,
    TILE_K: constexpr,
    TILE_C: constexpr,
    PIXELS: constexpr,
    PRECISION: constexpr,
    SLOPE: constexpr,
) -> None:
    block, _, chunk = locate(1, tl.cdiv(C, TILE_C))
    c = chunk * TILE_C + tl.arange(0, TILE_C)
    norm, sizes = load_norm(coefficients, c, C), (count, steps, out_steps)
    for start in range(0, tl.minimum(count - block * PIXELS, PIXELS).to(tl.int32), TILE_R):
        first = block * PIXELS + start
        x = _convolve(
            frames, matrix, first, sizes, c, TIME, ROWS, COLUMNS, INPUTS, K, C, TILE_R, TILE_K, PRECISION
        )
        y = normalize(x, norm)[1]
        store_tile(out, first + tl.arange(0, TILE_R), count, c, C, leak(y, y, SLOPE))


@triton.jit(do_not_specialize=_SIZES)
def _stem_backward(
    frames: Block,
    matrix: Block,
    coefficients: Block,
    grad: Block,
    partials: Block,
    out: Block,
    count: Block,
    steps: Block,
    out_steps: Block,
    TIME: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    INPUTS: constexpr,
    K: constexpr,
    C: constexpr,
    TILE_R: constexpr,
    TILE_K: constexpr,
    TILE_C: constexpr,
    PIXELS: constexpr,
    PRECISION: constexpr,
    SLOPE: constexpr,
) -> None:
    """Writes the three sums as [3, L, C], with L - 1 values in a patch. Programs share out a long patch."""
    L: constexpr = TIME[_KERNEL] * ROWS[_KERNEL] * COLUMNS[_KERNEL] * INPUTS + 1
    DTYPE: constexpr = frames.dtype.element_ty
    block, part, chunk = locate((L + TILE_K - 1) // TILE_K, tl.cdiv(C, TILE_C))
    k, c = part * TILE_K + tl.arange(0, TILE_K), chunk * TILE_C + tl.arange(0, TILE_C)
    norm, sizes = load_norm(coefficients, c, C), (count, steps, out_steps)

    with_dy, with_x = tl.zeros((TILE_K, TILE_C), tl.float32), tl.zeros((TILE_K, TILE_C), tl.float32)
    alone = tl.zeros((TILE_K, 16), tl.float32)
    for start in range(0, tl.minimum(count - block * PIXELS, PIXELS).to(tl.int32), TILE_R):
        first = block * PIXELS + start
        r = first + tl.arange(0, TILE_R)
        g = load_tile(grad, r, count, c, C)
        x = _convolve(
            frames, matrix, first, sizes, c, TIME, ROWS, COLUMNS, INPUTS, K, C, TILE_R, TILE_K, PRECISION
        )
        patches = tl.trans(_load_patches(frames, first, sizes, k, TIME, ROWS, COLUMNS, INPUTS, TILE_R))
        centred, y = normalize(x, norm)
        if out is not None:
            store_tile(out, r, tl.where(part == 0, count, 0), c, C, leak(y, y, SLOPE))
        with_dy = tl.dot(
            patches, leak(y, g.to(tl.float32), SLOPE).to(DTYPE), with_dy, input_precision=PRECISION
        )
        with_x = tl.dot(patches, centred.to(DTYPE), with_x, input_precision=PRECISION)
        if DTYPE.primitive_bitwidth == 16:  # a silhouette repeats one x, whose rounding would not average out
            with_x = tl.dot(patches, (centred - centred.to(DTYPE).to(tl.float32)).to(DTYPE), with_x)
        alone = tl.dot(patches, tl.full((TILE_R, 16), 1.0, DTYPE), alone, input_precision=PRECISION)

    partials += block * (3 * L * C)
    store_tile(partials, k, L, c, C, with_dy)
    store_tile(partials + L * C, k, L, c, C, with_x)
    store_tile(partials + 2 * L * C, k, L, c, C, tl.max(alone, axis=1)[:, None] + tl.zeros_like(with_x))


class _Tiling:
    """How one launch covers the convolution's output, whose shape is `shape`."""

    def __init__(
        self, frames: Tensor, matrix: Tensor, kernel: Sequence[int], geometry: Sequence[int], family: str
    ) -> None:
        size, (patch, channels) = frames.shape[1:-1], matrix.shape
        out = output_size(size, kernel, geometry)
        *time, rows, columns = zip(kernel, *split_geometry(geometry), size, out, strict=True)
        # A clip's length is no constant of the kernel, so that a new length compiles nothing.
        steps, along_time = (time[0][4:], time[0][:4]) if time else ((None, None), (1, 1, 0, 1))
        self.family, self.tensors, self.shape = family, (frames, matrix), (len(frames), *out, channels)
        count, tile = math.prod(self.shape[:-1]), channel_tile(channels, _CHANNEL_TILES[family])
        tile_rows = max(16, setting(family, frames).tile * 2 // frames.itemsize // max(tile, _PATCH_TILE))
        self.length = math.prod(kernel) * frames.shape[-1] + 1  # of a patch with its 1
        patch_tile = channel_tile(self.length, _PATCH_TILE)
        self.parts = triton.cdiv(self.length, patch_tile)
        if time or self.parts > 1:  # their addresses take more registers
            tile_rows = max(16, tile_rows // 2)
        pixels = max(tile_rows, _PIXELS_PER_SUM)
        self.blocks, self.chunks = triton.cdiv(count, pixels), triton.cdiv(channels, tile)
        self.sizes = (count, *steps, along_time, rows, columns, frames.shape[-1], patch, channels)
        self.tiles = (tile_rows, patch_tile, tile, pixels, convolution_precision(frames.dtype))

    def run(
        self, kernel: triton.JITFunction, tensors: tuple[Any, ...], *options: Any, parts: int = 1
    ) -> None:
        programs = self.blocks * parts * self.chunks
        run(kernel, self.family, programs, *self.tensors, *tensors, *self.sizes, *self.tiles, *options)


def moments(frames: Tensor, matrix: Tensor, kernel: Sequence[int], geometry: Sequence[int]) -> Tensor:
    tiling = _Tiling(frames, matrix, kernel, geometry, "stem")
    partials = frames.new_empty((tiling.blocks, 3, matrix.shape[1]), dtype=torch.float64)
    tiling.run(_stem_moments, (partials,))
    return partials.sum(dim=0)


def forward(
    frames: Tensor,
    matrix: Tensor,
    kernel: Sequence[int],
    geometry: Sequence[int],
    coefficients: Tensor,
    slope: float,
) -> Tensor:
    tiling = _Tiling(frames, matrix, kernel, geometry, "stem")
    out = frames.new_empty(tiling.shape)
    tiling.run(_stem, (coefficients, out), slope)
    return out


def backward_sums(
    frames: Tensor,
    matrix: Tensor,
    kernel: Sequence[int],
    geometry: Sequence[int],
    coefficients: Tensor,
    slope: float,
    grad: Tensor,
    out: Tensor | None,
) -> Tensor:
    """Each block's three sums, [blocks, 3, L, C]. This also fills `out` with the activation, if given."""
    tiling = _Tiling(frames, matrix, kernel, geometry, "stem_backward")
    partials = frames.new_empty((tiling.blocks, 3, tiling.length, matrix.shape[1]), dtype=torch.float32)
    tiling.run(_stem_backward, (coefficients, grad, partials, out), slope, parts=tiling.parts)
    return partials
