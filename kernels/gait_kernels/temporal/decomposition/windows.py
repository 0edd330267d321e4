"""Which steps the moving average covers. This depends on frame numbers alone, so all parts share it."""

import torch
from torch import Tensor

from gait_kernels.clips import valid_steps


def trend_windows(frame_numbers: Tensor, period: int, lengths: Tensor | None = None) -> Tensor:
    """Return [2, N, T]: the trend at step t is the mean of steps `first[t] <= s < stop[t]`.

    Those are the steps whose frame numbers lie in a window of exactly one period around t's. Near an end
    the window slides inward. Both bounds never decrease along t; on padding, both equal the clip's length.
    """
    numbers = frame_numbers.long()
    valid = None if lengths is None else valid_steps(lengths, numbers.shape[1])
    if valid is not None:
        numbers = torch.where(valid, numbers, numbers[:, :1])
    last = numbers.amax(dim=1, keepdim=True)
    start = torch.maximum(numbers[:, :1], torch.minimum(numbers - period // 2, last + 1 - period))
    edges = torch.stack([start, start + period])
    if valid is not None:
        beyond = last + period + 1  # past every window, so padding is in none
        numbers, edges = torch.where(valid, numbers, beyond), torch.where(valid, edges, beyond)
    torch._assert_async((numbers[:, 1:] >= numbers[:, :-1]).all(), "frame numbers must never decrease")
    if torch.compiler.is_compiling():  # Inductor's searchsorted fails on a GPU, and ONNX has none
        return (numbers[:, None, :] < edges[..., None]).long().sum(dim=-1).int()
    return torch.searchsorted(torch.stack([numbers, numbers]), edges, out_int32=True)


def covering_windows(windows: Tensor) -> Tensor:
    """Transpose the windows: step s lies in the windows of steps `first[s] <= t < stop[s]`."""
    steps = torch.arange(windows.shape[2], device=windows.device, dtype=windows.dtype).expand_as(windows)
    return torch.searchsorted(windows.flip(0), steps.contiguous(), right=True, out_int32=True)
