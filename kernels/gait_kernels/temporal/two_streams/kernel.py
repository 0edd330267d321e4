"""Both of TAM's streams in Triton, for clips of up to 32 steps. algebra.py has the same steps in PyTorch.

A program owns one clip's part, with a chunk of its channels or 16 of its queries.

    _prepare_streams          adds the positions, pools the trend, and removes the mean over time. It reads
                              and writes the frames once. No trend or seasonal part of their size exists.
    _attend_streams           once a block: reads the frames and the queries u, and writes the output and p.
    _attend_streams_backward  once a block: reads the frames, p and the output's gradient g, and writes du.
    _streams_gradient         writes the frames' gradient once, for all blocks.

With D = I - A on seasonal rows and D = I on the others:

    p = softmax(u x^T D^T)    w = p D    out = w x
    dp = g x^T D^T    ds = (p (dp - sum_t p dp)) D    du = ds x    dx = w^T g + ds^T u

So a block's dx has low rank. Its backward leaves only w and ds, which are small, and no block reads or writes
a gradient of the frames' size. There are no atomics.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.language import tensor as Block
from triton.language import tuple as Blocks

from gait_kernels.clips import STEP_TILE
from gait_kernels.launch import dot_precision, exact_dot_precision
from gait_kernels.settings import setting
from gait_kernels.temporal.position_add.kernel import load_positioned
from gait_kernels.tiles import (
    ceil_div,
    channel_tile,
    clip_length,
    load_rows,
    load_tile,
    load_vector,
    locate,
    run,
    store_rows,
    store_tile,
    store_vector,
)

_QUERY_TILE = 16
_SIZES = ["clips", "parts", "steps", "tokens", "rows"]


@triton.jit
def _load_average(windows: Block, clip: Block, clips: Block, steps: Block, t: Block) -> Block:
    """Build the averaging matrix A as fp32 [T, T]. Its rows and columns are 0 on padding."""
    first = tl.load(windows + clip * steps + t, mask=t < steps, other=0)
    stop = tl.load(windows + (clips + clip) * steps + t, mask=t < steps, other=0)
    inside = (first[:, None] <= t[None, :]) & (t[None, :] < stop[:, None])
    return tl.where(inside, (1.0 / tl.maximum(stop - first, 1).to(tl.float32))[:, None], 0.0)


@triton.jit
def _load_detrend(windows: Block, clip: Block, clips: Block, steps: Block, t: Block) -> Block:
    return tl.where(t[:, None] == t[None, :], 1.0, 0.0) - _load_average(windows, clip, clips, steps, t)


@triton.jit
def _on_seasonal_rows(values: Block, matrix: Block, seasonal: Block, EXACT: constexpr) -> Block:
    return tl.where(seasonal[:, None], tl.dot(values, matrix, input_precision=EXACT), values)


@triton.jit
def _trend_weights(average: Block, token: Block, tokens: Block, length: Block, t: Block) -> Block:
    """Each step's weight in the trend's mean over one stretch of time."""
    first, stop = token * length // tokens, ((token + 1) * length + tokens - 1) // tokens
    inside = (first <= t) & (t < stop)
    return tl.sum(tl.where(inside[:, None], average, 0.0), axis=0) / (stop - first).to(tl.float32)


@triton.jit
def _query_rows(r: Block, matrix: Block, clips: Block, parts: Block, tokens: Block) -> Block:
    """Where a part's rows r lie in [2, H, N, P, K, C]."""
    return ((r // tokens).to(tl.int64) * clips * parts + matrix) * tokens + r % tokens


@triton.jit(do_not_specialize=[*_SIZES, "period"])
def _prepare_streams(
    frames: Block,
    table: Block,
    frame_numbers: Block,
    windows: Block,
    lengths: Block,
    centred: Block,
    means: Block,
    trend: Block,
    period: Block,
    clips: Block,
    parts: Block,
    steps: Block,
    tokens: Block,
    C: constexpr,
    TILE_T: constexpr,
    TILE_C: constexpr,
) -> None:
    matrix, _, chunk = locate(1, tl.cdiv(C, TILE_C))
    clip, base = matrix // parts, matrix * steps * C
    t, c = tl.arange(0, TILE_T), chunk * TILE_C + tl.arange(0, TILE_C)
    length = clip_length(lengths, clip, steps)

    x = load_positioned(frames + base, table, frame_numbers + clip * steps, t, length, period, c, C)
    mean = tl.sum(x, axis=0) / length.to(tl.float32)
    x = tl.where((t < length)[:, None], x - mean[None, :], 0.0)
    store_tile(centred + base, t, steps, c, C, x)
    store_vector(means, matrix, c, C, mean)

    average = _load_average(windows, clip, clips, steps, t)
    for token in range(tokens):
        weights = _trend_weights(average, token, tokens, length, t)
        store_vector(trend, matrix * tokens + token, c, C, mean + tl.sum(weights[:, None] * x, axis=0))


@triton.jit
def _times_frames_transposed(
    left: Block,
    places: Block,
    wanted: Block,
    centred: Block,
    t: Block,
    steps: Block,
    C: constexpr,
    TILE_C: constexpr,
    PRECISION: constexpr,
) -> Block:
    total = tl.zeros((places.shape[0], t.shape[0]), tl.float32)
    for start in range(0, C, TILE_C):
        c = start + tl.arange(0, TILE_C)
        x = tl.trans(load_tile(centred, t, steps, c, C))
        total = tl.dot(load_rows(left, places, wanted, c, C), x, total, input_precision=PRECISION)
    return total


@triton.jit(do_not_specialize=_SIZES)
def _attend_streams(
    centred: Block,
    means: Block,
    windows: Block,
    lengths: Block,
    queries: Block,
    out: Block,
    saved_p: Block,
    clips: Block,
    parts: Block,
    steps: Block,
    tokens: Block,
    rows: Block,
    C: constexpr,
    TILE_R: constexpr,
    TILE_T: constexpr,
    TILE_C: constexpr,
    PRECISION: constexpr,
    EXACT: constexpr,
) -> None:
    matrix, tile, _ = locate(tl.cdiv(rows, TILE_R), 1)
    r, t = tile * TILE_R + tl.arange(0, TILE_R), tl.arange(0, TILE_T)
    places, seasonal = _query_rows(r, matrix, clips, parts, tokens), 2 * r >= rows
    centred += matrix * steps * C
    length = clip_length(lengths, matrix // parts, steps)
    detrend = _load_detrend(windows, matrix // parts, clips, steps, t)

    scores = _times_frames_transposed(queries, places, r < rows, centred, t, steps, C, TILE_C, PRECISION)
    scores = _on_seasonal_rows(scores, tl.trans(detrend), seasonal, EXACT)
    scores = tl.where((t < length)[None, :], scores, -float("inf"))
    p = tl.exp(scores - tl.max(scores, axis=1)[:, None])
    p /= tl.sum(p, axis=1)[:, None]
    store_tile(saved_p + matrix * rows * TILE_T, r, rows, t, TILE_T, p)

    weights = _on_seasonal_rows(p, detrend, seasonal, EXACT).to(out.dtype.element_ty)
    for start in range(0, C, TILE_C):
        c = start + tl.arange(0, TILE_C)
        offset = tl.where(seasonal[:, None], 0.0, load_vector(means, matrix, c, C))
        mixed = tl.dot(weights, load_tile(centred, t, steps, c, C), input_precision=PRECISION)
        store_rows(out, places, r < rows, c, C, mixed + offset)


@triton.jit(do_not_specialize=_SIZES)
def _attend_streams_backward(
    grad: Block,
    centred: Block,
    windows: Block,
    saved_p: Block,
    d_queries: Block,
    factors: Block,
    clips: Block,
    parts: Block,
    steps: Block,
    tokens: Block,
    rows: Block,
    C: constexpr,
    TILE_R: constexpr,
    TILE_T: constexpr,
    TILE_C: constexpr,
    PRECISION: constexpr,
    EXACT: constexpr,
) -> None:
    matrix, tile, _ = locate(tl.cdiv(rows, TILE_R), 1)
    r, t = tile * TILE_R + tl.arange(0, TILE_R), tl.arange(0, TILE_T)
    places, seasonal = _query_rows(r, matrix, clips, parts, tokens), 2 * r >= rows
    centred += matrix * steps * C
    factors += matrix * 2 * rows * TILE_T
    detrend = _load_detrend(windows, matrix // parts, clips, steps, t)
    p = load_tile(saved_p + matrix * rows * TILE_T, r, rows, t, TILE_T)

    dp = _times_frames_transposed(grad, places, r < rows, centred, t, steps, C, TILE_C, PRECISION)
    dp = _on_seasonal_rows(dp, tl.trans(detrend), seasonal, EXACT)
    ds = _on_seasonal_rows(p * (dp - tl.sum(p * dp, axis=1)[:, None]), detrend, seasonal, EXACT)
    store_tile(factors, r, rows, t, TILE_T, _on_seasonal_rows(p, detrend, seasonal, EXACT))
    store_tile(factors + rows * TILE_T, r, rows, t, TILE_T, ds)

    rounded = ds.to(d_queries.dtype.element_ty)
    for start in range(0, C, TILE_C):
        c = start + tl.arange(0, TILE_C)
        du = tl.dot(rounded, load_tile(centred, t, steps, c, C), input_precision=PRECISION)
        store_rows(d_queries, places, r < rows, c, C, du)


@triton.jit(do_not_specialize=_SIZES)
def _streams_gradient(
    d_trend: Block,
    windows: Block,
    lengths: Block,
    factors: Blocks,
    grads: Blocks,
    queries: Blocks,
    d_frames: Block,
    clips: Block,
    parts: Block,
    steps: Block,
    tokens: Block,
    rows: Block,
    C: constexpr,
    TILE_R: constexpr,
    TILE_T: constexpr,
    TILE_C: constexpr,
    PRECISION: constexpr,
) -> None:
    """Form the frames' gradient once, from each block's low-rank `factors`, `grads` and `queries`."""
    matrix, _, chunk = locate(1, tl.cdiv(C, TILE_C))
    t, c = tl.arange(0, TILE_T), chunk * TILE_C + tl.arange(0, TILE_C)

    dx = tl.zeros((TILE_T, TILE_C), tl.float32)
    for start in range(0, rows, TILE_R):
        r = start + tl.arange(0, TILE_R)
        places = _query_rows(r, matrix, clips, parts, tokens)
        for block in tl.static_range(len(factors)):
            own = factors[block] + matrix * 2 * rows * TILE_T
            w, ds = load_tile(own, r, rows, t, TILE_T), load_tile(own + rows * TILE_T, r, rows, t, TILE_T)
            g, u = (
                load_rows(grads[block], places, r < rows, c, C),
                load_rows(queries[block], places, r < rows, c, C),
            )
            dx = tl.dot(tl.trans(w), g, dx, input_precision=PRECISION)
            dx = tl.dot(tl.trans(ds), u, dx, input_precision=PRECISION)

    length = clip_length(lengths, matrix // parts, steps)
    average = _load_average(windows, matrix // parts, clips, steps, t)
    for token in range(tokens):
        weights = _trend_weights(average, token, tokens, length, t)
        dx += weights[:, None] * load_vector(d_trend, matrix * tokens + token, c, C)
    store_tile(d_frames + matrix * steps * C, t, steps, c, C, dx)


def prepare(
    frames: Tensor, table: Tensor, frame_numbers: Tensor, windows: Tensor, lengths: Tensor | None, tokens: int
) -> tuple[Tensor, Tensor, Tensor]:
    clips, parts, steps, channels = frames.shape
    centred, trend = torch.empty_like(frames), frames.new_empty(clips, parts, tokens, channels)
    means = frames.new_empty((clips, parts, channels), dtype=torch.float32)
    tile = channel_tile(channels, setting("streams_prepare", frames).tile * 2 // frames.itemsize)
    tensors = (frames, table, frame_numbers, windows, lengths, centred, means, trend)
    sizes = (len(table), clips, parts, steps, tokens, channels, STEP_TILE, tile)
    programs = clips * parts * ceil_div(channels, tile)
    run(_prepare_streams, "streams_prepare", programs, *tensors, *sizes)
    return centred, means, trend


def _run_on_queries(kernel: triton.JITFunction, centred: Tensor, queries: Tensor, *tensors: Any) -> None:
    clips, parts, steps, channels = centred.shape
    tokens, rows = queries.shape[4], count_rows(queries)
    tile = channel_tile(channels, setting("streams_attend", centred).tile * 4 // centred.itemsize**2)
    sizes = (clips, parts, steps, tokens, rows, channels, _QUERY_TILE, STEP_TILE, tile)
    precisions = dot_precision(centred.dtype), exact_dot_precision(centred.dtype)
    programs = clips * parts * ceil_div(rows, _QUERY_TILE)
    run(kernel, "streams_attend", programs, *tensors, *sizes, *precisions)


def count_rows(queries: Tensor) -> int:
    return 2 * queries.shape[1] * queries.shape[4]


def attend(
    centred: Tensor, means: Tensor, windows: Tensor, lengths: Tensor | None, queries: Tensor
) -> tuple[Tensor, Tensor]:
    out, p = torch.empty_like(queries), means.new_empty(*centred.shape[:2], count_rows(queries), STEP_TILE)
    _run_on_queries(_attend_streams, centred, queries, centred, means, windows, lengths, queries, out, p)
    return out, p


def attend_backward(grad: Tensor, centred: Tensor, windows: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
    d_queries, factors = torch.empty_like(grad), grad.new_empty(*p.shape[:2], 2, *p.shape[2:])
    _run_on_queries(_attend_streams_backward, centred, grad, grad, centred, windows, p, d_queries, factors)
    return d_queries, factors


def frames_gradient(
    d_trend: Tensor,
    windows: Tensor,
    lengths: Tensor | None,
    factors: tuple[Tensor, ...],
    grads: tuple[Tensor, ...],
    queries: tuple[Tensor, ...],
) -> Tensor:
    clips, parts, tokens, channels = d_trend.shape
    steps, rows = windows.shape[2], count_rows(queries[0]) if queries else 0
    d_frames = d_trend.new_empty(clips, parts, steps, channels)
    tile = channel_tile(channels, setting("streams_gradient", d_trend).tile * 2 // d_trend.itemsize)
    tensors = (d_trend, windows, lengths, factors, grads, queries, d_frames)
    sizes = (
        clips,
        parts,
        steps,
        tokens,
        rows,
        channels,
        _QUERY_TILE,
        STEP_TILE,
        tile,
        dot_precision(d_trend.dtype),
    )
    programs = clips * parts * ceil_div(channels, tile)
    run(_streams_gradient, "streams_gradient", programs, *tensors, *sizes)
    return d_frames
