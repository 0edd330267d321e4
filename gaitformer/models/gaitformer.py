"""The whole model (Figure 2)."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gait_kernels.clips import check_clips, zero_padding
from gait_kernels.folded import FoldedLayer, encode_folded
from gaitformer.configs.files import load_config
from gaitformer.configs.schema import FRAME_HEIGHT, FRAME_WIDTH, ModelConfig
from gaitformer.models import chunks
from gaitformer.models.backbone import Backbone, as_maps
from gaitformer.models.head import Head
from gaitformer.models.precision import compute_dtype
from gaitformer.models.tpa import TPA, FusedWeights


class InferenceWeights(NamedTuple):
    """What fused inference derives from the parameters, whatever the input."""

    layers: list[FoldedLayer]
    tpa: FusedWeights


class GaitFormer(nn.Module):
    def __init__(self, config: ModelConfig, fused: bool = False) -> None:
        super().__init__()
        self.config, self.fused = config, fused
        self.backbone = Backbone(config.stages, config.stem_stride, config.bands, fused)
        self.tpa = TPA(
            config.channels,
            fused,
            heads=config.heads,
            blocks=config.blocks,
            ffn_width=config.ffn_width,
            tokens=config.tokens,
            period=config.period,
            components=config.components,
        )
        self.head = Head(config.parts, config.channels, config.embedding_dim, config.classes)

    def forward(
        self, frames: Tensor, frame_numbers: Tensor | None = None, lengths: Tensor | None = None,
        *, weights: InferenceWeights | None = None,
    ) -> Tensor:  # fmt: skip
        """frames [N, T, 64, 44] in 0..1, frame_numbers [N, T], lengths [N] -> embeddings [N, P * K, D]."""
        if (
            frames.ndim != 4
            or frames.shape[2:] != (FRAME_HEIGHT, FRAME_WIDTH)
            or not frames.is_floating_point()
        ):
            raise ValueError(
                f"expected floats in 0..1 of shape [N, T, {FRAME_HEIGHT}, {FRAME_WIDTH}], "
                f"got {frames.dtype} {list(frames.shape)}"
            )
        check_clips(frames[:, None, :, 0], frame_numbers, lengths)
        batch_statistics = any(layer.norm.training for layer in self.backbone.layers())
        if lengths is not None:
            if batch_statistics:
                _refuse_padding(lengths, frames.shape[1])
            frames = zero_padding(frames.flatten(2)[:, None], lengths).view(frames.shape)
        if batch_statistics or torch.is_grad_enabled():
            tokens = self.tpa(self.backbone(frames), frame_numbers, lengths)
        else:
            tokens = self._infer(frames, frame_numbers, lengths, weights or self.inference_weights())
        return self.head(tokens).flatten(1, 2)

    @torch.no_grad()
    def inference_weights(self) -> InferenceWeights | None:
        """None on the reference path. They hold for the present parameters, device and autocast."""
        if not self.fused:
            return None
        return InferenceWeights(
            self.backbone.fold(self.config.map_shapes, compute_dtype(self.head.projection)),
            self.tpa.fused_weights(),
        )

    def _infer(
        self,
        frames: Tensor,
        frame_numbers: Tensor | None,
        lengths: Tensor | None,
        weights: InferenceWeights | None,
    ) -> Tensor:
        """Frames are independent in the backbone, and parts in TPA, so both go in chunks of bounded size."""

        def encode(chunk: Tensor) -> Tensor:
            if weights is None:
                return self.backbone(chunk)
            return encode_folded(as_maps(chunk), weights.layers, chunk.shape[1], self.config.bands)

        def aggregate(chunk: Tensor) -> Tensor:
            return self.tpa(chunk, frame_numbers, lengths, weights=weights.tpa if weights else None)

        limit = chunks.limit(frames.device, self.fused)
        features = chunks.over_frames(encode, frames, limit // self.config.largest_map)
        return chunks.over_parts(aggregate, features, limit)


def _refuse_padding(lengths: Tensor, steps: int) -> None:
    message = "padding would enter batch norm's statistics: call model.eval() first"
    if torch.compiler.is_compiling():
        torch._assert_async((lengths >= steps).all(), message)
    elif (lengths < steps).any():
        raise ValueError(message)


def build_model(preset: str | Path, fused: bool = False) -> GaitFormer:
    """A freshly initialised model, classifier included, from a preset's name or a YAML file."""
    return GaitFormer(load_config(preset).model, fused)
