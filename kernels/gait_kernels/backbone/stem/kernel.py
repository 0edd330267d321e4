"""The stem in Triton. Its convolution is so cheap that it is computed again from the frames, and not stored.

With p a pixel's patch, followed by a 1, the convolution is x = p W. W is a matrix [K, C], with a row for the
1 if there is a bias. A program owns tiles of groups of pixels (see patches.py) and a chunk of their channels.

    _stem_products  reads the frames, and writes partial sums of p^T p. The norm's statistics follow from them
    _stem           reads the frames, and writes the activation
    _stem_backward  reads the frames and the activation's gradient, and writes partial sums of p^T dy. If the
                    next convolution needs the activation for its weight's gradient, it writes that again

The frames need no gradient, so that of x, scale (dy - a (x - mean) - b), is never formed. The weight's is

    scale (sum p^T dy - a sum p^T (x - mean) - b sum p^T)

The last two sums follow from that of p^T p. Those of dy and dy x, for a and b, follow from the first. A tiny
kernel, _stem_gradients, does this algebra. There are no atomics.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.language import tensor as Block
from triton.language import tuple as Blocks

from gait_kernels import backend
from gait_kernels.backbone.batch_norm.kernel import (
    leak,
    load_batch_terms,
    load_gradients,
    load_norm,
    store_sums,
)
from gait_kernels.backbone.batch_norm.reference import over_processes
from gait_kernels.backbone.max_pool.kernel import locate_cells
from gait_kernels.backbone.stem.patches import describe_patches
from gait_kernels.launch import convolution_precision
from gait_kernels.settings import setting
from gait_kernels.tiles import (
    ceil_div,
    channel_tile,
    load_tile,
    load_vector,
    locate,
    power_of_two,
    run,
    store_tile,
)

_GROUPS_PER_PROGRAM = {"stem_products": 4096, "stem": 1024, "stem_backward": 4096}
_CHANNEL_TILE = 64
_SIZES = ["count", "steps", "out_steps"]


@triton.jit
def _load_patches(
    frames: Block, first: Block, sizes: Blocks, k: Block, P: constexpr, TILE_R: constexpr
) -> Block:
    """Elements k of the patches of groups `first` onward. Past a patch's end they are 1; past the last, 0."""
    count, steps, out_steps = sizes
    frame, row, group, inside = locate_cells(first, count, P.out_rows, P.out_groups, 1, TILE_R)
    if steps is not None:
        clip, step = frame.to(tl.int32) // out_steps, frame.to(tl.int32) % out_steps
        frame = clip.to(tl.int64) * steps + step * P.time_stride
    line = k // P.segment
    start = frame * P.frame_size + (row * P.next_row + group * P.next_group)
    offset = line // P.kernel_rows * P.tap_later + line % P.kernel_rows * P.tap_down + k % P.segment
    wanted = inside[:, None] & (line < P.lines)[None, :]
    return tl.load(
        frames + start[:, None] + offset[None, :], mask=wanted, other=inside[:, None].to(tl.float32)
    )


@triton.jit
def _own_place(k: Block, pixel: Block, P: constexpr) -> tuple[Block, Block]:
    """Where element k of a group's patch lies in the patch of one of its pixels, and whether it does."""
    line, across = k // P.segment, k % P.segment // P.inputs - pixel * P.column_stride
    tap = across // P.column_dilation
    is_tap = (line < P.lines) & (across >= 0) & (across % P.column_dilation == 0) & (tap < P.kernel_columns)
    place = (line * P.kernel_columns + tap) * P.inputs + k % P.segment % P.inputs
    is_one = k == P.lines * P.segment
    return tl.where(is_one, P.length, place), (is_tap | is_one) & (pixel < P.group)


@triton.jit
def _load_banded(matrix: Block, k: Block, n: Block, K: constexpr, P: constexpr) -> Block:
    """Rows k and columns n of the matrix that takes a group's patch to all its pixels' channels."""
    place, exists = _own_place(k[:, None], (n // P.channels)[None, :], P)
    return tl.load(matrix + place * P.channels + (n % P.channels)[None, :], exists & (place < K), other=0.0)


@triton.jit
def _load_affine(coefficients: Block, n: Block, P: constexpr) -> Blocks:
    """Load the norm as a scale and a shift. A third vector would not fit the registers."""
    mean, scale, bias = load_norm(coefficients, n % P.channels, P.channels)
    return scale, bias - mean * scale


@triton.jit
def _convolve(patches: Block, banded: Block) -> Block:
    """Convolve one tile, transposed so that a thread holds few channels of the norm in its registers."""
    return tl.trans(tl.dot(tl.trans(banded), tl.trans(patches)))


@triton.jit
def _convolve_in_parts(
    frames: Block,
    matrix: Block,
    first: Block,
    sizes: Blocks,
    n: Block,
    K: constexpr,
    P: constexpr,
    TILE_R: constexpr,
    PRECISION: constexpr,
) -> Block:
    """Convolve patches that are too long for one tile, a piece at a time."""
    x = tl.zeros((TILE_R, n.shape[0]), tl.float32)
    STEP: constexpr = 512 // frames.dtype.element_ty.primitive_bitwidth
    for start in range(0, P.lines * P.segment + 1, STEP):
        k = start + tl.arange(0, STEP)
        patches = _load_patches(frames, first, sizes, k, P, TILE_R)
        x = tl.dot(patches, _load_banded(matrix, k, n, K, P), x, input_precision=PRECISION)
    return x


@triton.jit(do_not_specialize=_SIZES)
def _stem_products(
    frames: Block,
    partials: Block,
    count: Block,
    steps: Block,
    out_steps: Block,
    P: constexpr,
    GROUPS: constexpr,
    TILE_R: constexpr,
    TILE_K: constexpr,
    PARTS: constexpr,
) -> None:
    """Sum p^T p over the patches p. 16-bit values are multiplied in fp32, and fp32 ones in fp64."""
    WIDE: constexpr = partials.dtype.element_ty
    block, down, across = locate(PARTS, PARTS)
    i, j = down * TILE_K + tl.arange(0, TILE_K), across * TILE_K + tl.arange(0, TILE_K)
    sums, sizes = tl.zeros((TILE_K, TILE_K), WIDE), (count, steps, out_steps)
    for start in range(0, tl.minimum(count - block * GROUPS, GROUPS).to(tl.int32), TILE_R):
        left = _load_patches(frames, block * GROUPS + start, sizes, i, P, TILE_R)
        right = left if PARTS == 1 else _load_patches(frames, block * GROUPS + start, sizes, j, P, TILE_R)
        if WIDE.is_fp64():
            left, right = left.to(WIDE), right.to(WIDE)
        sums = tl.dot(tl.trans(left), right, sums, input_precision="ieee", out_dtype=WIDE)

    for pixel in range(P.group):
        row, in_rows = _own_place(i[:, None], pixel, P)
        column, in_columns = _own_place(j[None, :], pixel, P)
        own = partials + (block * P.group + pixel) * ((P.length + 1) * (P.length + 1))
        tl.store(own + row * (P.length + 1) + column, sums, mask=in_rows & in_columns)


@triton.jit(do_not_specialize=_SIZES)
def _stem(
    frames: Block,
    matrix: Block,
    coefficients: Block,
    out: Block,
    count: Block,
    steps: Block,
    out_steps: Block,
    P: constexpr,
    GROUPS: constexpr,
    TILE_R: constexpr,
    TILE_K: constexpr,
    PARTS: constexpr,
    K: constexpr,
    TILE_N: constexpr,
    WHOLE: constexpr,
    PRECISION: constexpr,
    SLOPE: constexpr,
) -> None:
    N: constexpr = P.group * P.channels
    block, _, chunk = locate(1, tl.cdiv(N, TILE_N))
    k, n = tl.arange(0, TILE_K), chunk * TILE_N + tl.arange(0, TILE_N)
    scale, shift = _load_affine(coefficients, n, P)
    banded, sizes = _load_banded(matrix, k, n, K, P), (count, steps, out_steps)
    for start in range(0, tl.minimum(count - block * GROUPS, GROUPS).to(tl.int32), TILE_R):
        first = block * GROUPS + start
        if WHOLE:
            x = _convolve(_load_patches(frames, first, sizes, k, P, TILE_R), banded)
        else:
            x = _convolve_in_parts(frames, matrix, first, sizes, n, K, P, TILE_R, PRECISION)
        y = x * scale + shift
        store_tile(out + first * N, tl.arange(0, TILE_R), count - first, n, N, leak(y, y, SLOPE))


@triton.jit(do_not_specialize=_SIZES)
def _stem_backward(
    frames: Block,
    matrix: Block,
    coefficients: Block,
    grad: Block,
    other_grad: Block,
    partials: Block,
    out: Block,
    count: Block,
    steps: Block,
    out_steps: Block,
    P: constexpr,
    GROUPS: constexpr,
    TILE_R: constexpr,
    TILE_K: constexpr,
    PARTS: constexpr,
    K: constexpr,
    TILE_N: constexpr,
    WHOLE: constexpr,
    PRECISION: constexpr,
    SLOPE: constexpr,
) -> None:
    """Sum p^T dy over the patches p. `other_grad` is the gradient from a second reader, if any."""
    N: constexpr = P.group * P.channels
    DTYPE: constexpr = frames.dtype.element_ty
    block, part, chunk = locate(PARTS, tl.cdiv(N, TILE_N))
    k, n = part * TILE_K + tl.arange(0, TILE_K), chunk * TILE_N + tl.arange(0, TILE_N)
    scale, shift = _load_affine(coefficients, n, P)
    banded, sizes = _load_banded(matrix, k, n, K, P), (count, steps, out_steps)

    sums, r = tl.zeros((TILE_K, TILE_N), tl.float32), tl.arange(0, TILE_R)
    for start in range(0, tl.minimum(count - block * GROUPS, GROUPS).to(tl.int32), TILE_R):
        first = block * GROUPS + start
        left = tl.minimum(count - first, TILE_R).to(tl.int32)
        g = load_gradients(grad, other_grad, first + r, count, n, N)
        patches = _load_patches(frames, first, sizes, k, P, TILE_R)
        if WHOLE:
            x = _convolve(patches, banded)
        else:
            x = _convolve_in_parts(frames, matrix, first, sizes, n, K, P, TILE_R, PRECISION)
        y = x * scale + shift
        activated = leak(y, y, SLOPE).to(DTYPE)
        if out is not None:
            store_tile(out + first * N, r, tl.where(part == 0, left, 0), n, N, activated)
        sums = tl.dot(tl.trans(patches), leak(activated, g, SLOPE).to(DTYPE), sums, input_precision=PRECISION)

    pixel = (n // P.channels)[None, :]
    place, exists = _own_place(k[:, None], pixel, P)
    partials += block * (P.group * (P.length + 1) * P.channels)
    tl.store(
        partials + (pixel * (P.length + 1) + place) * P.channels + (n % P.channels)[None, :], sums, exists
    )


@triton.jit
def _stem_gradients(
    sums: Block,
    matrix: Block,
    coefficients: Block,
    patches: Block,
    with_x: Block,
    totals: Block,
    own: Block,
    d_matrix: Block,
    K: constexpr,
    L: constexpr,
    C: constexpr,
    TILE_K: constexpr,
    TILE_C: constexpr,
) -> None:
    """Finish the gradients from the sum of p^T dy. `totals` are the norm's over all processes."""
    k, c = tl.arange(0, TILE_K), tl.program_id(0) * TILE_C + tl.arange(0, TILE_C)
    mean, scale, _ = load_norm(coefficients, c, C)
    with_dy, gradients = load_tile(sums, k, K, c, C), load_vector(sums, L - 1, c, C)
    products = tl.sum(with_dy * load_tile(matrix, k, K, c, C), axis=0)[None, :] - mean * gradients
    store_sums(own, 0, coefficients, products, gradients, c, C)
    if patches is not None:
        tl.debug_barrier()
        a, b = load_batch_terms(coefficients, own if totals is None else totals, c, C)
        alone = tl.load(patches + (L - 1) * L + k, mask=k < K, other=0.0)[:, None]
        with_dy -= (a * (load_tile(with_x, k, K, c, C) - alone * mean) + b * alone).to(tl.float32)
    store_tile(d_matrix, k, K, c, C, with_dy * scale)


class _Tiling:
    """How one launch covers a convolution's output. `layer` is its size, geometry and output size."""

    def __init__(self, family: str, frames: Tensor, channels: int, *layer: Sequence[int]) -> None:
        self.family, self.frames, out = family, frames, layer[2]
        self.patches = patches = describe_patches(frames, channels, *layer)
        count, patch_tile = len(frames) * math.prod(out) // patches.group, 128 // frames.itemsize
        rows = max(16, setting(family, frames).tile * 4 // frames.itemsize**2 // _CHANNEL_TILE)
        groups = max(rows, _GROUPS_PER_PROGRAM[family])
        self.blocks = ceil_div(count, groups)
        self.parts = ceil_div(patches.lines * patches.segment + 1, patch_tile)
        self.whole = self.parts == 1 and frames.itemsize == 2  # whether one product takes a whole patch
        steps = (frames.shape[1], out[0]) if len(out) == 3 else (None, None)
        self.sizes = (count, *steps, patches, groups, rows, patch_tile, self.parts)

    def convolve(
        self, kernel: triton.JITFunction, parts: int, slope: float, *tensors: Any, **options: Any
    ) -> None:
        """Launch a kernel that computes x. The first of `tensors` is the matrix."""
        width = self.patches.group * self.patches.channels
        columns = channel_tile(width, _CHANNEL_TILE)
        constants = len(tensors[0]), columns, self.whole, convolution_precision(self.frames.dtype), slope
        programs = self.blocks * parts * ceil_div(width, columns)
        run(kernel, self.family, programs, self.frames, *tensors, *self.sizes, *constants, **options)


def products(frames: Tensor, *layer: Sequence[int]) -> Tensor:
    """The sum of p^T p over all pixels: fp64 [L, L], for patches of L values with their 1."""
    tiling = _Tiling("stem_products", frames, 1, *layer)
    side, wide = tiling.patches.length + 1, torch.float32 if frames.itemsize == 2 else torch.float64
    partials = frames.new_empty((tiling.blocks * tiling.patches.group, side, side), dtype=wide)
    run(_stem_products, tiling.family, tiling.blocks * tiling.parts**2, frames, partials, *tiling.sizes)
    return partials.sum(dim=0, dtype=torch.float64)


def forward(
    frames: Tensor, matrix: Tensor, coefficients: Tensor, slope: float, layer: Sequence[Sequence[int]]
) -> Tensor:
    out = frames.new_empty(len(frames), *layer[2], matrix.shape[1])
    _Tiling("stem", frames, matrix.shape[1], *layer).convolve(_stem, 1, slope, matrix, coefficients, out)
    return out


def backward_sums(
    frames: Tensor,
    matrix: Tensor,
    coefficients: Tensor,
    slope: float,
    layer: Sequence[Sequence[int]],
    grad: Tensor,
    other_grad: Tensor | None,
    out: Tensor | None,
) -> Tensor:
    """Partial sums of p^T dy, [blocks, L, C]. This also fills `out` with the activation, if given."""
    tiling = _Tiling("stem_backward", frames, matrix.shape[1], *layer)
    shape = tiling.blocks * tiling.patches.group, tiling.patches.length + 1, matrix.shape[1]
    partials = frames.new_empty(shape, dtype=torch.float32)
    # Left alone, ptxas takes a few registers more, and only three programs fit an SM in place of four.
    fits = tiling.whole and other_grad is None and backend.compute_capability(frames.device) == 90
    tensors = matrix, coefficients, grad, other_grad, partials, out
    tiling.convolve(_stem_backward, tiling.parts, slope, *tensors, **({"maxnreg": 128} if fits else {}))
    return partials


def gradients(
    partials: Tensor, matrix: Tensor, coefficients: Tensor, batch: Sequence[Tensor | None], synchronized: bool
) -> tuple[Tensor, Tensor]:
    """The matrix's gradient, and the norm's as [2, C]. In training, `batch` sums p^T p and p^T x."""
    (rows, channels), sums = matrix.shape, partials.sum(dim=0)
    own, d_matrix = sums.new_empty(2, channels), torch.empty_like(matrix)
    inputs = sums, matrix, coefficients, *batch
    sizes = rows, len(sums), channels, power_of_two(rows), 8
    launch = partial(run, _stem_gradients, "stem_backward", ceil_div(channels, 8), *inputs)
    launch(None, own, d_matrix, *sizes)
    if synchronized:
        launch(over_processes(own, synchronized), own, d_matrix, *sizes)
    return d_matrix, own
