"""The trend/seasonal split in Triton: trend = A frames, seasonal = frames - trend.

A averages a band of steps, so a tile of it is a 0/1 matrix (exact in any dtype) and a row of counts. The
band's sum is a `tl.dot` accumulated in fp32, with none of the drift of a running sum.

A program owns 32 steps and a chunk of channels of one clip's part, and visits only the steps that its
windows reach. Forward reads the frames once and writes two tensors of their size. Backward reads two and
writes one: d_frames = d_seasonal + A^T (d_trend - d_seasonal). Overlapping reads come from cache.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.language import tensor as Block

from gait_kernels.clips import STEP_TILE
from gait_kernels.settings import setting
from gait_kernels.temporal.decomposition.windows import covering_windows
from gait_kernels.tiles import ceil_div, channel_tile, load_tile, locate, run, store_tile


@triton.jit
def _load_band(firsts: Block, stops: Block, clip: Block, t: Block, steps: Block) -> tuple[Block, Block]:
    """The bounds of steps t. On padding and past T, the band is empty: first == stop."""
    first = tl.load(firsts + clip * steps + t, mask=t < steps, other=0)
    stop = tl.load(stops + clip * steps + t, mask=t < steps, other=0)
    return first, stop


@triton.jit
def _reach(first: Block, stop: Block, steps: Block) -> tuple[Block, Block]:
    """The steps that a tile's bands cover together. They never include padding."""
    used = first < stop
    return tl.min(tl.where(used, first, steps)), tl.max(tl.where(used, stop, 0))


@triton.jit
def _add_band(total: Block, first: Block, stop: Block, s: Block, values: Block) -> Block:
    inside = (first[:, None] <= s[None, :]) & (s[None, :] < stop[:, None])
    return tl.dot(tl.where(inside, 1.0, 0.0).to(values.dtype), values, total, input_precision="ieee")


@triton.jit(do_not_specialize=["parts", "steps"], do_not_specialize_on_alignment=["firsts", "stops"])
def _decompose(
    frames: Block,
    firsts: Block,
    stops: Block,
    trend: Block,
    seasonal: Block,
    parts: Block,
    steps: Block,
    C: constexpr,
    TILE_T: constexpr,
    TILE_C: constexpr,
) -> None:
    matrix, tile, chunk = locate(tl.cdiv(steps, TILE_T), tl.cdiv(C, TILE_C))
    base = matrix * steps * C
    t, c = tile * TILE_T + tl.arange(0, TILE_T), chunk * TILE_C + tl.arange(0, TILE_C)
    first, stop = _load_band(firsts, stops, matrix // parts, t, steps)

    low, high = _reach(first, stop, steps)
    total = tl.zeros((TILE_T, TILE_C), tl.float32)
    for start in range(low, high, TILE_T):
        s = start + tl.arange(0, TILE_T)
        total = _add_band(total, first, stop, s, load_tile(frames + base, s, high, c, C))

    mean = total / tl.maximum(stop - first, 1).to(tl.float32)[:, None]
    store_tile(trend + base, t, steps, c, C, mean)
    store_tile(seasonal + base, t, steps, c, C, load_tile(frames + base, t, high, c, C).to(tl.float32) - mean)


@triton.jit(
    do_not_specialize=["parts", "steps"],
    do_not_specialize_on_alignment=["firsts", "stops", "covering_firsts", "covering_stops"],
)
def _decompose_backward(
    d_trend: Block,
    d_seasonal: Block,
    firsts: Block,
    stops: Block,
    covering_firsts: Block,
    covering_stops: Block,
    d_frames: Block,
    parts: Block,
    steps: Block,
    C: constexpr,
    TILE_T: constexpr,
    TILE_C: constexpr,
) -> None:
    matrix, tile, chunk = locate(tl.cdiv(steps, TILE_T), tl.cdiv(C, TILE_C))
    clip, base = matrix // parts, matrix * steps * C
    s, c = tile * TILE_T + tl.arange(0, TILE_T), chunk * TILE_C + tl.arange(0, TILE_C)
    first, stop = _load_band(covering_firsts, covering_stops, clip, s, steps)

    low, high = _reach(first, stop, steps)
    total = tl.zeros((TILE_T, TILE_C), tl.float32)
    for start in range(low, high, TILE_T):
        t = start + tl.arange(0, TILE_T)
        window_first, window_stop = _load_band(firsts, stops, clip, t, steps)
        d_mean = load_tile(d_trend + base, t, high, c, C).to(tl.float32)
        d_mean -= load_tile(d_seasonal + base, t, high, c, C).to(tl.float32)
        shares = d_mean / tl.maximum(window_stop - window_first, 1).to(tl.float32)[:, None]
        total = _add_band(total, first, stop, t, shares.to(d_frames.dtype.element_ty))

    total += load_tile(d_seasonal + base, s, high, c, C).to(tl.float32)
    store_tile(d_frames + base, s, steps, c, C, total)


def _run_on_tiles(kernel: triton.JITFunction, frames: Tensor, *tensors: Tensor) -> None:
    clips, parts, steps, channels = frames.shape
    tile = channel_tile(channels, setting("decomposition", frames).tile * 2 // frames.itemsize)
    programs = clips * parts * ceil_div(steps, STEP_TILE) * ceil_div(channels, tile)
    sizes = (parts, steps, channels, STEP_TILE, tile)
    run(kernel, "decomposition", programs, frames, *tensors, *sizes)


def forward(frames: Tensor, windows: Tensor) -> tuple[Tensor, Tensor]:
    trend, seasonal = torch.empty_like(frames), torch.empty_like(frames)
    _run_on_tiles(_decompose, frames, *windows, trend, seasonal)
    return trend, seasonal


def backward(d_trend: Tensor, d_seasonal: Tensor, windows: Tensor) -> Tensor:
    d_frames = torch.empty_like(d_trend)
    _run_on_tiles(_decompose_backward, d_trend, d_seasonal, *windows, *covering_windows(windows), d_frames)
    return d_frames
