"""The whole model (Figure 2)."""

from typing import Any

import torch
from torch import Tensor

from gait_kernels.folded import encode_folded
from gaitformer.config.model import ModelConfig
from gaitformer.models.backbone import Backbone, as_maps
from gaitformer.models.base import GaitModel, InferenceWeights, build_tpa
from gaitformer.models.head import Head
from gaitformer.models.precision import compute_dtype


class GaitFormer(GaitModel):
    backbone: Backbone

    def __init__(self, config: ModelConfig, fused: bool = False) -> None:
        super().__init__(config, fused)
        self.backbone = Backbone(config.stages, config.stem_stride, config.bands, fused)
        self.tpa = build_tpa(config, fused)
        self.head = Head(config.parts, config.channels, config.embedding_dim, config.classes)

    def norms(self) -> list[Any]:
        return [layer.norm for layer in self.backbone.layers()]

    @torch.no_grad()
    def inference_weights(self) -> InferenceWeights:
        if not self.fused:
            return InferenceWeights()
        layers = self.backbone.fold(self.config.map_shapes, compute_dtype(self.head.projection))
        return InferenceWeights(layers, super().inference_weights().tpa)

    def encode_frames(self, frames: Tensor, weights: InferenceWeights) -> Tensor:
        if weights.layers is None:
            return self.backbone(frames)
        return encode_folded(as_maps(frames), weights.layers, frames.shape[1], self.config.bands)
