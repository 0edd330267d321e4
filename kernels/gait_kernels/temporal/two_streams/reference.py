"""What TAM needs of a batch of clips, defined by the three separate operations."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gait_kernels.temporal.cross_attention.reference import cross_attend
from gait_kernels.temporal.decomposition.reference import decompose
from gait_kernels.temporal.position_add.reference import add_position


class Streams(NamedTuple):
    """What TAM's blocks read: `trend` [N, P, K, C], pooled to K stretches of time, and `attend`.

    `attend` maps queries [2, H, N, P, K, C] to softmax(queries frames^T) frames, of the same shape. The
    frames are those with their positions added for queries[0], and their seasonal part for queries[1].
    From `gait_kernels.open_streams`, it also takes the queries as two factors: `attend(q, keys)` with
    q [2 H, N P K, d] and keys [2 H, d, C]. The kernels' backward then multiplies them again, and saves less.
    """

    trend: Tensor
    attend: Callable[..., Tensor]


def stretch_weights(frames: Tensor, stretches: int, lengths: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Weights [N, 1, K, T] or [K, T] that average over equal stretches, as adaptive pooling does."""
    steps = frames.shape[2]
    length = steps if lengths is None else lengths[:, None, None, None]
    index = torch.arange(stretches, device=frames.device)[:, None]
    first, stop = index * length // stretches, ((index + 1) * length + stretches - 1) // stretches
    step = torch.arange(steps, device=frames.device)
    return ((first <= step) & (step < stop)).to(dtype) / (stop - first)


def pool_time(frames: Tensor, stretches: int, lengths: Tensor | None) -> Tensor:
    """Average [N, P, T, C] over K stretches of time into [N, P, K, C]. Padding must be finite."""
    return (
        stretch_weights(frames, stretches, lengths, frames.dtype).expand(*frames.shape[:2], -1, -1) @ frames
    )


def open_streams(
    frames: Tensor,
    table: Tensor,
    frame_numbers: Tensor,
    lengths: Tensor | None,
    tokens: int,
    operations: tuple[Callable[..., Any], ...] = (add_position, decompose, cross_attend),
) -> Streams:
    add, split, attend_one = operations
    full = add(frames, table, frame_numbers, lengths)
    trend, seasonal = split(full, frame_numbers, table.shape[0], lengths)

    def attend(queries: Tensor) -> Tensor:
        full_rows, seasonal_rows = to_rows(queries).chunk(2, dim=2)
        mixed = attend_one(full, full_rows, lengths), attend_one(seasonal, seasonal_rows, lengths)
        return from_rows(torch.cat(mixed, dim=2), tokens)

    return Streams(pool_time(trend, tokens, lengths), attend)


def to_rows(queries: Tensor) -> Tensor:
    """Rearrange queries [2, H, N, P, K, C] into rows [N, P, 2 H K, C]."""
    return queries.permute(2, 3, 0, 1, 4, 5).flatten(2, 4)


def from_rows(rows: Tensor, tokens: int) -> Tensor:
    return rows.unflatten(2, (2, -1, tokens)).permute(2, 3, 0, 1, 4, 5)
