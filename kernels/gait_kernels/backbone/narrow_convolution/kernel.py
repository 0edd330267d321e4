"""A 3x3 convolution with stride 1 and padding 1 in Triton, on pixels [F, H, W, C] in 16 bits.

With 32 output channels, a product of one pixel's taps is too narrow for the tensor cores. So two neighbouring
pixels form a group, which reads a window of four pixels from each row, and multiplies it by a banded matrix.
With 64 a group is one pixel. A program owns a tile of the frames' groups of columns, and walks down the rows.

    _narrow_convolution  reads each row's windows once, and adds them to three rows of the output
    _narrow_weight       reads the windows and the output's gradient, and writes partial sums of the weight's

The input's gradient is the first kernel's result with the weight mirrored. There are no atomics.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.language import tensor as Block
from triton.language import tuple as Blocks

from gait_kernels.settings import setting
from gait_kernels.tiles import ceil_div, locate, run

_GROUP_CHANNELS, _WINDOW = constexpr(64), constexpr(4)
_PROCESSORS = 132  # of an H100
_FEWEST_ROWS = 8


@triton.jit
def _own_groups(
    tile: Block, count: Block, H: constexpr, W: constexpr, G: constexpr, TILE: constexpr
) -> Blocks:
    """The tile's first frame; each group's top pixel from there; its column; and whether it exists."""
    frame, index = tile * TILE // (W // G), (tile * TILE % (W // G)).to(tl.int32) + tl.arange(0, TILE)
    column = index % (W // G) * G
    return frame, index // (W // G) * (H * W) + column, column, tile * TILE + tl.arange(0, TILE) < count


@triton.jit
def _load_windows(
    pixels: Block, groups: Blocks, row: Block, H: constexpr, W: constexpr, C: constexpr, G: constexpr
) -> Block:
    frame, top, column, exists = groups
    k = tl.arange(0, _WINDOW * C)
    at = column[:, None] + (k // C - 1)[None, :]
    wanted = exists[:, None] & (at >= 0) & (at < W) & (k // C < G + 2)[None, :]
    return tl.load(
        pixels + (frame * H + row) * (W * C) + ((top - 1) * C)[:, None] + k[None, :], wanted, other=0.0
    )


@triton.jit
def _outputs(groups: Blocks, row: Block, H: constexpr, W: constexpr, N: constexpr) -> tuple[Block, Block]:
    """Where the groups' pixels of one row lie in a tensor with N channels, and which of them exist."""
    frame, top, _, exists = groups
    places = (frame * H + row) * (W * N) + ((top * N)[:, None] + tl.arange(0, _GROUP_CHANNELS)[None, :])
    return places, tl.where((row >= 0) & (row < H), exists, False)[:, None]


@triton.jit
def _banded(row: constexpr, C: constexpr, N: constexpr, MIRRORED: constexpr) -> tuple[Block, Block]:
    """Where each element of a kernel row's banded matrix lies in the weight, and if it is in the band."""
    k, n = tl.arange(0, _WINDOW * C)[:, None], tl.arange(0, _GROUP_CHANNELS)[None, :]
    column = k // C - n // N
    tap = 3 * row + column
    places = (k % C * 9 + 8 - tap) * N + n % N if MIRRORED else (n % N * 9 + tap) * C + k % C
    return places, (column >= 0) & (column < 3)


@triton.jit(do_not_specialize=["count", "rows"])
def _narrow_convolution(
    pixels: Block,
    weight: Block,
    out: Block,
    count: Block,
    rows: Block,
    H: constexpr,
    W: constexpr,
    C: constexpr,
    N: constexpr,
    TILE: constexpr,
    MIRRORED: constexpr,
) -> None:
    """A program writes `rows` rows of the N output channels."""
    G: constexpr = _GROUP_CHANNELS // N
    DTYPE: constexpr = out.dtype.element_ty
    tile, band, _ = locate(tl.cdiv(H, rows), 1)
    groups, first, stop = (
        _own_groups(tile, count, H, W, G, TILE),
        band * rows,
        tl.minimum(band * rows + rows, H),
    )
    matrices: Blocks = ()
    for k in tl.static_range(3):
        places, in_band = _banded(k, C, N, MIRRORED)
        matrices += (tl.load(weight + places, in_band, other=0.0),)

    above, level = (
        tl.zeros((TILE, _GROUP_CHANNELS), tl.float32),
        tl.zeros((TILE, _GROUP_CHANNELS), tl.float32),
    )
    for row in tl.range(tl.maximum(first - 1, 0), tl.minimum(stop + 1, H), num_stages=3):
        windows = _load_windows(pixels, groups, row, H, W, C, G)
        below = tl.dot(windows, matrices[0])  # in another order, ptxas runs the products one at a time
        level = tl.dot(windows, matrices[1], level)
        above = tl.dot(windows, matrices[2], above)
        own, exists = _outputs(groups, tl.where(row > first, row - 1, -1), H, W, N)
        tl.store(out + own, above.to(DTYPE), exists)
        above, level = level, below
    own, exists = _outputs(groups, tl.where(stop == H, H - 1, -1), H, W, N)
    tl.store(out + own, above.to(DTYPE), exists)


@triton.jit
def _load_gradient(
    grad: Block, groups: Blocks, row: Block, H: constexpr, W: constexpr, N: constexpr
) -> Block:
    places, exists = _outputs(groups, row, H, W, N)
    return tl.load(grad + places, exists, other=0.0)


@triton.jit(do_not_specialize=["count"])
def _narrow_weight(
    pixels: Block,
    grad: Block,
    partials: Block,
    count: Block,
    H: constexpr,
    W: constexpr,
    C: constexpr,
    N: constexpr,
    TILE: constexpr,
) -> None:
    """Sum the weight's gradient [N, 3, 3, C], separately for each pixel of a group."""
    G: constexpr = _GROUP_CHANNELS // N
    zeros = tl.zeros((_WINDOW * C, _GROUP_CHANNELS), tl.float32)
    top, middle, bottom = zeros, zeros, zeros
    for tile in range(tl.program_id(0), tl.cdiv(count, TILE), tl.num_programs(0)):
        groups = _own_groups(tl.cast(tile, tl.int64), count, H, W, G, TILE)
        for row in tl.range(H, num_stages=5):
            windows = tl.trans(_load_windows(pixels, groups, row, H, W, C, G))
            below = _load_gradient(grad, groups, row + 1, H, W, N)
            level = _load_gradient(grad, groups, row, H, W, N)
            above = _load_gradient(grad, groups, row - 1, H, W, N)
            top = tl.dot(windows, below, top)
            middle = tl.dot(windows, level, middle)
            bottom = tl.dot(windows, above, bottom)

    own = partials + (tl.program_id(0) * G + tl.arange(0, _GROUP_CHANNELS) // N)[None, :] * (9 * C * N)
    sums = top, middle, bottom
    for k in tl.static_range(3):
        places, in_band = _banded(k, C, N, False)
        tl.store(own + places, sums[k], in_band)


def _sizes(pixels: Tensor, outputs: int, family: str) -> tuple[int, int, tuple[int, ...]]:
    """The number of groups of columns, that of their tiles, and the kernels' constants."""
    frames, height, width, channels = pixels.shape
    count, tile = frames * width * outputs // _GROUP_CHANNELS.value, setting(family, pixels).tile
    return count, ceil_div(count, tile), (height, width, channels, outputs, tile)


def convolve(pixels: Tensor, weight: Tensor, mirrored: bool = False) -> Tensor:
    """[F, H, W, C] -> [F, H, W, O] for a weight [O, 3, 3, C]. If `mirrored`, a gradient goes back."""
    height, outputs = pixels.shape[1], weight.shape[3 if mirrored else 0]
    count, tiles, constants = _sizes(pixels, outputs, "narrow_convolution")
    rows = min(
        height, max(_FEWEST_ROWS, height * tiles // (4 * _PROCESSORS))
    )  # few frames must fill the card too
    out, programs = pixels.new_empty(*pixels.shape[:3], outputs), tiles * ceil_div(height, rows)
    run(
        _narrow_convolution,
        "narrow_convolution",
        programs,
        pixels,
        weight,
        out,
        count,
        rows,
        *constants,
        mirrored,
    )
    return out


def weight_gradient(pixels: Tensor, grad: Tensor) -> Tensor:
    """Return the weight's gradient [O, 3, 3, C] in fp32."""
    count, tiles, constants = _sizes(pixels, grad.shape[3], "narrow_weight")
    programs, group = min(tiles, _PROCESSORS), _GROUP_CHANNELS.value // grad.shape[3]
    partials = grad.new_empty((programs * group, grad.shape[3], 3, 3, pixels.shape[3]), dtype=torch.float32)
    run(_narrow_weight, "narrow_weight", programs, pixels, grad, partials, count, *constants)
    return partials.sum(dim=0)
