"""Horizontal pooling in plain PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gait_kernels.backbone.maps import SLOPE, to_pixels
from gait_kernels.backbone.norm_activation.reference import norm_activate
from gait_kernels.maximum import maximum


def pool_bands(
    maps: Tensor, steps: int, bands: Sequence[int], norm: Any = None, slope: float = SLOPE
) -> Tensor:
    """Mean + max of each band, for each number of bands: [N T, C, H, W] -> [N, P, T, C]."""
    pixels = to_pixels(maps if norm is None else norm_activate(maps, norm, slope=slope)).flatten(1, 2)
    cuts = (pixels.unflatten(1, (count, -1)) for count in bands)
    parts = torch.cat([cut.mean(dim=2) + maximum(cut, 2) for cut in cuts], dim=1)
    return parts.unflatten(0, (-1, steps)).transpose(1, 2)
