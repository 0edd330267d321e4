"""The trend/seasonal split in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gait_kernels.clips import fill_padding, known_true
from gait_kernels.temporal.decomposition.windows import trend_windows

MAX_MATRIX_STEPS = 512


def averaging_matrix(windows: Tensor, dtype: torch.dtype) -> Tensor:
    """A, as [N, T, T]: row t averages the window of step t."""
    first, stop = windows[..., None]
    steps = torch.arange(windows.shape[2], device=windows.device)
    return ((first <= steps) & (steps < stop)).to(dtype) / (stop - first).clamp(min=1)


def decompose(
    frames: Tensor, frame_numbers: Tensor, period: int, lengths: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """trend = A frames and seasonal = frames - trend."""
    windows = trend_windows(frame_numbers, period, lengths)
    frames = fill_padding(frames, lengths)
    if known_true(frames.shape[2] > MAX_MATRIX_STEPS):
        trend = _running_means(frames, windows)
    else:
        trend = torch.einsum("nts,npsc->nptc", averaging_matrix(windows, frames.dtype), frames).contiguous()
    return trend, frames - trend


def _running_means(frames: Tensor, windows: Tensor) -> Tensor:
    """A frames in time and memory linear in T, as differences of running sums, which fp64 keeps exact."""
    sums = F.pad(frames, (0, 0, 1, 0)).cumsum(dim=2, dtype=torch.float64)
    first, stop = windows.long()[:, :, None, :, None]
    totals = sums.gather(2, stop.expand_as(frames)) - sums.gather(2, first.expand_as(frames))
    return (totals / (stop - first).clamp(min=1)).to(frames.dtype)
