"""Attention without keys or values in plain PyTorch."""

import torch
from torch import Tensor

from gait_kernels.clips import fill_padding, valid_steps


def cross_attend(frames: Tensor, queries: Tensor, lengths: Tensor | None = None) -> Tensor:
    """softmax(queries frames^T) frames, over each clip's valid steps."""
    frames = fill_padding(frames, lengths)
    scores = queries @ frames.mT  # [N, P, R, T]
    if lengths is not None:
        scores = torch.where(valid_steps(lengths, frames.shape[2])[:, None, None], scores, -torch.inf)
    return scores.softmax(dim=-1) @ frames
