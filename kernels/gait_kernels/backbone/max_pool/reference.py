"""The max pools in plain PyTorch. A pool is named by the side of its window: 2, 3, or 1 for no pool."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def window_side(pool: int) -> int:
    """Return the side of the pool's window: 1 for False, 2 for True, or else the number itself."""
    return 2 if pool is True else pool or 1


def pooled_size(size: Sequence[int], side: int) -> list[int]:
    """The height and width after the pool."""
    return list(size) if side == 1 else [(n + side - 2) // 2 for n in size]


def pooled_shape(pixels: Tensor, side: int) -> tuple[int, ...]:
    return pixels.shape[0], *pooled_size(pixels.shape[1:-1], side), pixels.shape[-1]


def empty_pooled(pixels: Tensor, side: int, dtype: torch.dtype | None = None) -> Tensor:
    return pixels.new_empty(pooled_shape(pixels, side), dtype=dtype)


def empty_picks(pixels: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Room for the pixels that a pool picks, and for their places if its windows overlap. Else empty."""
    picked = empty_pooled(pixels, side) if side > 1 else pixels.new_empty(0)
    return picked, pixels.new_empty(picked.shape if side == 3 else (0,), dtype=torch.uint8)


def max_pool(maps: Tensor, pool: int) -> Tensor:
    side = window_side(pool)
    return maps if side == 1 else F.max_pool2d(maps, side, 2, side - 2)
