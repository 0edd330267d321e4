"""What the operations on feature maps [F, C, H, W] share: their checks, and the activation's slope."""

import math
from typing import Any

from torch import Tensor

from gait_kernels.clips import check_device

SLOPE = 0.01  # LeakyReLU's default


def check_slope(slope: float) -> None:
    """The kernels pool before they activate, which is right only for an activation that never falls."""
    if not 0 <= slope < math.inf:
        raise ValueError(f"slope must be 0 (ReLU) or positive (LeakyReLU), got {slope}")


def check_maps(maps: Tensor, norm: Any = None) -> None:
    """Check shapes and devices. The kernels rely on this to stay inside their tensors."""
    if maps.ndim != 4 or 0 in maps.shape[1:] or not maps.is_floating_point():
        raise ValueError(
            f"expected floats [F, C, H, W] with C, H, W >= 1, got {maps.dtype} {list(maps.shape)}"
        )
    if norm is None:
        return
    for name in ("weight", "bias", "running_mean", "running_var"):
        vector = getattr(norm, name, None)
        if vector is None or vector.shape != (maps.shape[1],):
            raise ValueError(f"the norm needs a {name} of shape [{maps.shape[1]}]")
        check_device(f"the norm's {name}", vector, maps)


def to_pixels(maps: Tensor) -> Tensor:
    """[F, C, H, W] -> [F, H, W, C], as the operators take it. For channels-last maps that is dense."""
    return maps.permute(0, 2, 3, 1)


def to_maps(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 3, 1, 2)
