"""The position add as a PyTorch operator: checks, registration and autograd."""

from typing import Any

import torch
from torch import Tensor

from gait_kernels.backend import dispatch
from gait_kernels.clips import check_clips, check_device
from gait_kernels.launch import launch
from gait_kernels.operators import operator
from gait_kernels.temporal.position_add import reference


def add_position(
    frames: Tensor, table: Tensor, frame_numbers: Tensor, lengths: Tensor | None = None
) -> Tensor:
    """Add row `frame_number mod period` of `table` to every part of each frame.

    Args:
        frames: [N, P, T, C].
        table: [period, C].
        frame_numbers: integers [N, T].
        lengths: each clip's number of frames [N], if the clips are padded. The result is 0 on padding.

    Example:
        >>> add_position(torch.zeros(2, 3, 4, 8), torch.randn(30, 8), torch.arange(4).repeat(2, 1)).shape
        torch.Size([2, 3, 4, 8])
    """
    check_clips(frames, frame_numbers, lengths)
    check_table(table, frames)
    return dispatch(forward, reference.add_position, frames, table, frame_numbers, lengths)


def check_table(table: Tensor, frames: Tensor) -> None:
    check_device("table", table, frames)
    if table.ndim != 2 or table.shape[0] == 0 or table.shape[1] != frames.shape[3]:
        raise ValueError(f"table must be [period, {frames.shape[3]}], got {list(table.shape)}")


@operator("position_add")
def forward(frames: Tensor, table: Tensor, frame_numbers: Tensor, lengths: Tensor | None) -> Tensor:
    from gait_kernels.temporal.position_add import kernel

    return launch("position_add", kernel.forward, frames, table, frame_numbers, lengths).to(frames.dtype)


@operator("position_add_backward")
def backward(
    grad: Tensor, frame_numbers: Tensor, lengths: Tensor | None, period: int
) -> tuple[Tensor, Tensor]:
    """The frames' gradient (empty without `lengths`: it is `grad` itself), and the table's in fp32."""
    from gait_kernels.temporal.position_add import kernel

    d_frames, d_table = launch("position_add_backward", kernel.backward, grad, frame_numbers, lengths, period)
    return d_frames.to(grad.dtype), d_table


@forward.register_fake
def _forward_fake(frames: Tensor, *_: Any) -> Tensor:
    return frames.new_empty(frames.shape)


@backward.register_fake
def _backward_fake(grad: Tensor, _: Tensor, lengths: Tensor | None, period: int) -> tuple[Tensor, Tensor]:
    d_frames = grad.new_empty((0,) if lengths is None else grad.shape)
    return d_frames, grad.new_empty((period, grad.shape[3]), dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, table, frame_numbers, lengths = inputs
    ctx.period, ctx.table_dtype = table.shape[0], table.dtype
    ctx.save_for_backward(frame_numbers, lengths)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
    frame_numbers, lengths = ctx.saved_tensors
    d_frames, d_table = backward(grad, frame_numbers, lengths, ctx.period)
    return grad if lengths is None else d_frames, d_table.to(ctx.table_dtype), None, None


forward.register_autograd(_differentiate, setup_context=_save)
