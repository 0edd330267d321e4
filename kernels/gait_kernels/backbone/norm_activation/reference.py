"""Batch norm, the activation, the max pool and the next convolution in plain PyTorch."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from gait_kernels.backbone.batch_norm.reference import batch_norm
from gait_kernels.backbone.convolution import Conv, Next, as_conv
from gait_kernels.backbone.maps import SLOPE
from gait_kernels.backbone.max_pool.reference import max_pool


def activate_(maps: Tensor, slope: float) -> Tensor:
    """LeakyReLU in place. A slope of 0 is ReLU, and a slope of 1 changes nothing."""
    if slope == 1:
        return maps
    return F.leaky_relu_(maps, slope) if slope else F.relu_(maps)


def norm_activate_both(maps: Tensor, norm: Any, pool: int, conv: Next, slope: float) -> tuple[Tensor, Tensor]:
    maps = max_pool(activate_(batch_norm(maps, norm), slope), pool)
    return maps, maps if conv is None else conv.apply(maps)


def norm_activate(
    maps: Tensor, norm: Any, pool: int = False, conv: Tensor | Conv | None = None, slope: float = SLOPE
) -> Tensor:
    return norm_activate_both(maps, norm, pool, None if conv is None else as_conv(conv), slope)[1]
