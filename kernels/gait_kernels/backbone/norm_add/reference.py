"""The end of a residual block in plain PyTorch."""

from typing import Any

from torch import Tensor

from gait_kernels.backbone.batch_norm.reference import batch_norm
from gait_kernels.backbone.maps import SLOPE
from gait_kernels.backbone.norm_activation.reference import activate_


def norm_add_activate(
    maps: Tensor, norm: Any, shortcut: Tensor, shortcut_norm: Any = None, slope: float = SLOPE
) -> Tensor:
    maps = batch_norm(maps, norm)
    return activate_(
        maps.add_(shortcut if shortcut_norm is None else batch_norm(shortcut, shortcut_norm)), slope
    )


def norm_add_fork(*block: Any) -> tuple[Tensor, Tensor]:
    out = norm_add_activate(*block)
    return out, out
