"""Batch norm, LeakyReLU and the max pool in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor, nn

from gait_kernels.batch_norm.reference import batch_norm
from gait_kernels.maps import SLOPE


def norm_activate(maps: Tensor, norm: nn.Module, pool: bool = False, conv: Tensor | None = None) -> Tensor:
    maps = F.leaky_relu_(batch_norm(maps, norm), SLOPE)
    if pool:
        maps = F.max_pool2d(maps, 2)
    return maps if conv is None else F.conv2d(maps, conv.to(maps.dtype), padding=conv.shape[2] // 2)
