"""GaitGL (Lin et al., ICCV 2021): 3D convolutions over the whole body, and over its bands."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gait_kernels.backbone.maps import SLOPE
from gait_kernels.clips import fill_padding
from gaitformer.models.layers import (
    PAPER_STAGES,
    Steps,
    Widths,
    bands_of_stages,
    check_bands,
    check_stages,
    clip_conv,
    xavier,
)
from gaitformer.registry import register


@register("architecture", "gaitgl")
class GaitGL:
    """Lin et al., 2021: global and local 3D convolutions, the maximum over time, and cross-entropy."""

    backbone, temporal, head = "gaitgl", "max", "shared-norm"


def _halve(maps: Tensor) -> Tensor:
    """A 2x2 max pool of each step. On a GPU, the 3D pool's backward is not deterministic in every release."""
    return (
        F.max_pool2d(maps.transpose(1, 2).flatten(0, 1), 2).unflatten(0, (-1, maps.shape[2])).transpose(1, 2)
    )


class GlobalLocal(nn.Module):
    """A global and a local convolution. Type A adds them; type B, `stacked`, joins them along the height."""

    def __init__(self, channels: int, width: int, bands: int, stacked: bool) -> None:
        super().__init__()
        self.bands, self.stacked = bands, stacked
        self.whole, self.local = clip_conv(channels, width), clip_conv(channels, width)

    def forward(self, maps: Tensor) -> Tensor:
        """[N, C, T, H, W] -> [N, C', T, H or 2 H, W]."""
        check_bands("local_bands", [self.bands], maps.shape[3])
        cut = maps.unflatten(3, (self.bands, -1)).permute(0, 3, 2, 4, 5, 1).flatten(0, 1)  # channels last
        local = F.leaky_relu_(self.local(cut.movedim(4, 1)), SLOPE).movedim(1, 4)
        local = local.unflatten(0, (-1, self.bands)).transpose(1, 2).flatten(2, 3).movedim(4, 1)
        whole = F.leaky_relu_(self.whole(maps), SLOPE)
        return torch.cat([whole, local], dim=3) if self.stacked else whole + local


@register("backbone", "gaitgl")
class GlobalLocalEncoder(nn.Module):
    """3D convolutions that merge three frames into a step, then global and local ones side by side.

    Args:
        stages: Widths of the convolutions. Frames merge after the first stage, and pools follow the others.
        stem_stride: Stride of the first convolution.
        local_bands: The bands of the local convolutions in each stage after the first.
        repeat_whole: Repeat a clip of 2 frames to 4, as OpenGait does, and not to 3.
    """

    time_stride, max_before_bands, essential = 3, True, ("local_bands",)

    def __init__(
        self,
        stages: Widths = PAPER_STAGES,
        stem_stride: int = 1,
        local_bands: Sequence[int] = (),
        repeat_whole: bool = False,
    ) -> None:
        super().__init__()
        check_stages(stages, stem_stride, least=2)
        self.reach: int | None = sum(map(len, stages))  # no layer looks further than a step
        self.repeat_whole = repeat_whole
        self.stem, self.stages, channels = nn.ModuleList(), nn.ModuleList(), 1
        for index, width in enumerate(stages[0]):
            self.stem.append(clip_conv(channels, width, stride=1 if index else stem_stride))
            channels = width
        merged = (self.time_stride, 1, 1)
        self.merge = xavier(nn.Conv3d(channels, channels, merged, merged, bias=False))
        left = sum(map(len, stages[1:]))
        for widths, bands in zip(stages[1:], bands_of_stages(local_bands, stages), strict=True):
            self.stages.append(stage := nn.ModuleList())
            for width in widths:
                left -= 1
                stage.append(GlobalLocal(channels, width, bands, stacked=left == 0))
                channels = width
        self.channels = channels

    def forward(self, frames: Tensor, frame_numbers: Tensor, lengths: Tensor | None = None) -> Steps:
        """[N, T, 64, 44] -> maps [N, T // 3, C, H, W]. Padding is zero before every layer."""
        frames, middle_numbers, tiled = self._tile(frames, frame_numbers, lengths)
        maps = frames[..., None].movedim(4, 1)
        for conv in self.stem:
            maps = F.leaky_relu_(conv(fill_padding(maps, tiled)), SLOPE)
        maps = F.leaky_relu_(self.merge(maps), SLOPE)
        steps = None if lengths is None else lengths.clamp(min=self.time_stride) // self.time_stride
        for index, stage in enumerate(self.stages):
            maps = _halve(maps) if index else maps
            for layer in stage.children():
                maps = layer(fill_padding(maps, steps))
        return Steps(maps.transpose(1, 2), middle_numbers, steps)

    def _tile(self, frames: Tensor, frame_numbers: Tensor, lengths: Tensor | None) -> Steps:
        """Repeat a clip of under 3 frames. Each step gets its middle frame's number."""
        (clips, count), stride = frames.shape[:2], self.time_stride
        index = torch.arange(max(count, stride + self.repeat_whole), device=frames.device).expand(clips, -1)
        own = torch.full_like(index[:, 0], count) if lengths is None else lengths
        index = index % own[:, None]
        middles = torch.arange(index.shape[1] // stride, device=frames.device) * stride + 1
        tiled = frames[torch.arange(clips, device=frames.device)[:, None], index]
        numbers = frame_numbers.gather(1, index)[:, middles]
        if self.repeat_whole:
            return Steps(tiled, numbers, own * ((stride + own - 1) // own))
        return Steps(tiled, numbers, None if lengths is None else lengths.clamp(min=stride))

    def pooling(self, bands: Sequence[int]) -> nn.Module:
        return GeneralisedMean(bands)


class GeneralisedMean(nn.Module):
    """mean(x^p)^(1/p) of each band, with one learned p: [N, T, C, H, W] -> [N, P, T, C]."""

    def __init__(self, bands: Sequence[int]) -> None:
        super().__init__()
        self.bands, self.exponent = bands, nn.Parameter(torch.tensor([6.5]))

    def forward(self, maps: Tensor) -> Tensor:
        check_bands("bands", self.bands, maps.shape[3])
        x, parts = maps.transpose(1, 2).to(self.exponent.dtype).clamp(min=1e-6).flatten(3), []
        for count in self.bands:
            cut = x.unflatten(3, (count, -1))
            peak = cut.amax(dim=4, keepdim=True).detach()  # without it, an empty band's powers underflow
            parts.append(peak[..., 0] * (cut / peak).pow(self.exponent).mean(dim=4).pow(1 / self.exponent))
        return torch.cat(parts, dim=3).transpose(1, 3)
