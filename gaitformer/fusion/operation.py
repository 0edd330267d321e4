"""One call of an operation of gait_kernels on feature maps, with all that it is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

import gait_kernels
from gait_kernels import Conv
from gait_kernels.backbone.batch_norm.reference import BatchNorm, batch_norm
from gait_kernels.backbone.convolution import Next
from gait_kernels.cpu.folded import FoldedLayer
from gait_kernels.cpu.int8 import Grid


class Norm:
    """A batch norm module's attributes, which are slow to look up on the module itself."""

    def __init__(self, module: Any) -> None:
        self.module, self.weight, self.bias, self.eps = module, module.weight, module.bias, module.eps
        self.running_mean, self.running_var = module.running_mean, module.running_var
        self.training, self.momentum = module.training, module.momentum
        self.num_batches_tracked, self.exact_sums = module.num_batches_tracked, isinstance(module, BatchNorm)
        self.synchronized = isinstance(module, nn.SyncBatchNorm) or getattr(module, "synchronized", False)


@dataclass
class Operation:
    """`maps` [F, C, H, W] or [N, C, T, H, W], and what is applied to them, in this order."""

    maps: Tensor
    folded: FoldedLayer | None = None  # a convolution that `norm` has been folded into
    stem: Conv | None = None  # otherwise, a first convolution whose output need not be stored
    norm: Norm | None = None
    shortcut: "Operation | None" = None  # maps to add, which may have a norm
    slope: float | None = None  # of the activation; 0 is ReLU
    pool: int = 1  # the side of the max pool's window
    next_conv: Next = None
    next_grid: Grid | None = None  # the next convolution's, if that takes the result as integers
    bands: tuple[int, Sequence[int]] | None = None  # the frames of a clip, and the numbers of bands
    peak: int | None = None  # the frames of a clip, for the maximum over them

    @property
    def description(self) -> str:
        steps = {
            "folded convolution": self.folded,
            "stem convolution": self.stem,
            "batch norm": self.norm,
            "shortcut": self.shortcut,
            "LeakyReLU" if self.slope else "ReLU": self.slope is not None,
            "max pool": self.pool > 1,
            "next convolution": isinstance(self.next_conv, Conv),
            "maximum over time": self.peak,
            "bands": self.bands,
        }
        return " + ".join(name for name, present in steps.items() if present)

    def run(self, log: list[Any] | None = None, operations: Any = gait_kernels) -> tuple[Tensor, Tensor]:
        """Return the result before `next_conv`, and after it. `operations` may hold the references."""
        if log is not None:
            log.append(self)
        maps, norm, slope = self.maps, self.norm, 1.0 if self.slope is None else self.slope
        if self.folded is not None:
            maps = self._run_folded(self.folded, slope)
        elif self.bands is not None:
            maps = operations.pool_bands(maps, *self.bands, norm, slope)
        elif self.shortcut is not None:
            block = norm, self.shortcut.maps, self.shortcut.norm, slope
            if self.next_conv is not None:
                return operations.norm_add_fork(maps, *block)
            if self.peak is not None:
                maps = operations.norm_add_peak(maps, self.peak, *block)[:, None]
            else:
                maps = operations.norm_add_activate(maps, *block)
        elif self.stem is not None:
            return operations.stem_activate(maps, self.stem, norm, self.pool, self.next_conv, slope)
        elif self.slope is not None:
            return operations.norm_activate_both(maps, norm, self.pool, self.next_conv, slope)
        elif norm is not None:
            maps = batch_norm(maps, norm)
        return maps, maps

    def _run_folded(self, layer: FoldedLayer, slope: float) -> Tensor:
        if self.shortcut is not None:
            return layer.add_activate(self.maps, self.shortcut.maps, slope)
        if self.bands is not None:
            return layer.pool_bands(self.maps, slope, *self.bands)
        if self.next_grid is not None:
            return layer.onto(self.next_grid, self.maps, self.pool)
        return (
            layer.convolve(self.maps) if self.slope is None else layer.activate(self.maps, slope, self.pool)
        )
