"""The trend/seasonal split as a PyTorch operator: checks, registration and autograd."""

from typing import Any

from torch import Tensor

from gait_kernels.backend import dispatch
from gait_kernels.clips import check_clips
from gait_kernels.launch import launch
from gait_kernels.operators import operator
from gait_kernels.temporal.decomposition import reference
from gait_kernels.temporal.decomposition.windows import trend_windows


def decompose(
    frames: Tensor, frame_numbers: Tensor, period: int, lengths: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Split frames into their moving average over one period, and the rest.

    Args:
        frames: [N, P, T, C].
        frame_numbers: integers [N, T] that never decrease.
        period: the width of the average, in frame numbers.
        lengths: each clip's number of frames [N], if the clips are padded.

    Returns:
        The trend and the seasonal part, each [N, P, T, C] and 0 on padding.

    Example:
        >>> trend, seasonal = decompose(torch.randn(2, 3, 4, 8), torch.arange(4).repeat(2, 1), period=3)
    """
    check_clips(frames, frame_numbers, lengths)
    if period < 1:
        raise ValueError(f"period must be at least 1, got {period}")
    return dispatch(_in_triton, reference.decompose, frames, frame_numbers, period, lengths, products=True)


def _in_triton(
    frames: Tensor, frame_numbers: Tensor, period: int, lengths: Tensor | None
) -> tuple[Tensor, Tensor]:
    return forward(frames, trend_windows(frame_numbers, period, lengths))


@operator("decomposition")
def forward(frames: Tensor, windows: Tensor) -> tuple[Tensor, Tensor]:
    from gait_kernels.temporal.decomposition import kernel

    trend, seasonal = launch("decomposition", kernel.forward, frames, windows)
    return trend.to(frames.dtype), seasonal.to(frames.dtype)


@operator("decomposition_backward")
def backward(d_trend: Tensor, d_seasonal: Tensor, windows: Tensor) -> Tensor:
    from gait_kernels.temporal.decomposition import kernel

    return launch("decomposition_backward", kernel.backward, d_trend, d_seasonal, windows).to(d_trend.dtype)


@forward.register_fake
def _forward_fake(frames: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
    return frames.new_empty(frames.shape), frames.new_empty(frames.shape)


@backward.register_fake
def _backward_fake(d_trend: Tensor, *_: Any) -> Tensor:
    return d_trend.new_empty(d_trend.shape)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[1])


def _differentiate(ctx: Any, d_trend: Tensor, d_seasonal: Tensor) -> tuple[Tensor, None]:
    return backward(d_trend, d_seasonal, *ctx.saved_tensors), None


forward.register_autograd(_differentiate, setup_context=_save)
