"""GaitFormer (Figure 2), and its spatial encoder (section 3.1)."""

from typing import Literal

import torch
from torch import Tensor, nn

from gait_kernels.backbone.batch_norm.reference import BatchNorm
from gait_kernels.backbone.maps import SLOPE
from gaitformer.config.limits import require
from gaitformer.models.layers import PAPER_STAGES, Widths, as_maps, check_stages
from gaitformer.models.pairs import with_partners
from gaitformer.registry import register


@register("architecture", "gaitformer")
class GaitFormer:
    """The paper's model: convolutions on each frame, TPA, and a classifier for ArcFace."""

    backbone, temporal, head = "gaitformer", "tam", "neck"


@register("backbone", "gaitformer")
class FrameEncoder(nn.Module):
    """Convolution, batch norm and LeakyReLU on each frame. The first convolution is 5x5, the others 3x3.

    Args:
        stages: Widths of the convolutions, with a 2x2 max pool between stages.
        stem_stride: Stride of the first convolution.
        last_kernel: Height and width of the last convolution, if that is not the first.
        motion_gap: Pair each frame with the one this many later, as a second input channel. 0 is no pairs.
    """

    reach = 0

    def __init__(
        self,
        stages: Widths = PAPER_STAGES,
        stem_stride: int = 1,
        last_kernel: Literal[1, 3] = 3,
        motion_gap: int = 0,
    ) -> None:
        super().__init__()
        check_stages(stages, stem_stride)
        require(locals(), "model.", "motion_gap", 0, 1000)
        self.motion_gap, self.stages = motion_gap, nn.Sequential()
        sizes = iter([5, *[3] * (sum(map(len, stages)) - 2), last_kernel])
        channels, stride = 2 if motion_gap else 1, stem_stride
        for number, widths in enumerate(stages, start=1):
            stage = nn.Sequential()
            for width, size in zip(widths, sizes, strict=False):
                conv = nn.Conv2d(channels, width, size, stride, padding=size // 2, bias=False)
                stage.append(nn.Sequential(conv, BatchNorm(width), nn.LeakyReLU(SLOPE, inplace=True)))
                channels, stride = width, 1
            self.stages.append(stage.append(nn.MaxPool2d(2)) if number < len(stages) else stage)

    def forward(self, frames: Tensor) -> Tensor:
        """Consecutive frames [N, T, 64, 44], or pairs [N, T, 2, 64, 44] -> [N, T, C, H, W]."""
        return self.stages(self.as_maps(frames)).unflatten(0, frames.shape[:2])

    def as_maps(self, frames: Tensor) -> Tensor:
        """Return the first convolution's input, channels-last: [N T, 1 or 2, 64, 44]."""
        if not self.motion_gap:
            return as_maps(frames)
        if frames.ndim == 4:
            numbers = torch.arange(frames.shape[1], device=frames.device).expand(frames.shape[:2])
            frames = with_partners(frames, numbers, self.motion_gap)
        return frames.flatten(0, 1).contiguous(memory_format=torch.channels_last)
