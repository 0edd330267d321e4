"""The spatial encoder (section 3.1): convolutions on each frame, then horizontal pooling."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Backbone(nn.Module):
    """[F, H, W] -> [F, C, H', W'], channels-last in memory.

    `stages` lists the convolutions' widths, with a 2x2 max pool between stages.
    The first convolution is 5x5 and the others are 3x3.
    """

    def __init__(self, stages: Sequence[Sequence[int]], stem_stride: int) -> None:
        super().__init__()
        self.stages = nn.ModuleList()
        channels, size, stride = 1, 5, stem_stride
        for widths in stages:
            stage = nn.Sequential()
            for width in widths:
                conv = nn.Conv2d(channels, width, size, stride, padding=size // 2, bias=False)
                stage.append(nn.Sequential(conv, nn.BatchNorm2d(width), nn.LeakyReLU(0.01, inplace=True)))
                channels, size, stride = width, 3, 1
            self.stages.append(stage)

    def forward(self, frames: Tensor) -> Tensor:
        maps = frames.reshape(*frames.shape, 1).permute(0, 3, 1, 2)
        for index, stage in enumerate(self.stages):
            maps = stage(nn.functional.max_pool2d(maps, 2) if index else maps)
        return maps


def horizontal_pool(maps: Tensor, bands: Sequence[int]) -> Tensor:
    """Cut the height into each number of bands, and take mean + max of each: [F, C, H, W] -> [F, P, C]."""
    pixels = maps.permute(0, 2, 3, 1).flatten(1, 2)
    cuts = (pixels.unflatten(1, (count, -1)) for count in bands)
    return torch.cat([cut.mean(dim=2) + cut.amax(dim=2) for cut in cuts], dim=1)
