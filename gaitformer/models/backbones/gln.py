"""GLN, the Gait Lateral Network (Hou et al., ECCV 2020): GaitSet with a feature pyramid over its stages."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gait_kernels.backbone.batch_norm.reference import BatchNorm
from gaitformer.config.limits import require
from gaitformer.models.backbones.gaitset import SetEncoder
from gaitformer.models.heads import Head
from gaitformer.models.layers import SMALL_STAGES, Bands, Widths, as_maps, frame_conv, later_stages
from gaitformer.registry import register


@register("architecture", "gln")
class GLN:
    """Hou et al., 2020: GaitSet's two branches, joined from coarse to fine, and the triplet loss alone."""

    backbone, temporal, head = "gln", "max", "linear"


@register("backbone", "gln")
class LateralEncoder(SetEncoder):
    """GaitSet's stages, each of which gives one level of a feature pyramid.

    Args:
        pyramid_width: Width of the pyramid's maps.
    """

    def __init__(self, stages: Widths = SMALL_STAGES, stem_stride: int = 1, pyramid_width: int = 256) -> None:
        super().__init__(stages, stem_stride)
        require(locals(), "model.", "pyramid_width", 1)
        self.pyramid_width = pyramid_width

    def forward(self, frames: Tensor) -> list[Tensor]:
        """[N, T, 64, 44] -> each stage's maps before their pool, [N, T, C, H, W]."""
        maps, levels = as_maps(frames), []
        for index, stage in enumerate(self.stages):
            maps = stage(F.max_pool2d(maps, 2) if index else maps)
            levels.append(maps.unflatten(0, frames.shape[:2]))
        return levels

    def pooling(self, bands: Sequence[int]) -> nn.Module:
        return Pyramid(self.widths, self.pyramid_width, bands)


class Pyramid(nn.Module):
    """Each stage's maximum over time -> the bands of every level, finest first: [N, P, 1, C]."""

    key = "pyramid"

    def __init__(self, stages: Widths, width: int, bands: Sequence[int]) -> None:
        super().__init__()
        self.set_stages, self.bands = nn.ModuleList(later_stages(stages)), Bands(bands)
        self.lateral = nn.ModuleList(frame_conv(2 * widths[-1], width, 1) for widths in stages)
        self.smooth = nn.ModuleList(frame_conv(width, width) for _ in stages)

    def forward(self, levels: list[Tensor]) -> Tensor:
        maxima = [level.flatten(0, 1) for level in levels]
        sets = maxima[:1]
        for stage, maximum in zip(self.set_stages, maxima[1:], strict=True):
            sets.append(stage(F.max_pool2d(sets[-1], 2)) + maximum)
        sums = [conv(torch.cat(pair, dim=1)) for conv, *pair in zip(self.lateral, maxima, sets, strict=True)]
        for index in reversed(range(len(sums) - 1)):
            sums[index] = sums[index] + F.interpolate(sums[index + 1], sums[index].shape[2:], mode="nearest")
        smoothed = (
            conv(x).unflatten(0, levels[0].shape[:2]) for conv, x in zip(self.smooth, sums, strict=True)
        )
        return torch.cat([self.bands(maps) for maps in smoothed], dim=1)


@register("head", "compact")
class CompactHead(Head):
    """GLN's second phase: one classifier of all parts together, behind dropout. Retrieval does not use it."""

    usual_loss = "cross-entropy"

    def __init__(self, parts: int, channels: int, classes: int, embedding_dim: int = 256) -> None:
        super().__init__(parts, channels, embedding_dim)
        wide = parts * embedding_dim
        self.classifier_input = nn.Sequential(
            BatchNorm(wide),
            nn.Dropout(0.9),
            nn.ReLU(),
            nn.Linear(wide, embedding_dim, bias=False),
            BatchNorm(embedding_dim),
        )
        self.classifier = nn.Parameter(0.02 * torch.randn(1, classes, embedding_dim))

    def class_features(self, embeddings: Tensor) -> Tensor:
        return self.classifier_input(embeddings.mean(dim=2).flatten(1))[:, None]

    def loss_parameters(self) -> list[nn.Parameter]:
        return [self.classifier, *self.classifier_input.parameters()]
