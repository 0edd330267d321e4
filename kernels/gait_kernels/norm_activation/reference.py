"""Batch norm, LeakyReLU and the max pool in plain PyTorch."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from gait_kernels.batch_norm.reference import batch_norm
from gait_kernels.maps import SLOPE


def norm_activate(
    maps: Tensor, norm: Any, pool: bool = False, conv: Tensor | None = None, slope: float = SLOPE
) -> Tensor:
    maps = batch_norm(maps, norm)
    maps = F.leaky_relu_(maps, slope) if slope else F.relu_(maps)
    if pool:
        maps = F.max_pool2d(maps, 2)
    return maps if conv is None else F.conv2d(maps, conv.to(maps.dtype), padding=conv.shape[2] // 2)
