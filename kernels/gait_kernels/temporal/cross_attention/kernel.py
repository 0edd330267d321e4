"""Attention without keys or values in Triton: out = softmax(u x^T) x, for queries u [R, C], frames x [T, C].

A program owns 16 queries and a chunk of the output's channels, for one clip's part, and walks the frames 32
at a time with an online softmax. At the paper's size in 16 bits that is one tile of everything: forward
reads x once, and backward reads it once and writes its gradient once. Where C needs several chunks, each
program also reads the other chunks (from cache) to complete its scores.

Backward saves nothing but the inputs. With g the output's gradient:

    p = softmax(u x^T)    dp = g x^T    ds = p (dp - sum_t p dp)    du = ds x    dx = p^T g + ds^T u

sum_t p dp equals g . out, but is recomputed in fp32: rounded to 16 bits, `out` leaves an error that grows
with the square of the frames' offset. dx sums over queries, so with more than 16 it gets a launch of its
own, in which a program owns 32 frames. There are no atomics.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.language import tensor as Block

from gait_kernels.clips import STEP_TILE
from gait_kernels.launch import dot_precision
from gait_kernels.settings import setting
from gait_kernels.tiles import ceil_div, channel_tile, clip_length, load_tile, locate, run, store_tile

_QUERY_TILE = 16


@triton.jit
def _products(
    left_tile: Block,
    x: Block,
    left: Block,
    frames: Block,
    r: Block,
    rows: Block,
    t: Block,
    length: Block,
    chunk: Block,
    C: constexpr,
    PRECISION: constexpr,
) -> Block:
    """left[r] frames[t]^T over all channels, given both tiles of this program's chunk."""
    TILE_C: constexpr = x.shape[1]
    CHUNKS: constexpr = (C + TILE_C - 1) // TILE_C
    total = tl.dot(left_tile, tl.trans(x), input_precision=PRECISION)
    if CHUNKS > 1:
        for shift in range(1, CHUNKS):
            c = (chunk + shift) % CHUNKS * TILE_C + tl.arange(0, TILE_C)
            other = tl.trans(load_tile(frames, t, length, c, C))
            total = tl.dot(load_tile(left, r, rows, c, C), other, total, input_precision=PRECISION)
    return total


@triton.jit
def _softmax_step(scores: Block, valid: Block, peak: Block) -> tuple[Block, Block, Block]:
    """Returns unnormalised weights, the factor that rescales earlier sums, and the new maximum."""
    scores = tl.where(valid[None, :], scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, axis=1))
    return tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak), new_peak


@triton.jit
def _add_frames_gradient(
    total: Block, p: Block, ds: Block, g: Block, u: Block, PRECISION: constexpr
) -> Block:
    total = tl.dot(tl.trans(p.to(g.dtype)), g, total, input_precision=PRECISION)
    return tl.dot(tl.trans(ds.to(u.dtype)), u, total, input_precision=PRECISION)


@triton.jit(do_not_specialize=["parts", "steps", "rows"])
def _attend(
    frames: Block,
    queries: Block,
    lengths: Block,
    out: Block,
    parts: Block,
    steps: Block,
    rows: Block,
    C: constexpr,
    TILE_R: constexpr,
    TILE_T: constexpr,
    TILE_C: constexpr,
    PRECISION: constexpr,
) -> None:
    matrix, tile, chunk = locate(tl.cdiv(rows, TILE_R), tl.cdiv(C, TILE_C))
    frames += matrix * steps * C
    queries += matrix * rows * C
    r, c = tile * TILE_R + tl.arange(0, TILE_R), chunk * TILE_C + tl.arange(0, TILE_C)
    length = clip_length(lengths, matrix // parts, steps)
    u = load_tile(queries, r, rows, c, C)

    peak = tl.full((TILE_R,), -float("inf"), tl.float32)
    mass = tl.zeros((TILE_R,), tl.float32)
    total = tl.zeros((TILE_R, TILE_C), tl.float32)
    for start in range(0, length, TILE_T):
        t = start + tl.arange(0, TILE_T)
        x = load_tile(frames, t, length, c, C)
        scores = _products(u, x, queries, frames, r, rows, t, length, chunk, C, PRECISION)
        weights, rescale, peak = _softmax_step(scores, t < length, peak)
        rounded = weights.to(x.dtype)  # summed as rounded, so that the frames' offset passes through exactly
        mass = mass * rescale + tl.sum(rounded.to(tl.float32), axis=1)
        total = tl.dot(rounded, x, total * rescale[:, None], input_precision=PRECISION)
    store_tile(out + matrix * rows * C, r, rows, c, C, total / mass[:, None])


@triton.jit(do_not_specialize=["parts", "steps", "rows"])
def _attend_backward_one_tile(
    grad: Block,
    frames: Block,
    queries: Block,
    lengths: Block,
    d_frames: Block,
    d_queries: Block,
    parts: Block,
    steps: Block,
    rows: Block,
    C: constexpr,
    TILE_R: constexpr,
    TILE_T: constexpr,
    TILE_C: constexpr,
    PRECISION: constexpr,
) -> None:
    """Both gradients, where all queries and all frames fit one tile."""
    matrix, _, chunk = locate(1, tl.cdiv(C, TILE_C))
    frames += matrix * steps * C
    queries += matrix * rows * C
    grad += matrix * rows * C
    r, t, c = tl.arange(0, TILE_R), tl.arange(0, TILE_T), chunk * TILE_C + tl.arange(0, TILE_C)
    length = clip_length(lengths, matrix // parts, steps)
    u, g = load_tile(queries, r, rows, c, C), load_tile(grad, r, rows, c, C)
    x = load_tile(frames, t, length, c, C)

    scores = _products(u, x, queries, frames, r, rows, t, length, chunk, C, PRECISION)
    weights, _, _ = _softmax_step(scores, t < length, tl.full((TILE_R,), -float("inf"), tl.float32))
    p = weights / tl.sum(weights, axis=1)[:, None]
    dp = _products(g, x, grad, frames, r, rows, t, length, chunk, C, PRECISION)
    ds = p * (dp - tl.sum(p * dp, axis=1)[:, None])
    du = tl.dot(ds.to(x.dtype), x, input_precision=PRECISION)
    store_tile(d_queries + matrix * rows * C, r, rows, c, C, du)
    dx = _add_frames_gradient(tl.zeros((TILE_T, TILE_C), tl.float32), p, ds, g, u, PRECISION)
    store_tile(d_frames + matrix * steps * C, t, steps, c, C, dx)


@triton.jit
def _softmax_gradient(
    scores: Block, dp: Block, valid: Block, peak: Block, mass: Block, mean_dp: Block
) -> tuple[Block, Block]:
    """p and ds for a tile, from the statistics of the whole row."""
    p = tl.exp(tl.where(valid[None, :], scores - peak[:, None], -float("inf"))) / mass[:, None]
    return p, p * (dp - mean_dp[:, None])


@triton.jit(do_not_specialize=["parts", "steps", "rows"])
def _attend_backward_queries(
    grad: Block,
    frames: Block,
    queries: Block,
    lengths: Block,
    statistics: Block,
    d_queries: Block,
    parts: Block,
    steps: Block,
    rows: Block,
    C: constexpr,
    TILE_R: constexpr,
    TILE_T: constexpr,
    TILE_C: constexpr,
    PRECISION: constexpr,
) -> None:
    """Compute the queries' gradient in two passes over the frames: the softmax's statistics, then du."""
    matrix, tile, chunk = locate(tl.cdiv(rows, TILE_R), tl.cdiv(C, TILE_C))
    frames += matrix * steps * C
    queries += matrix * rows * C
    grad += matrix * rows * C
    r, c = tile * TILE_R + tl.arange(0, TILE_R), chunk * TILE_C + tl.arange(0, TILE_C)
    length = clip_length(lengths, matrix // parts, steps)
    u, g = load_tile(queries, r, rows, c, C), load_tile(grad, r, rows, c, C)

    peak = tl.full((TILE_R,), -float("inf"), tl.float32)
    mass = tl.zeros((TILE_R,), tl.float32)
    mean_dp = tl.zeros((TILE_R,), tl.float32)
    for start in range(0, length, TILE_T):
        t = start + tl.arange(0, TILE_T)
        x = load_tile(frames, t, length, c, C)
        scores = _products(u, x, queries, frames, r, rows, t, length, chunk, C, PRECISION)
        dp = _products(g, x, grad, frames, r, rows, t, length, chunk, C, PRECISION)
        weights, rescale, peak = _softmax_step(scores, t < length, peak)
        mass = mass * rescale + tl.sum(weights, axis=1)
        mean_dp = mean_dp * rescale + tl.sum(weights * dp, axis=1)
    mean_dp /= mass
    # Each chunk sums the channels in its own order, so each keeps its own statistics.
    own = statistics + ((matrix * tl.cdiv(C, TILE_C) + chunk) * rows + r) * 3
    tl.store(own, peak, mask=r < rows)
    tl.store(own + 1, mass, mask=r < rows)
    tl.store(own + 2, mean_dp, mask=r < rows)

    du = tl.zeros((TILE_R, TILE_C), tl.float32)
    for start in range(0, length, TILE_T):
        t = start + tl.arange(0, TILE_T)
        x = load_tile(frames, t, length, c, C)
        scores = _products(u, x, queries, frames, r, rows, t, length, chunk, C, PRECISION)
        dp = _products(g, x, grad, frames, r, rows, t, length, chunk, C, PRECISION)
        _, ds = _softmax_gradient(scores, dp, t < length, peak, mass, mean_dp)
        du = tl.dot(ds.to(x.dtype), x, du, input_precision=PRECISION)
    store_tile(d_queries + matrix * rows * C, r, rows, c, C, du)


@triton.jit(do_not_specialize=["parts", "steps", "rows"])
def _attend_backward_frames(
    grad: Block,
    frames: Block,
    queries: Block,
    lengths: Block,
    statistics: Block,
    d_frames: Block,
    parts: Block,
    steps: Block,
    rows: Block,
    C: constexpr,
    TILE_R: constexpr,
    TILE_T: constexpr,
    TILE_C: constexpr,
    PRECISION: constexpr,
) -> None:
    matrix, tile, chunk = locate(tl.cdiv(steps, TILE_T), tl.cdiv(C, TILE_C))
    frames += matrix * steps * C
    queries += matrix * rows * C
    grad += matrix * rows * C
    t, c = tile * TILE_T + tl.arange(0, TILE_T), chunk * TILE_C + tl.arange(0, TILE_C)
    length = clip_length(lengths, matrix // parts, steps)
    x = load_tile(frames, t, length, c, C)

    dx = tl.zeros((TILE_T, TILE_C), tl.float32)
    for start in range(0, rows, TILE_R):
        r = start + tl.arange(0, TILE_R)
        u, g = load_tile(queries, r, rows, c, C), load_tile(grad, r, rows, c, C)
        own = statistics + ((matrix * tl.cdiv(C, TILE_C) + chunk) * rows + r) * 3
        peak = tl.load(own, mask=r < rows, other=0.0)
        mass = tl.load(own + 1, mask=r < rows, other=1.0)
        mean_dp = tl.load(own + 2, mask=r < rows, other=0.0)
        scores = _products(u, x, queries, frames, r, rows, t, length, chunk, C, PRECISION)
        dp = _products(g, x, grad, frames, r, rows, t, length, chunk, C, PRECISION)
        p, ds = _softmax_gradient(scores, dp, t < length, peak, mass, mean_dp)
        dx = _add_frames_gradient(dx, p, ds, g, u, PRECISION)
    store_tile(d_frames + matrix * steps * C, t, steps, c, C, dx)


class _Plan:
    """The tiling of one call, shared by its launches."""

    def __init__(self, frames: Tensor, queries: Tensor) -> None:
        clips, parts, steps, channels = frames.shape
        rows = queries.shape[2]
        tile = channel_tile(channels, setting("cross_attention", frames).tile * 4 // frames.itemsize**2)
        self.chunks = clips * parts * ceil_div(channels, tile)
        self.query_tiles, self.step_tiles = ceil_div(rows, _QUERY_TILE), ceil_div(steps, STEP_TILE)
        self.sizes = (parts, steps, rows, channels, _QUERY_TILE, STEP_TILE, tile, dot_precision(frames.dtype))

    def run(self, kernel: triton.JITFunction, tiles: int, *tensors: Any) -> None:
        run(kernel, "cross_attention", self.chunks * tiles, *tensors, *self.sizes)


def forward(frames: Tensor, queries: Tensor, lengths: Tensor | None) -> Tensor:
    out = torch.empty_like(queries)
    plan = _Plan(frames, queries)
    plan.run(_attend, plan.query_tiles, frames, queries, lengths, out)
    return out


def backward(grad: Tensor, frames: Tensor, queries: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    d_frames, d_queries = torch.empty_like(frames), torch.empty_like(queries)
    plan = _Plan(frames, queries)
    inputs = (grad, frames, queries, lengths)
    if plan.query_tiles == plan.step_tiles == 1:
        plan.run(_attend_backward_one_tile, 1, *inputs, d_frames, d_queries)
    else:
        statistics = frames.new_empty((plan.chunks, queries.shape[2], 3), dtype=torch.float32)
        plan.run(_attend_backward_queries, plan.query_tiles, *inputs, statistics, d_queries)
        plan.run(_attend_backward_frames, plan.step_tiles, *inputs, statistics, d_frames)
    return d_frames, d_queries
