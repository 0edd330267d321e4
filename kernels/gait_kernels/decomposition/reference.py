"""The trend/seasonal split in plain PyTorch."""

import torch
from torch import Tensor

from gait_kernels.clips import zero_padding
from gait_kernels.decomposition.windows import trend_windows


def decompose(
    frames: Tensor, frame_numbers: Tensor, period: int, lengths: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """trend = A frames and seasonal = frames - trend, where row t of A averages the window of step t."""
    first, stop = trend_windows(frame_numbers, period, lengths)[..., None]
    steps = torch.arange(frames.shape[2], device=frames.device)
    inside = (first <= steps) & (steps < stop)  # [N, T, T]
    average = inside.to(frames.dtype) / (stop - first).clamp(min=1)
    frames = zero_padding(frames, lengths)
    trend = torch.einsum("nts,npsc->nptc", average, frames).contiguous()
    return trend, frames - trend
