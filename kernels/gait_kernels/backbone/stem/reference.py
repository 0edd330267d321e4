"""The stem in plain PyTorch."""

from typing import Any

from torch import Tensor

from gait_kernels.backbone.convolution import Conv, Next
from gait_kernels.backbone.norm_activation.reference import norm_activate_both


def stem_activate(
    frames: Tensor, first: Conv, norm: Any, pool: int, conv: Next, slope: float
) -> tuple[Tensor, Tensor]:
    return norm_activate_both(first.apply(frames), norm, pool, conv, slope)
