"""What all operations share about a batch of clips [N, P, T, C]: its checks and its padding."""

from collections.abc import Sequence

import torch
from torch import Tensor

STEP_TILE = 32  # the steps that a kernel takes at once; it holds the paper's 30 frames


def check_clips(frames: Tensor, frame_numbers: Tensor | None, lengths: Tensor | None) -> None:
    """Check shapes, dtypes and devices. The kernels rely on this to stay inside their tensors."""
    if frames.ndim != 4 or 0 in frames.shape[1:] or not frames.is_floating_point():
        raise ValueError(
            f"expected floats [N, P, T, C] with P, T, C >= 1, got {frames.dtype} {list(frames.shape)}"
        )
    clips, _, steps, _ = frames.shape
    for name, tensor, shape in (
        ("frame_numbers", frame_numbers, (clips, steps)),
        ("lengths", lengths, (clips,)),
    ):
        if tensor is None:
            continue
        if tensor.shape != shape or tensor.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"{name} must be int32 or int64 {list(shape)}, got {tensor.dtype} {list(tensor.shape)}"
            )
        check_device(name, tensor, frames)


def check_device(name: str, tensor: Tensor, frames: Tensor) -> None:
    if tensor.device != frames.device:
        raise ValueError(f"{name} is on {tensor.device}, but the frames are on {frames.device}")


def known_true(condition: bool) -> bool:
    """Whether a condition on sizes holds. While PyTorch traces: whether it holds for every size."""
    if isinstance(condition, bool) and not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import (
        statically_known_true,  # a quarter of start-up, for sympy
    )

    return statically_known_true(condition)


def valid_steps(lengths: Tensor, steps: int) -> Tensor:
    """Turn lengths [N] into a mask [N, T] that is False on padding."""
    return torch.arange(steps, device=lengths.device) < lengths[:, None]


def check_lengths(lengths: Tensor, steps: int) -> None:
    """Check that each length is from 1 to T, without waiting for the device."""
    torch._assert_async(((lengths >= 1) & (lengths <= steps)).all(), "lengths must be from 1 to T")


def fill_padding(clips: Tensor, lengths: Tensor | None, value: float = 0.0) -> Tensor:
    """Replace the padding of [N, _, T, ...], which may be NaN."""
    if lengths is None:
        return clips
    valid = valid_steps(lengths, clips.shape[2])
    return torch.where(valid.view(clips.shape[0], 1, clips.shape[2], *[1] * (clips.ndim - 3)), clips, value)


def check_like(name: str, tensor: Tensor, shape: Sequence[int], like: Tensor) -> None:
    """Check that `tensor` has `shape`, and the dtype and device of `like`."""
    if (tuple(tensor.shape), tensor.dtype, tensor.device) != (tuple(shape), like.dtype, like.device):
        raise ValueError(
            f"{name} must be {like.dtype} {list(shape)} on {like.device}, "
            f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )
