"""GaitSet (Chao et al., AAAI 2019), which takes a clip as an unordered set of frames."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gaitformer.models.layers import (
    PAPER_STAGES,
    Bands,
    PlainStage,
    Widths,
    as_maps,
    check_stages,
    later_stages,
)
from gaitformer.registry import register


@register("architecture", "gaitset")
class GaitSet:
    """Chao et al., 2019: the maximum over the frames after each stage, and the triplet loss alone."""

    backbone, temporal, head = "gaitset", "max", "linear"


@register("backbone", "gaitset")
class SetEncoder(nn.Module):
    """Convolutions on each frame, and a second branch on the whole set of frames.

    Args:
        stages: Widths of the convolutions, with a 2x2 max pool between stages.
        stem_stride: Stride of the first convolution.
    """

    reach, max_before_bands = 0, True

    def __init__(self, stages: Widths = PAPER_STAGES, stem_stride: int = 1) -> None:
        super().__init__()
        check_stages(stages, stem_stride, least=2)
        self.widths = stages
        self.stages = nn.ModuleList([PlainStage(1, stages[0], 1, stem_stride), *later_stages(stages)])

    def forward(self, frames: Tensor) -> list[Tensor]:
        """[N, T, 64, 44] -> each stage's maps, [N, T, C, H, W]."""
        maps, levels = as_maps(frames), []
        for number, stage in enumerate(self.stages, start=1):
            maps = F.max_pool2d(stage(maps), 2) if number < len(self.stages) else stage(maps)
            levels.append(maps.unflatten(0, frames.shape[:2]))
        return levels

    def pooling(self, bands: Sequence[int]) -> nn.Module:
        return SetBranch([*later_stages(self.widths), Bands(bands)])


class SetBranch(nn.ModuleList):
    """Each stage's maximum over time joins this branch. Both branches give parts: [N, 2 P, 1, C]."""

    key = "set_stages"

    def forward(self, levels: list[Tensor]) -> Tensor:
        *stages, bands = self
        whole_set = levels[0].flatten(0, 1)
        for number, stage in enumerate(stages, start=1):
            whole_set = F.max_pool2d(stage(whole_set), 2) if number < len(stages) else stage(whole_set)
            whole_set = levels[number].flatten(0, 1) + whole_set
        return torch.cat([bands(levels[-1]), bands(whole_set.unflatten(0, levels[0].shape[:2]))], dim=1)
