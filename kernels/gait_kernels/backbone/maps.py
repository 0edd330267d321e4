"""What the operations on feature maps share: their checks, their layout and the activation's default slope.

Maps are [F, C, H, W] as in PyTorch, or [N, C, T, H, W] for 3D convolutions. The kernels take the same tensor
with the channels last, and call that "pixels".
"""

import math
from typing import Any

from torch import Tensor

from gait_kernels.clips import check_device

SLOPE = 0.01  # LeakyReLU's default


def check_slope(slope: float) -> None:
    """Refuse a negative slope: the kernels pool first, which needs an activation that never falls."""
    if not 0 <= slope < math.inf:
        raise ValueError(f"slope must be 0 (ReLU) or positive (LeakyReLU), got {slope}")


def check_maps(maps: Tensor, norm: Any = None, allow_3d: bool = False) -> None:
    """Check shapes and devices. The kernels rely on this to stay inside their tensors."""
    if maps.ndim not in (4, 4 + allow_3d) or 0 in maps.shape[1:] or not maps.is_floating_point():
        expected = "[F, C, H, W] or [N, C, T, H, W]" if allow_3d else "[F, C, H, W]"
        raise ValueError(f"expected floats {expected} with C, H, W >= 1, got {maps.dtype} {list(maps.shape)}")
    if norm is not None:
        check_norm(norm, maps.shape[1], maps)


def check_steps(steps: int, maps: Tensor) -> None:
    if steps < 1 or maps.shape[0] % steps:
        raise ValueError(f"steps ({steps}) must divide the number of frames ({maps.shape[0]})")


def check_norm(norm: Any, channels: int, maps: Tensor) -> None:
    for name in ("weight", "bias", "running_mean", "running_var"):
        vector = getattr(norm, name, None)
        if vector is None or vector.shape != (channels,):
            raise ValueError(f"the norm needs a {name} of shape [{channels}]")
        check_device(f"the norm's {name}", vector, maps)


def to_pixels(maps: Tensor) -> Tensor:
    """[F, C, ...] -> [F, ..., C]. For channels-last maps the result is contiguous."""
    return maps.permute(0, *range(2, maps.ndim), 1)


def to_maps(pixels: Tensor) -> Tensor:
    """[F, ..., C] -> [F, C, ...], without a copy."""
    return pixels.permute(0, pixels.ndim - 1, *range(1, pixels.ndim - 1))
