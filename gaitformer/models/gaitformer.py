"""The whole model (Figure 2)."""

from pathlib import Path

from torch import Tensor, nn

from gait_kernels.clips import check_clips, zero_padding
from gaitformer.configs.files import load_config
from gaitformer.configs.schema import FRAME_HEIGHT, FRAME_WIDTH, ModelConfig
from gaitformer.models.backbone import Backbone, horizontal_pool
from gaitformer.models.head import Head
from gaitformer.models.tpa import TPA


class GaitFormer(nn.Module):
    def __init__(self, config: ModelConfig, fused: bool = False) -> None:
        super().__init__()
        self.config, self.fused = config, fused
        self.backbone = Backbone(config.stages, config.stem_stride)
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
        self, frames: Tensor, frame_numbers: Tensor | None = None, lengths: Tensor | None = None
    ) -> Tensor:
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
        if lengths is not None:
            check_clips(frames[:, None, :, 0], frame_numbers, lengths)
            if self.training and (lengths < frames.shape[1]).any():
                raise ValueError("padding would enter batch norm's statistics: call model.eval() first")
            frames = zero_padding(frames.flatten(2)[:, None], lengths).view(frames.shape)
        return self.head(self.tpa(self.encode(frames), frame_numbers, lengths)).flatten(1, 2)

    def encode(self, frames: Tensor) -> Tensor:
        """frames [N, T, 64, 44] -> features of each part and frame [N, P, T, C]."""
        parts = horizontal_pool(self.backbone(frames.flatten(0, 1)), self.config.bands)
        return parts.unflatten(0, frames.shape[:2]).transpose(1, 2)


def build_model(preset: str | Path, fused: bool = False) -> GaitFormer:
    """A freshly initialised model, classifier included, from a preset's name or a YAML file."""
    return GaitFormer(load_config(preset).model, fused)
