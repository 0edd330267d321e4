"""GaitSet (Chao et al., AAAI 2019), which takes a clip as an unordered set of frames."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gait_kernels.maps import to_maps, to_pixels
from gaitformer.config.model import ModelConfig
from gaitformer.models import chunks
from gaitformer.models.backbone import as_maps
from gaitformer.models.base import GaitModel, InferenceWeights
from gaitformer.models.head import Projection
from gaitformer.models.over_time import max_over_time
from gaitformer.models.plain_backbone import PlainBackbone, later_stages


class GaitSet(GaitModel):
    backbone: PlainBackbone

    def __init__(self, config: ModelConfig, fused: bool = False) -> None:
        super().__init__(config, fused)
        self.backbone, self.tpa = PlainBackbone(config, fused), None
        self.set_stages = nn.ModuleList(later_stages(config))
        self.head = Projection(config.parts, config.channels, config.embedding_dim)

    def tokens(
        self, frames: Tensor, frame_numbers: Tensor | None, lengths: Tensor | None, weights: InferenceWeights
    ) -> Tensor:
        """Each stage's maximum over the frames joins a second branch. Both give parts: [N, 2 P, 1, C]."""
        most = self.chunk_frames() if self.inferring() else None
        return chunks.over_clips(partial(self._both_branches, most), (frames, lengths), most)

    def _both_branches(self, most: int | None, frames: Tensor, lengths: Tensor | None) -> Tensor:
        peaks: list[Tensor] = []
        for span in chunks.spans(frames.shape[1], most):
            own = self._peaks(frames[:, span], None if lengths is None else lengths - span.start)
            peaks = list(map(torch.maximum, peaks, own)) if peaks else own
        whole_set = peaks[0]
        for index, stage in enumerate(self.set_stages, start=1):
            whole_set = stage(whole_set)
            whole_set = peaks[index] + (F.max_pool2d(whole_set, 2) if index < len(peaks) - 1 else whole_set)
        return torch.cat([self.backbone.pool(peaks[-1], 1), self.backbone.pool(whole_set, 1)], dim=1)

    def _peaks(self, frames: Tensor, lengths: Tensor | None) -> list[Tensor]:
        """[N, T, H, W] -> each stage's maximum over time, [N, C, H', W']."""
        maps, peaks = as_maps(frames), []
        for index in range(len(self.backbone.stages)):
            maps = self.backbone.run_stage(index, maps)
            pixels = to_pixels(maps).unflatten(0, frames.shape[:2])[:, None]
            peaks.append(to_maps(max_over_time(pixels, lengths)[:, 0, 0]))
        return peaks
