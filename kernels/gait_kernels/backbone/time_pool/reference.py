"""The last residual block and the maximum over time in plain PyTorch."""

from typing import Any

from torch import Tensor

from gait_kernels.backbone.maps import SLOPE, to_maps, to_pixels
from gait_kernels.backbone.norm_add.reference import norm_add_activate
from gait_kernels.maximum import maximum


def norm_add_peak(
    maps: Tensor, steps: int, norm: Any, shortcut: Tensor, shortcut_norm: Any = None, slope: float = SLOPE
) -> Tensor:
    pixels = to_pixels(norm_add_activate(maps, norm, shortcut, shortcut_norm, slope))
    return to_maps(maximum(pixels.unflatten(0, (-1, steps)), 1))
