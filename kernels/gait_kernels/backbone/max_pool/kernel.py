"""The max pools in Triton, and the helpers with which the norm's kernels pool as they go.

A frame is cut into cells of 2x2 pixels, and a program owns a tile of cells and a chunk of channels. The 2x2
pool's window is its cell. The 3x3 pool's window also takes the row above and the column to the left. Without
a pool (POOL = 1) a cell is one pixel. An odd last row or column makes cells that are partly outside.

A window's "place" is the index of its first maximum in row-major order, which is where `max_pool2d` sends the
gradient. It is stored in one byte, where PyTorch stores eight.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.language import tensor as Block
from triton.language import tuple as Blocks

from gait_kernels.backbone.max_pool.reference import empty_pooled
from gait_kernels.settings import setting
from gait_kernels.tiles import ceil_div, channel_tile, load_rows, load_vector, locate, run, store_rows

# A wider chunk would make partial sums large beside the pixels that they cover, and send the norm's
# coefficients through shared memory.
CHANNEL_TILE = 64


@triton.jit
def locate_cells(
    first: Block, count: Block, H: constexpr, W: constexpr, STRIDE: constexpr, TILE_R: constexpr
) -> Blocks:
    """The frame, row and column of cells `first` onward, and whether each is one of the `count` cells."""
    ROWS: constexpr = (H + STRIDE - 1) // STRIDE
    COLUMNS: constexpr = (W + STRIDE - 1) // STRIDE
    index = (first % (ROWS * COLUMNS)).to(tl.int32) + tl.arange(0, TILE_R)  # int64 division is slow
    frame = first // (ROWS * COLUMNS) + index // (ROWS * COLUMNS)
    return frame, index // COLUMNS % ROWS, index % COLUMNS, first + tl.arange(0, TILE_R) < count


@triton.jit
def pixel_at(
    cells: Blocks, down: Block, right: Block, H: constexpr, W: constexpr, STRIDE: constexpr
) -> tuple[Block, Block]:
    """The index of the pixel `down` and `right` of each cell's first one, and whether it exists."""
    row, column = cells[1] * STRIDE + down, cells[2] * STRIDE + right
    exists = cells[3] & (row >= 0) & (row < H) & (column >= 0) & (column < W)
    return cells[0] * (H * W) + (row * W + column), exists


@triton.jit
def window_at(
    cells: Blocks, down: Block, right: Block, H: constexpr, W: constexpr, POOL: constexpr, STRIDE: constexpr
) -> tuple[Block, Block]:
    """Return the index of a window in the pool's output, and whether it exists. See `pixel_at`."""
    return pixel_at(cells, down, right, (H + POOL - STRIDE) // STRIDE, (W + POOL - STRIDE) // STRIDE, 1)


@triton.jit
def load_sign(vector: Block, row: constexpr, c: Block, C: constexpr) -> Block:
    """The sign of a norm's scale. Where it is negative, the smallest input becomes the largest output."""
    scale = load_vector(vector, row, c, C)
    return tl.where(scale > 0, 1.0, tl.where(scale < 0, -1.0, 0.0))


@triton.jit
def load_window(
    pixels: Block,
    cells: Blocks,
    sign: Block,
    c: Block,
    H: constexpr,
    W: constexpr,
    C: constexpr,
    POOL: constexpr,
    STRIDE: constexpr,
) -> tuple[Blocks, Block, Block]:
    """In fp32: each cell's own pixels, the pixel of its window where sign * x is largest, and its place."""
    PAD: constexpr = POOL - STRIDE
    top, left = tl.where(cells[1] > 0, 0, PAD), tl.where(cells[2] > 0, 0, PAD)  # skip the frame's padding
    index, exists = pixel_at(cells, top - PAD, left - PAD, H, W, STRIDE)
    best = load_rows(pixels, index, exists, c, C).to(tl.float32)
    place = tl.zeros(best.shape, tl.int32) + (top * POOL + left)[:, None]
    own: Blocks = (best,) if PAD == 0 else ()
    for k in tl.static_range(1, POOL * POOL):
        index, exists = pixel_at(cells, k // POOL - PAD, k % POOL - PAD, H, W, STRIDE)
        x = load_rows(pixels, index, exists, c, C).to(tl.float32)
        better = exists[:, None] & ((x * sign > best * sign) | (x != x))
        best, place = tl.where(better, x, best), tl.where(better, k, place)
        if k // POOL >= PAD and k % POOL >= PAD:
            own += (x,)
    return own, best, place


@triton.jit
def store_window(
    picked: Block,
    places: Block,
    cells: Blocks,
    best: Block,
    place: Block,
    c: Block,
    H: constexpr,
    W: constexpr,
    C: constexpr,
    POOL: constexpr,
    STRIDE: constexpr,
) -> None:
    index, exists = window_at(cells, 0, 0, H, W, POOL, STRIDE)
    store_rows(picked, index, exists, c, C, best)
    if places is not None:
        store_rows(places, index, exists, c, C, place)


@triton.jit
def route_gradient(
    grad: Block,
    places: Block,
    place: Block,
    cells: Blocks,
    c: Block,
    H: constexpr,
    W: constexpr,
    C: constexpr,
    POOL: constexpr,
    STRIDE: constexpr,
) -> Blocks:
    """The gradient of each of a cell's pixels, from every window that holds it.

    Windows that do not overlap need no stored `places`: then `place` is that of the cell's own window.
    """
    PAD: constexpr = POOL - STRIDE
    routed: Blocks = ()
    for k in tl.static_range(STRIDE * STRIDE):
        total = tl.zeros((cells[0].shape[0], c.shape[0]), tl.float32)
        for down in tl.static_range(1 + k // STRIDE * PAD):
            for right in tl.static_range(1 + k % STRIDE * PAD):
                index, exists = window_at(cells, down, right, H, W, POOL, STRIDE)
                if places is not None:
                    place = load_rows(places, index, exists, c, C)
                mine = (k // STRIDE + PAD - STRIDE * down) * POOL + k % STRIDE + PAD - STRIDE * right
                total += tl.where(place == mine, load_rows(grad, index, exists, c, C).to(tl.float32), 0.0)
        routed += (total,)
    return routed


@triton.jit(do_not_specialize=["count"])
def _max_pool(
    pixels: Block,
    scale: Block,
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
) -> None:
    block, _, chunk = locate(1, tl.cdiv(C, TILE_C))
    c = chunk * TILE_C + tl.arange(0, TILE_C)
    cells = locate_cells(block * TILE_R, count, H, W, STRIDE, TILE_R)
    sign = load_sign(scale, 0, c, C) if scale is not None else 1.0
    window = load_window(pixels, cells, sign, c, H, W, C, POOL, STRIDE)
    store_window(picked, places, cells, window[1], window[2], c, H, W, C, POOL, STRIDE)


@triton.jit(do_not_specialize=["count"])
def _max_pool_backward(
    d_pixels: Block,
    grad: Block,
    places: Block,
    count: Block,
    H: constexpr,
    W: constexpr,
    C: constexpr,
    POOL: constexpr,
    STRIDE: constexpr,
    TILE_R: constexpr,
    TILE_C: constexpr,
) -> None:
    block, _, chunk = locate(1, tl.cdiv(C, TILE_C))
    c = chunk * TILE_C + tl.arange(0, TILE_C)
    cells = locate_cells(block * TILE_R, count, H, W, STRIDE, TILE_R)
    routed = route_gradient(grad, places, 0, cells, c, H, W, C, POOL, STRIDE)
    for k in tl.static_range(STRIDE * STRIDE):
        index, exists = pixel_at(cells, k // STRIDE, k % STRIDE, H, W, STRIDE)
        store_rows(d_pixels, index, exists, c, C, routed[k])


class Tiling:
    """How one launch covers `pixels`. Each program takes `tiles` tiles of cells, one after another."""

    def __init__(self, pixels: Tensor, pool: int, family: str, tiles: int = 1) -> None:
        channels, stride = pixels.shape[-1], min(pool, 2)
        # Without a pool the shape of a frame does not matter, so layers share a compiled kernel.
        frames, height, width = pixels.shape[:3] if pool > 1 else (pixels.numel() // channels, 1, 1)
        cells = frames * ceil_div(height, stride) * ceil_div(width, stride)
        tile = channel_tile(channels, CHANNEL_TILE)
        rows = max(1, setting(family, pixels).tile * 2 // pixels.itemsize // tile // 2 ** (pool - 1))
        if pool == 3:  # with fewer, a thread's loads would be under 128 bits
            rows = max(rows, 2048 // pixels.itemsize // tile)
        self.family, self.blocks = family, ceil_div(cells, tiles * rows)
        self.programs = self.blocks * ceil_div(channels, tile)
        self.sizes = (cells, height, width, channels, pool, stride, rows, tile)

    def run(self, kernel: triton.JITFunction, tensors: tuple[Tensor | None, ...], *options: Any) -> None:
        run(kernel, self.family, self.programs, *tensors, *self.sizes, *options)


def forward(pixels: Tensor, pool: int, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each window's largest pixel and its place. With `scale` [C], the pixel with the largest scale * x."""
    picked, places = empty_pooled(pixels, pool), empty_pooled(pixels, pool, torch.uint8)
    Tiling(pixels, pool, "norm_activation").run(_max_pool, (pixels, scale, picked, places))
    return picked, places


def backward(grad: Tensor, places: Tensor, pool: int, height: int, width: int) -> Tensor:
    d_pixels = grad.new_empty(len(grad), height, width, grad.shape[3])
    Tiling(d_pixels, pool, "norm_activation").run(_max_pool_backward, (d_pixels, grad, places))
    return d_pixels
