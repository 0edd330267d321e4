"""Attention without keys or values as a PyTorch operator: checks, registration and autograd."""

from typing import Any

from torch import Tensor

from gait_kernels.backend import dispatch
from gait_kernels.clips import check_clips, check_device
from gait_kernels.launch import launch
from gait_kernels.operators import operator
from gait_kernels.temporal.cross_attention import reference


def cross_attend(frames: Tensor, queries: Tensor, lengths: Tensor | None = None) -> Tensor:
    """softmax(queries frames^T) frames: the frames serve as both keys and values, and nothing is scaled.

    Args:
        frames: [N, P, T, C].
        queries: [N, P, R, C]. The result has their shape.
        lengths: each clip's number of frames [N], at least 1, if the clips are padded.

    Example:
        >>> cross_attend(torch.randn(2, 3, 30, 8), torch.randn(2, 3, 4, 8)).shape
        torch.Size([2, 3, 4, 8])
    """
    check_clips(frames, None, lengths)
    check_device("queries", queries, frames)
    clips, parts, _, channels = frames.shape
    if (
        queries.ndim != 4
        or queries.shape != (clips, parts, max(queries.shape[2], 1), channels)
        or queries.dtype != frames.dtype
    ):
        raise ValueError(
            f"queries must be {frames.dtype} [{clips}, {parts}, R, {channels}] with R >= 1, "
            f"got {queries.dtype} {list(queries.shape)}"
        )
    return dispatch(forward, reference.cross_attend, frames, queries, lengths, products=True)


@operator("cross_attention")
def forward(frames: Tensor, queries: Tensor, lengths: Tensor | None) -> Tensor:
    from gait_kernels.temporal.cross_attention import kernel

    return launch("cross_attention", kernel.forward, frames, queries, lengths).to(frames.dtype)


@operator("cross_attention_backward")
def backward(grad: Tensor, frames: Tensor, queries: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    from gait_kernels.temporal.cross_attention import kernel

    d_frames, d_queries = launch("cross_attention_backward", kernel.backward, grad, frames, queries, lengths)
    return d_frames.to(frames.dtype), d_queries.to(frames.dtype)


@forward.register_fake
def _forward_fake(frames: Tensor, queries: Tensor, _: Tensor | None) -> Tensor:
    return queries.new_empty(queries.shape)


@backward.register_fake
def _backward_fake(grad: Tensor, frames: Tensor, queries: Tensor, _: Tensor | None) -> tuple[Tensor, Tensor]:
    return frames.new_empty(frames.shape), queries.new_empty(queries.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    d_frames, d_queries = backward(grad, *ctx.saved_tensors)
    return d_frames, d_queries, None


forward.register_autograd(_differentiate, setup_context=_save)
