"""The spatial encoder (section 3.1): convolutions on each frame, then horizontal pooling."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import gait_kernels
from gait_kernels.batch_norm.reference import BatchNorm
from gait_kernels.folded import FoldedLayer, fold_layer
from gait_kernels.horizontal_pool.reference import pool_bands
from gait_kernels.maps import SLOPE, to_maps


class Layer(NamedTuple):
    conv: Any
    norm: Any
    pool: bool  # whether a pool follows


def as_maps(frames: Tensor) -> Tensor:
    """[N, T, H, W] -> [N T, 1, H, W], with strides that make a convolution's output channels-last."""
    return to_maps(frames.reshape(-1, *frames.shape[2:], 1))


class Backbone(nn.Module):
    """frames [N, T, H, W] -> features of each part and frame [N, P, T, C].

    `stages` lists the convolutions' widths, with a 2x2 max pool between stages.
    The first convolution is 5x5 and the others are 3x3.
    """

    def __init__(
        self, stages: Sequence[Sequence[int]], stem_stride: int, bands: Sequence[int], fused: bool
    ) -> None:
        super().__init__()
        self.bands, self.fused = bands, fused
        self.stages: Any = nn.ModuleList()
        channels, size, stride = 1, 5, stem_stride
        for widths in stages:
            stage = nn.Sequential()
            for width in widths:
                conv = nn.Conv2d(channels, width, size, stride, padding=size // 2, bias=False)
                stage.append(nn.Sequential(conv, BatchNorm(width), nn.LeakyReLU(SLOPE, inplace=True)))
                channels, size, stride = width, 3, 1
            self.stages.append(stage)

    def forward(self, frames: Tensor) -> Tensor:
        maps, steps = as_maps(frames), frames.shape[1]
        if self.fused:
            return self._fused(maps, steps)
        for index, stage in enumerate(self.stages):
            maps = stage(nn.functional.max_pool2d(maps, 2) if index else maps)
        return pool_bands(maps, steps, self.bands)

    def _fused(self, maps: Tensor, steps: int) -> Tensor:
        """Each operation runs from one convolution's output to the next one's, the only tensors it saves."""
        layers = self.layers()
        maps = layers[0].conv(maps)
        for index, layer in enumerate(layers[:-1]):
            maps = gait_kernels.norm_activate(maps, layer.norm, layer.pool, layers[index + 1].conv.weight)
        return gait_kernels.pool_bands(maps, steps, self.bands, layers[-1].norm)

    def layers(self) -> list[Layer]:
        return [
            Layer(layer[0], layer[1], pool=depth == len(stage) - 1 and index < len(self.stages) - 1)
            for index, stage in enumerate(self.stages)
            for depth, layer in enumerate(stage)
        ]

    def fold(self, shapes: Sequence[Sequence[int]], dtype: torch.dtype) -> list[FoldedLayer]:
        """`shapes` are those of the convolutions' outputs."""
        return [fold_layer(*layer, shapes[index][1:], dtype) for index, layer in enumerate(self.layers())]
