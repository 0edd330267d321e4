"""The position add in Triton: out[n, p, t] = frames[n, p, t] + table[frame_numbers[n, t] mod period].

Forward: a program owns 32 steps and a chunk of channels of one clip's part. It reads and writes the
frames once; the table stays in cache.

Backward: the table's gradient is a sum over all frames of the same phase. Atomics would make its order vary
from run to run, so it takes two launches. The first reads the gradient once and sums it over parts, into
fp32 [N, T, C]. In the second, a program owns a chunk of one table row, and reads that phase's sums only.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.language import tensor as Block

from gait_kernels.clips import STEP_TILE
from gait_kernels.settings import setting
from gait_kernels.tiles import (
    ceil_div,
    channel_tile,
    clip_length,
    load_rows,
    load_tile,
    locate,
    run,
    store_tile,
)


@triton.jit
def _phases(frame_numbers: Block, index: Block, mask: Block, period: Block) -> Block:
    remainders = tl.load(frame_numbers + index, mask=mask, other=0) % period
    return tl.where(remainders < 0, remainders + period, remainders)  # Triton's % keeps the sign


@triton.jit
def load_positioned(
    frames: Block,
    table: Block,
    frame_numbers: Block,
    t: Block,
    length: Block,
    period: Block,
    c: Block,
    C: constexpr,
) -> Block:
    """Steps t of one clip's part with their positions added, in fp32 and 0 on padding."""
    phases = _phases(frame_numbers, t, t < length, period)
    position = load_rows(table, phases, t < length, c, C)
    return load_tile(frames, t, length, c, C).to(tl.float32) + position.to(tl.float32)


@triton.jit(do_not_specialize=["parts", "steps", "period"])
def _add_position(
    frames: Block,
    table: Block,
    frame_numbers: Block,
    lengths: Block,
    out: Block,
    parts: Block,
    steps: Block,
    period: Block,
    C: constexpr,
    TILE_T: constexpr,
    TILE_C: constexpr,
) -> None:
    matrix, tile, chunk = locate(tl.cdiv(steps, TILE_T), tl.cdiv(C, TILE_C))
    clip, base = matrix // parts, matrix * steps * C
    t, c = tile * TILE_T + tl.arange(0, TILE_T), chunk * TILE_C + tl.arange(0, TILE_C)
    length = clip_length(lengths, clip, steps)
    x = load_positioned(frames + base, table, frame_numbers + clip * steps, t, length, period, c, C)
    store_tile(out + base, t, steps, c, C, x)


@triton.jit(do_not_specialize=["parts", "steps"])
def _sum_parts(
    grad: Block,
    lengths: Block,
    d_frames: Block,
    sums: Block,
    parts: Block,
    steps: Block,
    C: constexpr,
    TILE_T: constexpr,
    TILE_C: constexpr,
) -> None:
    clip, tile, chunk = locate(tl.cdiv(steps, TILE_T), tl.cdiv(C, TILE_C))
    t, c = tile * TILE_T + tl.arange(0, TILE_T), chunk * TILE_C + tl.arange(0, TILE_C)
    length = clip_length(lengths, clip, steps)

    total = tl.zeros((TILE_T, TILE_C), tl.float32)
    for part in range(parts):
        base = (clip * parts + part) * steps * C
        g = load_tile(grad + base, t, length, c, C)
        total += g.to(tl.float32)
        if lengths is not None:
            store_tile(d_frames + base, t, steps, c, C, g)
    store_tile(sums + clip * steps * C, t, steps, c, C, total)


@triton.jit(do_not_specialize=["count", "period"])
def _sum_phases(
    sums: Block,
    frame_numbers: Block,
    d_table: Block,
    count: Block,
    period: Block,
    C: constexpr,
    TILE_T: constexpr,
    TILE_C: constexpr,
) -> None:
    phase, _, chunk = locate(1, tl.cdiv(C, TILE_C))
    c = chunk * TILE_C + tl.arange(0, TILE_C)

    total = tl.zeros((TILE_T, TILE_C), tl.float32)
    for start in range(0, count, TILE_T):
        index = start + tl.arange(0, TILE_T)
        mine = _phases(frame_numbers, index, index < count, period) == phase
        total += load_tile(sums, tl.where(mine, index, count), count, c, C)
    tl.store(d_table + phase * C + c, tl.sum(total, axis=0), mask=c < C)


def forward(frames: Tensor, table: Tensor, frame_numbers: Tensor, lengths: Tensor | None) -> Tensor:
    clips, parts, steps, channels = frames.shape
    out = torch.empty_like(frames)
    tile = channel_tile(channels, setting("position_add", frames).tile)
    programs = clips * parts * ceil_div(steps, STEP_TILE) * ceil_div(channels, tile)
    tensors = (frames, table, frame_numbers, lengths, out)
    run(
        _add_position, "position_add", programs, *tensors, parts, steps, len(table), channels, STEP_TILE, tile
    )
    return out


def backward(
    grad: Tensor, frame_numbers: Tensor, lengths: Tensor | None, period: int
) -> tuple[Tensor, Tensor]:
    clips, parts, steps, channels = grad.shape
    d_frames = grad.new_empty((0,) if lengths is None else grad.shape)
    sums = grad.new_empty((clips, steps, channels), dtype=torch.float32)
    tile = channel_tile(channels, setting("position_sums", grad).tile)
    programs = clips * ceil_div(steps, STEP_TILE) * ceil_div(channels, tile)
    tensors = (grad, lengths, d_frames, sums)
    run(_sum_parts, "position_sums", programs, *tensors, parts, steps, channels, STEP_TILE, tile)

    d_table = sums.new_empty((period, channels))
    tile = channel_tile(channels, 32)
    programs = period * ceil_div(channels, tile)
    sizes = (clips * steps, period, channels, 128, tile)
    run(_sum_phases, "position_sums", programs, sums, frame_numbers, d_table, *sizes)
    return d_frames, d_table
