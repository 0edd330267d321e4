"""GaitPart (Fan et al., CVPR 2020): focal convolutions, then each part's motion over a few frames."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from gaitformer.models.layers import PAPER_STAGES, PlainStage, Widths, as_maps, check_stages, later_stages
from gaitformer.registry import register


@register("architecture", "gaitpart")
class GaitPart:
    """Fan et al., 2020: focal convolutions, micro-motion capture, and the triplet loss alone."""

    backbone, temporal, head = "gaitpart", "micro-motion", "linear"


@register("backbone", "gaitpart")
class FocalEncoder(nn.Module):
    """Convolutions on each frame that, after the first stage, see one horizontal band at a time.

    Args:
        stages: Widths of the convolutions, with a 2x2 max pool between stages.
        stem_stride: Stride of the first convolution.
        local_bands: The number of bands in each stage after the first.
    """

    reach, essential = 0, ("local_bands",)

    def __init__(
        self, stages: Widths = PAPER_STAGES, stem_stride: int = 1, local_bands: Sequence[int] = ()
    ) -> None:
        super().__init__()
        check_stages(stages, stem_stride)
        first = PlainStage(1, stages[0], 1, stem_stride)
        self.stages = nn.ModuleList([first, *later_stages(stages, local_bands)])

    def forward(self, frames: Tensor) -> Tensor:
        """[N, T, 64, 44] -> [N, T, C, H, W]."""
        maps = as_maps(frames)
        for index, stage in enumerate(self.stages):
            maps = stage(F.max_pool2d(maps, 2) if index else maps)
        return maps.unflatten(0, frames.shape[:2])
