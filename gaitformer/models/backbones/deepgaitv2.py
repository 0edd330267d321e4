"""DeepGaitV2 (Fan et al., 2023): GaitBase with more blocks, which also convolve along time."""

from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor, nn

from gait_kernels.backbone.batch_norm.reference import BatchNorm
from gait_kernels.clips import fill_padding
from gaitformer.models.backbones.gaitbase import Block, ResidualEncoder
from gaitformer.models.layers import as_maps, clip_conv
from gaitformer.registry import register


@register("architecture", "deepgaitv2")
class DeepGaitV2:
    """Fan et al., 2023: 2D, pseudo-3D or 3D residual blocks, then GaitBase's pooling and head."""

    backbone, temporal, head = "deepgaitv2", "max", "gaitbase"


def over_clips(conv: nn.Module, maps: Tensor, frames: int, lengths: Tensor | None) -> Tensor:
    """A 3D convolution of maps [N T, C, H, W], with zeros for padding. Channels-last maps are not copied."""
    clips = maps.unflatten(0, (-1, frames)).transpose(1, 2)
    return conv(fill_padding(clips, lengths)).transpose(1, 2).flatten(0, 1)


class Block3D(Block):
    """A residual block whose two convolutions are 3x3x3."""

    reach = 2

    def convolution(self, channels: int, width: int, stride: int) -> nn.Module:
        return clip_conv(channels, width, stride=stride)

    def forward(self, maps: Tensor, frames: int = 1, lengths: Tensor | None = None) -> Tensor:
        conv1, norm1, relu, conv2, norm2 = self.branch
        y = relu(norm1(over_clips(conv1, maps, frames, lengths)))
        return F.relu(norm2(over_clips(conv2, y, frames, lengths)) + self.shortcut(maps), inplace=True)


class BlockP3D(Block):
    """Pseudo-3D: between the two convolutions of each frame lies a residual one along time."""

    reach = 1

    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__(channels, width, stride)
        self.time_conv, self.time_norm = clip_conv(width, width, (3, 1, 1)), BatchNorm(width)

    def forward(self, maps: Tensor, frames: int = 1, lengths: Tensor | None = None) -> Tensor:
        conv1, norm1, relu, conv2, norm2 = self.branch
        y = relu(norm1(conv1(maps)))
        y = F.relu(self.time_norm(over_clips(self.time_conv, y, frames, lengths)) + y, inplace=True)
        return F.relu(norm2(conv2(y)) + self.shortcut(maps), inplace=True)


@register("backbone", "deepgaitv2")
class DeepEncoder(ResidualEncoder):
    """GaitBase's backbone, whose blocks after the first stage may also convolve along time.

    Args:
        mode: The kind of those blocks: 2d, p3d (pseudo-3D) or 3d.
    """

    essential = ("mode",)

    def __init__(self, mode: Literal["2d", "p3d", "3d"] = "p3d", **settings: Any) -> None:
        self.mode = mode
        super().__init__(**settings)

    def block_type(self, stage: int) -> type[Block]:
        return {"2d": Block, "p3d": BlockP3D, "3d": Block3D}[self.mode] if stage else Block

    def forward(self, frames: Tensor, lengths: Tensor | None = None) -> Tensor:
        """[N, T, 64, 44] -> [N, T, C, H, W]."""
        maps = self.stem(as_maps(frames))
        for stage in self.stages:
            for block in stage.children():
                maps = block(maps, frames.shape[1], lengths) if getattr(block, "reach", 0) else block(maps)
        return maps.unflatten(0, frames.shape[:2])
