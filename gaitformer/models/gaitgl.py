"""GaitGL (Lin et al., ICCV 2021): 3D convolutions over the whole body, and over its bands."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gait_kernels.clips import fill_padding
from gait_kernels.maps import SLOPE
from gaitformer.config.model import ModelConfig
from gaitformer.models import chunks
from gaitformer.models.base import GaitModel, InferenceWeights, Steps, build_tpa
from gaitformer.models.head import NormedHead
from gaitformer.models.over_time import max_over_time
from gaitformer.models.plain_backbone import xavier
from gaitformer.models.precision import compute_dtype

STRIDE = 3  # frames in a step, after the first stage
_LEAST_CHUNK = 100  # steps; shorter chunks would be mostly overlap


class _Conv3d(nn.Conv3d):
    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu and compute_dtype(self.weight) == torch.bfloat16 and input.shape[2] == 2:
            # For exactly two steps, oneDNN's weight gradient reads memory that it never wrote.
            return super().forward(F.pad(input, (0, 0, 0, 0, 0, 1)))[:, :, :2]
        return super().forward(input)


def _conv(channels: int, width: int, stride: int = 1) -> nn.Conv3d:
    return xavier(_Conv3d(channels, width, 3, (1, stride, stride), padding=1, bias=False))


def _halve(maps: Tensor) -> Tensor:
    """A 2x2 max pool of each step. On a GPU, the 3D pool's backward is not deterministic in every release."""
    return (
        F.max_pool2d(maps.transpose(1, 2).flatten(0, 1), 2).unflatten(0, (-1, maps.shape[2])).transpose(1, 2)
    )


class GlobalLocal(nn.Module):
    """Type A adds its two convolutions. Type B, `stacked`, puts one below the other."""

    def __init__(self, channels: int, width: int, bands: int, stacked: bool) -> None:
        super().__init__()
        self.bands, self.stacked = bands, stacked
        self.whole, self.local = _conv(channels, width), _conv(channels, width)

    def forward(self, maps: Tensor) -> Tensor:
        """[N, C, T, H, W] -> [N, C', T, H or 2 H, W]."""
        cut = maps.unflatten(3, (self.bands, -1)).permute(0, 3, 2, 4, 5, 1).flatten(0, 1)  # channels last
        local = F.leaky_relu_(self.local(cut.movedim(4, 1)), SLOPE).movedim(1, 4)
        local = local.unflatten(0, (-1, self.bands)).transpose(1, 2).flatten(2, 3).movedim(4, 1)
        whole = F.leaky_relu_(self.whole(maps), SLOPE)
        return torch.cat([whole, local], dim=3) if self.stacked else whole + local


class Backbone3d(nn.Module):
    """frames [N, T, H, W], T >= 3 -> maps [N, C, T // 3, rows, W']. Padding is zero before every layer."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.stem, self.stages, channels = nn.ModuleList(), nn.ModuleList(), 1
        for index, width in enumerate(config.stages[0]):
            self.stem.append(_conv(channels, width, 1 if index else config.stem_stride))
            channels = width
        self.merge = xavier(nn.Conv3d(channels, channels, (STRIDE, 1, 1), (STRIDE, 1, 1), bias=False))
        left = sum(map(len, config.stages[1:]))
        for widths, bands in zip(config.stages[1:], config.stage_bands, strict=True):
            self.stages.append(stage := nn.ModuleList())
            for width in widths:
                left -= 1
                stage.append(GlobalLocal(channels, width, bands, stacked=left == 0))
                channels = width

    def forward(self, frames: Tensor, lengths: Tensor | None) -> Tensor:
        maps = frames[..., None].movedim(4, 1)
        for conv in self.stem:
            maps = F.leaky_relu_(conv(fill_padding(maps, lengths)), SLOPE)
        maps = F.leaky_relu_(self.merge(maps), SLOPE)
        steps = None if lengths is None else lengths // STRIDE
        for index, stage in enumerate(self.stages):
            maps = _halve(maps) if index else maps
            for layer in stage.children():
                maps = layer(fill_padding(maps, steps))
        return maps


class GeneralisedMean(nn.Module):
    """mean(x^p)^(1/p) of each band, with one learned p: [N, C, T, H, W] -> [N, P, T, C]."""

    def __init__(self, bands: list[int]) -> None:
        super().__init__()
        self.bands, self.exponent = bands, nn.Parameter(torch.tensor([6.5]))

    def forward(self, maps: Tensor) -> Tensor:
        x, parts = maps.to(self.exponent.dtype).clamp(min=1e-6).flatten(3), []
        for count in self.bands:
            cut = x.unflatten(3, (count, -1))
            peak = cut.amax(dim=4, keepdim=True).detach()  # without it, an empty band's powers underflow
            parts.append(peak[..., 0] * (cut / peak).pow(self.exponent).mean(dim=4).pow(1 / self.exponent))
        return torch.cat(parts, dim=3).transpose(1, 3)


def _tile(frames: Tensor, frame_numbers: Tensor | None, lengths: Tensor | None) -> tuple[Tensor, Tensor, Any]:
    """Repeat a clip of under 3 frames. Each step gets its middle frame's number."""
    clips, count = frames.shape[:2]
    index = torch.arange(max(count, STRIDE), device=frames.device).expand(clips, -1)
    index = index % (torch.full_like(index[:, 0], count) if lengths is None else lengths)[:, None]
    numbers = index if frame_numbers is None else frame_numbers.gather(1, index)
    middles = torch.arange(index.shape[1] // STRIDE, device=frames.device) * STRIDE + 1
    tiled = frames[torch.arange(clips, device=frames.device)[:, None], index]
    return tiled, numbers[:, middles], None if lengths is None else lengths.clamp(min=STRIDE)


class GaitGL(GaitModel):
    head: NormedHead

    def __init__(self, config: ModelConfig, fused: bool = False) -> None:
        super().__init__(config, fused)
        self.backbone, self.pool = Backbone3d(config), GeneralisedMean(config.bands)
        self.tpa = build_tpa(config, fused)
        self.head = NormedHead(config.parts, config.channels, config.embedding_dim, config.classes)

    def norms(self) -> list[Any]:
        return [self.head.norm]

    def chunk_frames(self) -> int:
        """The reference's on both paths: no clip's maps fit a cache, and 3D convolutions are slow on one."""
        return chunks.limit(self.device, False) // self.config.largest_map

    def tokens(
        self, frames: Tensor, frame_numbers: Tensor | None, lengths: Tensor | None, weights: InferenceWeights
    ) -> Tensor:
        def whole(frames: Tensor, frame_numbers: Tensor | None, lengths: Tensor | None) -> Tensor:
            if self.tpa is not None:
                return self.aggregate(self.encode(frames, frame_numbers, lengths), weights)
            frames, _, lengths = _tile(frames, frame_numbers, lengths)
            return self.pool(reduce(torch.maximum, (max_over_time(*x) for x in self._maps(frames, lengths))))

        most = self.chunk_frames() if self.inferring() else None
        return chunks.over_clips(whole, (frames, frame_numbers, lengths), most)

    def encode(
        self, frames: Tensor, frame_numbers: Tensor | None = None, lengths: Tensor | None = None,
        weights: InferenceWeights | None = None,
    ) -> Steps:  # fmt: skip
        frames, numbers, lengths = _tile(frames, frame_numbers, lengths)
        features = torch.cat([self.pool(maps) for maps, _ in self._maps(frames, lengths)], dim=2)
        return Steps(features, numbers, None if lengths is None else lengths // STRIDE)

    def _maps(self, frames: Tensor, lengths: Tensor | None) -> Iterator[tuple[Tensor, Tensor | None]]:
        """The backbone's output and its valid steps. In inference, a stretch of time after another."""
        most = max(self.chunk_frames() // STRIDE, _LEAST_CHUNK) if self.inferring() else None
        reach = sum(map(len, self.config.stages))  # no layer looks further than a step
        for span in chunks.spans(frames.shape[1] // STRIDE, most):
            first, stop = max(0, span.start - reach), span.stop and STRIDE * (span.stop + reach)
            left = None if lengths is None else lengths - STRIDE * first
            maps = self.backbone(frames[:, STRIDE * first : stop], left)
            steps = None if lengths is None else lengths // STRIDE - span.start
            yield maps[:, :, span.start - first : span.stop and span.stop - first], steps
