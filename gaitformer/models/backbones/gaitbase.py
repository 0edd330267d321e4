"""GaitBase (Fan et al., CVPR 2023): a small residual network on each frame."""

from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from gait_kernels.backbone.batch_norm.reference import BatchNorm
from gaitformer.errors import InputError
from gaitformer.models.heads import NeckHead
from gaitformer.models.layers import Widths, as_maps, check_stages, frame_conv
from gaitformer.registry import register

RESIDUAL_STAGES = ((64,), (128,), (256,), (512,))


@register("architecture", "gaitbase")
class GaitBase:
    """Fan et al., 2023: residual blocks on each frame, the maximum over time, and a cosine classifier."""

    backbone, temporal, head = "gaitbase", "max", "gaitbase"


class Block(nn.Module):
    """ReLU(branch + shortcut), on the maps of all frames: [F, C, H, W] -> [F, C', H / stride, W / stride]."""

    reach = 0  # frames to either side that a result depends on

    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            self.convolution(channels, width, stride),
            BatchNorm(width),
            nn.ReLU(inplace=True),
            self.convolution(width, width, 1),
            BatchNorm(width),
        )
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1 or channels != width:
            self.shortcut = nn.Sequential(frame_conv(channels, width, 1, stride), BatchNorm(width))

    def convolution(self, channels: int, width: int, stride: int) -> nn.Module:
        return frame_conv(channels, width, 3, stride)

    def forward(self, maps: Tensor) -> Tensor:
        return F.relu(self.branch(maps) + self.shortcut(maps), inplace=True)


@register("backbone", "gaitbase")
class ResidualEncoder(nn.Module):
    """A 3x3 convolution, then stages of residual blocks, on each frame.

    Args:
        stages: Widths of the blocks in each stage. The first convolution has the first block's width.
        strides: Stride of each stage's first block. Any further stage has 1.
        stem_stride: Stride of the first convolution.
        stem_pool: Add a 3x3 max pool of stride 2 after the first convolution.
    """

    max_before_bands = True

    def __init__(
        self,
        stages: Widths = RESIDUAL_STAGES,
        strides: Sequence[int] = (1, 2, 2, 1),
        stem_stride: int = 1,
        stem_pool: bool = False,
    ) -> None:
        super().__init__()
        check_stages(stages, stem_stride)
        if min(strides, default=1) < 1:
            raise InputError(f"model.strides must each be at least 1, got {list(strides)}")
        channels = stages[0][0]
        self.stem = nn.Sequential(
            frame_conv(1, channels, 3, stem_stride), BatchNorm(channels), nn.ReLU(inplace=True)
        )
        if stem_pool:
            self.stem.append(nn.MaxPool2d(3, stride=2, padding=1))
        self.stages, self.reach = nn.Sequential(), 0
        for index, (widths, stride) in enumerate(zip(stages, chain(strides, repeat(1)), strict=False)):
            self.stages.append(stage := nn.Sequential())
            for width in widths:
                stage.append(block := self.block_type(index)(channels, width, stride))
                channels, stride, self.reach = width, 1, self.reach + block.reach

    def block_type(self, stage: int) -> type[Block]:
        return Block

    def forward(self, frames: Tensor) -> Tensor:
        """[N, T, 64, 44] -> [N, T, C, H, W]."""
        return self.stages(self.stem(as_maps(frames))).unflatten(0, frames.shape[:2])


@register("head", "gaitbase")
class XavierNeckHead(NeckHead):
    """GaitBase's head: `neck`, with the small initial weights that its recipe for SGD needs."""

    def __init__(self, xavier_head: bool = True, **settings: Any) -> None:
        super().__init__(xavier_head=xavier_head, **settings)
