"""The backbone of GaitSet and GaitPart: convolutions on each frame, without batch norm."""

from collections.abc import Sequence
from typing import TypeVar

import torch.nn.functional as F
from torch import Tensor, nn

import gait_kernels
from gait_kernels.horizontal_pool.reference import pool_bands
from gait_kernels.maps import SLOPE, to_maps, to_pixels
from gaitformer.config.model import ModelConfig
from gaitformer.models.backbone import as_maps

Conv = TypeVar("Conv", nn.Conv2d, nn.Conv3d)


def xavier(conv: Conv) -> Conv:
    """With no norm to restore its scale, a signal would fade under PyTorch's smaller default."""
    nn.init.xavier_uniform_(conv.weight)
    return conv


class Stage(nn.Module):
    """Convolutions with LeakyReLU. With several `bands` they are focal: each band is padded on its own."""

    def __init__(self, channels: int, widths: Sequence[int], bands: int = 1, stem_stride: int = 0) -> None:
        """With a `stem_stride`, the first convolution is 5x5 and has that stride."""
        super().__init__()
        self.bands, self.convs = bands, nn.ModuleList()
        size, stride = (5, stem_stride) if stem_stride else (3, 1)
        for width in widths:
            self.convs.append(xavier(nn.Conv2d(channels, width, size, stride, size // 2, bias=False)))
            channels, size, stride = width, 3, 1

    def forward(self, maps: Tensor) -> Tensor:
        """[F, C, H, W] -> [F, C', H, W]. For channels-last maps, cutting and joining copy nothing."""
        maps = to_maps(to_pixels(maps).unflatten(1, (self.bands, -1)).flatten(0, 1))
        for conv in self.convs:
            maps = F.leaky_relu_(conv(maps), SLOPE)
        return to_maps(to_pixels(maps).unflatten(0, (-1, self.bands)).flatten(1, 2))


def later_stages(config: ModelConfig) -> list[Stage]:
    """Those after the first, each of which follows a 2x2 max pool."""
    inputs = [widths[-1] for widths in config.stages[:-1]]
    return [Stage(*sizes) for sizes in zip(inputs, config.stages[1:], config.stage_bands, strict=True)]


class PlainBackbone(nn.Module):
    """frames [N, T, H, W] -> features of each part and frame [N, P, T, C]."""

    def __init__(self, config: ModelConfig, fused: bool) -> None:
        super().__init__()
        self.bands, self.fused = config.bands, fused
        first = Stage(1, config.stages[0], stem_stride=config.stem_stride)
        self.stages = nn.ModuleList([first, *later_stages(config)])

    def forward(self, frames: Tensor) -> Tensor:
        maps = as_maps(frames)
        for index in range(len(self.stages)):
            maps = self.run_stage(index, maps)
        return self.pool(maps, frames.shape[1])

    def run_stage(self, index: int, maps: Tensor) -> Tensor:
        maps = self.stages[index](maps)
        return F.max_pool2d(maps, 2) if index < len(self.stages) - 1 else maps

    def pool(self, maps: Tensor, steps: int) -> Tensor:
        return (gait_kernels.pool_bands if self.fused else pool_bands)(maps, steps, self.bands)
