"""What all models share: the checks of their input, the temporal module, and inference in chunks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gait_kernels.clips import check_clips, check_lengths, fill_padding
from gait_kernels.folded import FoldedLayer
from gaitformer.config.model import FRAME_HEIGHT, FRAME_WIDTH, ModelConfig
from gaitformer.models import chunks
from gaitformer.models.head import Projection
from gaitformer.models.over_time import max_over_time
from gaitformer.models.tpa import TPA, FusedWeights


class Steps(NamedTuple):
    """A backbone's output, as TPA takes it."""

    features: Tensor  # [N, P, T, C]
    frame_numbers: Tensor | None
    lengths: Tensor | None


class InferenceWeights(NamedTuple):
    """What fused inference derives from the parameters, whatever the input."""

    layers: list[FoldedLayer] | None = None
    tpa: FusedWeights | None = None


_NOT_DERIVED = InferenceWeights()


def build_tpa(config: ModelConfig, fused: bool) -> TPA | None:
    if not config.has_tpa:
        return None
    return TPA(
        config.channels,
        fused,
        heads=config.heads,
        blocks=config.blocks,
        ffn_width=config.ffn_width,
        tokens=config.tokens,
        period=config.period,
        components=config.components,
        position=config.position_encoding,
        decompose=config.temporal_module == "tam",
    )


class GaitModel(nn.Module):
    """backbone -> temporal module -> head. As it stands here, the backbone takes each frame on its own."""

    backbone: nn.Module
    tpa: TPA | None
    head: Projection

    def __init__(self, config: ModelConfig, fused: bool) -> None:
        super().__init__()
        self.config, self.fused = config, fused

    @property
    def device(self) -> torch.device:
        return self.head.projection.device

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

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
        if lengths is not None:
            if self._learning():
                _refuse_padding(lengths, frames.shape[1])
            check_lengths(lengths, frames.shape[1])
            frames = fill_padding(frames[:, None], lengths)[:, 0]
        weights = (weights or self.inference_weights()) if self.inferring() else _NOT_DERIVED
        return self.head(self.tokens(frames, frame_numbers, lengths, weights)).flatten(1, 2)

    def tokens(
        self, frames: Tensor, frame_numbers: Tensor | None, lengths: Tensor | None, weights: InferenceWeights
    ) -> Tensor:
        """-> [N, P, K, C]. The frames' padding is zero."""
        return self.aggregate(self.encode(frames, frame_numbers, lengths, weights), weights)

    def encode(
        self, frames: Tensor, frame_numbers: Tensor | None = None, lengths: Tensor | None = None,
        weights: InferenceWeights = _NOT_DERIVED,
    ) -> Steps:  # fmt: skip
        """The features of each part at each step of time."""
        if not self.inferring():
            return Steps(self.backbone(frames), frame_numbers, lengths)
        features = chunks.over_frames(lambda x: self.encode_frames(x, weights), frames, self.chunk_frames())
        return Steps(features, frame_numbers, lengths)

    def encode_frames(self, frames: Tensor, weights: InferenceWeights) -> Tensor:
        return self.backbone(frames)

    def aggregate(self, steps: Steps, weights: InferenceWeights) -> Tensor:
        tpa, (features, *timing) = self.tpa, steps
        if tpa is None:
            return max_over_time(features, steps.lengths)
        if not self.inferring():
            return tpa(*steps)
        limit = chunks.limit(features.device, self.fused)
        return chunks.over_parts(lambda x: tpa(x, *timing, weights=weights.tpa), steps.features, limit)

    @torch.no_grad()
    def inference_weights(self) -> InferenceWeights:
        """They hold for the present parameters, device and autocast."""
        return InferenceWeights(tpa=self.tpa.fused_weights() if self.fused and self.tpa is not None else None)

    def inferring(self) -> bool:
        return not (self._learning() or torch.is_grad_enabled())

    def chunk_frames(self) -> int:
        return chunks.limit(self.device, self.fused) // self.config.largest_map

    def norms(self) -> list[Any]:
        """The batch norms that an embedding passes through."""
        return []

    def _learning(self) -> bool:
        norms = self.norms()
        return any(norm.training for norm in norms) if norms else self.training


def _refuse_padding(lengths: Tensor, steps: int) -> None:
    message = "training takes no padding, which would enter batch norm's statistics: call model.eval() first"
    if torch.compiler.is_compiling():
        torch._assert_async((lengths >= steps).all(), message)
    elif (lengths < steps).any():
        raise ValueError(message)
