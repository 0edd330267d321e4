"""Both streams as PyTorch operators: checks, registration and autograd.

Each block's gradient for the frames has low rank, and is formed once for all blocks. Autograd can only hand
a block's factors back as the gradients of something. So `streams_prepare` returns three slots for each block:
tensors that have a factor's shape but no memory, and whose values are never read. `streams_attend` takes
three of them, and answers with its factors as their gradients. A slot must serve one call only, since factors
do not add; `attend` sees to that.
"""

from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from gait_kernels.backend import dispatch, uses_triton, without_autocast
from gait_kernels.clips import STEP_TILE, check_clips, check_like, known_true
from gait_kernels.launch import launch
from gait_kernels.operators import operator
from gait_kernels.temporal.cross_attention.op import cross_attend
from gait_kernels.temporal.decomposition.op import decompose
from gait_kernels.temporal.decomposition.reference import MAX_MATRIX_STEPS
from gait_kernels.temporal.decomposition.windows import trend_windows
from gait_kernels.temporal.position_add import op as position_add
from gait_kernels.temporal.tokens.op import product
from gait_kernels.temporal.two_streams import algebra, reference
from gait_kernels.temporal.two_streams.reference import Streams


def open_streams(
    frames: Tensor,
    table: Tensor,
    frame_numbers: Tensor,
    lengths: Tensor | None = None,
    *,
    heads: int,
    tokens: int,
    blocks: int,
) -> Streams:
    """Add positions, and split off the trend, for `blocks` calls of the result's `attend`.

    The three operations are merged for up to 32 frames in Triton, and up to 512 in PyTorch operations.

    Args:
        frames, table, frame_numbers, lengths: as for `add_position`. Frame numbers never decrease.
        heads, tokens, blocks: TAM's numbers of heads (H), of tokens (K) and of blocks.

    Example:
        >>> clips = torch.randn(2, 3, 4, 8), torch.randn(30, 8), torch.arange(4).repeat(2, 1)
        >>> streams = open_streams(*clips, heads=5, tokens=1, blocks=1)
        >>> streams.attend(torch.randn(2, 5, 2, 3, 1, 8)).shape  # [stream, H, N, P, K, C]
        torch.Size([2, 5, 2, 3, 1, 8])
    """
    check_clips(frames, frame_numbers, lengths)
    position_add.check_table(table, frames)
    if min(heads, tokens, blocks) < 1:
        raise ValueError(f"heads, tokens and blocks must be at least 1, got {heads}, {tokens} and {blocks}")
    clips, parts, steps, channels = frames.shape
    shape, device = (2, heads, clips, parts, tokens, channels), frames.device
    merged = known_true(steps <= (STEP_TILE if uses_triton(device) else MAX_MATRIX_STEPS))
    takes_factors = merged and uses_triton(device, products=True)
    arguments = (frames, table, frame_numbers, lengths, tokens)
    if merged:
        kernels = partial(_in_triton, heads=heads, blocks=blocks)
        streams = dispatch(kernels, algebra.open_streams, *arguments, products=True)
    else:
        with without_autocast(frames):
            streams = reference.open_streams(*arguments, (position_add.add_position, decompose, cross_attend))
    calls_left = list(range(blocks))

    def attend(queries: Tensor, keys: Tensor | None = None) -> Tensor:
        factors = []
        if keys is not None:
            factors = [queries.detach(), keys.detach()] if takes_factors else []
            queries = product(queries, keys).view(shape)
        check_like("queries", queries, shape, streams.trend)
        if not calls_left:
            raise ValueError(f"the streams were opened for {blocks} blocks, and each may attend once")
        calls_left.pop()
        with without_autocast(frames):
            return streams.attend(queries, *factors)

    return Streams(streams.trend, attend)


def _in_triton(
    frames: Tensor,
    table: Tensor,
    frame_numbers: Tensor,
    lengths: Tensor | None,
    tokens: int,
    heads: int,
    blocks: int,
) -> Streams:
    windows = trend_windows(frame_numbers, table.shape[0], lengths)
    needs_slots = torch.is_grad_enabled() and (frames.requires_grad or table.requires_grad)
    centred, means, trend, *others = prepare(
        frames, table, frame_numbers, windows, lengths, tokens, heads, blocks if needs_slots else 0
    )
    slots = list(others)  # torch 2.11 traces `others` as a tuple

    def attend_once(queries: Tensor, q: Tensor | None = None, keys: Tensor | None = None) -> Tensor:
        own = [slots.pop(0) if needs_slots else None for _ in range(3)]
        return attend(centred, means, windows, lengths, queries, q, keys, *own)[0]

    return Streams(trend, attend_once)


def _slots(frames: Tensor, tokens: int, heads: int, blocks: int) -> list[Tensor]:
    """For each block, the shapes of w and ds together, of the output's gradient, and of the queries."""
    clips, parts, _, channels = frames.shape
    queries = (2, heads, clips, parts, tokens, channels)
    shapes = [(clips, parts, 2, 2 * heads * tokens, STEP_TILE), queries, queries] * blocks
    return [frames.new_empty_strided(shape, [0] * len(shape)) for shape in shapes]


@operator("streams_prepare")
def prepare(
    frames: Tensor,
    table: Tensor,
    frame_numbers: Tensor,
    windows: Tensor,
    lengths: Tensor | None,
    tokens: int,
    heads: int,
    blocks: int,
) -> list[Tensor]:
    """The frames with positions minus their mean over time, that mean, the pooled trend, and the slots."""
    from gait_kernels.temporal.two_streams import kernel

    centred, means, trend = launch(
        "streams_prepare", kernel.prepare, frames, table, frame_numbers, windows, lengths, tokens
    )
    return [centred.to(frames.dtype), means, trend.to(frames.dtype), *_slots(frames, tokens, heads, blocks)]


@operator("streams_prepare_backward")
def prepare_backward(
    d_trend: Tensor, windows: Tensor, lengths: Tensor | None, factors: list[Tensor]
) -> Tensor:
    from gait_kernels.temporal.two_streams import kernel

    by_kind = factors[0::3], factors[1::3], factors[2::3]
    d_frames = launch("streams_prepare_backward", kernel.frames_gradient, d_trend, windows, lengths, *by_kind)
    return d_frames.to(d_trend.dtype)


@operator("streams_attend")
def attend(
    centred: Tensor,
    means: Tensor,
    windows: Tensor,
    lengths: Tensor | None,
    queries: Tensor,
    q: Tensor | None,
    keys: Tensor | None,
    factors_slot: Tensor | None,
    grad_slot: Tensor | None,
    queries_slot: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The output, and the softmax [N, P, 2 H K, 32] in fp32. If given, q @ keys are the queries."""
    from gait_kernels.temporal.two_streams import kernel

    out, p = launch("streams_attend", kernel.attend, centred, means, windows, lengths, queries)
    return out.to(queries.dtype), p


@operator("streams_attend_backward")
def attend_backward(grad: Tensor, centred: Tensor, windows: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
    from gait_kernels.temporal.two_streams import kernel

    d_queries, factors = launch("streams_attend_backward", kernel.attend_backward, grad, centred, windows, p)
    return d_queries.to(grad.dtype), factors.to(grad.dtype)


@prepare.register_fake
def _prepare_fake(frames: Tensor, *others: Any) -> list[Tensor]:
    *_, tokens, heads, blocks = others
    clips, parts, _, channels = frames.shape
    means = frames.new_empty((clips, parts, channels), dtype=torch.float32)
    trend = frames.new_empty(clips, parts, tokens, channels)
    return [frames.new_empty(frames.shape), means, trend, *_slots(frames, tokens, heads, blocks)]


@prepare_backward.register_fake
def _prepare_backward_fake(d_trend: Tensor, windows: Tensor, *_: Any) -> Tensor:
    return d_trend.new_empty(*d_trend.shape[:2], windows.shape[2], d_trend.shape[3])


@attend.register_fake
def _attend_fake(centred: Tensor, means: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    queries = others[2]
    rows = 2 * queries.shape[1] * queries.shape[4]
    return queries.new_empty(queries.shape), means.new_empty(*centred.shape[:2], rows, STEP_TILE)


@attend_backward.register_fake
def _attend_backward_fake(grad: Tensor, _: Tensor, __: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
    return grad.new_empty(grad.shape), grad.new_empty(*p.shape[:2], 2, *p.shape[2:])


def _save_prepare(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    frames, table, frame_numbers, windows, lengths, *_ = inputs
    ctx.period, ctx.dtype, ctx.trend_shape = table.shape[0], frames.dtype, output[2].shape
    ctx.mark_non_differentiable(*output[:2])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(frame_numbers, windows, lengths)


def _differentiate_prepare(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    frame_numbers, windows, lengths = ctx.saved_tensors
    d_trend = windows.new_zeros(ctx.trend_shape, dtype=ctx.dtype) if grads[2] is None else grads[2]
    d_frames = prepare_backward(d_trend, windows, lengths, [grad for grad in grads[3:] if grad is not None])
    d_table = position_add.backward(d_frames, frame_numbers, None, ctx.period)[1]  # d_frames is 0 on padding
    return d_frames, d_table, None, None, None, None, None, None


def _save_attend(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    centred, _, windows, _, queries, q, keys, slot, *_ = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    for_frames = () if slot is None else (queries,) if q is None else (q, keys)
    ctx.save_for_backward(centred, windows, output[1], *for_frames)


def _differentiate_attend(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 10
    centred, windows, p, *for_frames = ctx.saved_tensors
    grad = grad.contiguous()  # here, since two launches read it
    d_queries, factors = attend_backward(grad, centred, windows, p)
    if not for_frames:
        return *[None] * 4, d_queries, *[None] * 5
    with without_autocast(grad):
        queries = reduce(torch.bmm, for_frames).view(grad.shape)
    return *[None] * 4, d_queries, None, None, factors, grad, queries


prepare.register_autograd(_differentiate_prepare, setup_context=_save_prepare)
attend.register_autograd(_differentiate_attend, setup_context=_save_attend)
