"""The position add in plain PyTorch."""

from torch import Tensor

from gait_kernels.clips import fill_padding


def add_position(
    frames: Tensor, table: Tensor, frame_numbers: Tensor, lengths: Tensor | None = None
) -> Tensor:
    """frames[n, p, t] + table[frame_numbers[n, t] mod period], and 0 on padding."""
    rows = table.index_select(0, frame_numbers.flatten() % table.shape[0]).unflatten(0, frame_numbers.shape)
    return fill_padding((frames + rows[:, None]).to(frames.dtype), lengths)
