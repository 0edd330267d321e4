"""CSTL (Huang et al., ICCV 2021): each row's features at three scales of time, and at its best frame."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gait_kernels.backbone.batch_norm.reference import BatchNorm
from gait_kernels.backbone.maps import SLOPE
from gait_kernels.clips import fill_padding
from gaitformer.errors import InputError
from gaitformer.models.heads import Head
from gaitformer.models.layers import Widths, as_maps, check_stages, frame_conv
from gaitformer.registry import register


@register("architecture", "cstl")
class CSTL:
    """Huang et al., 2021: context-sensitive temporal learning, with the triplet loss and cross-entropy."""

    backbone, temporal, head = "cstl", "cstl", "cstl"


@register("backbone", "cstl")
class PlainEncoder(nn.Module):
    """3x3 convolutions with LeakyReLU on each frame.

    Args:
        stages: Widths of the convolutions, with a 2x2 max pool between stages.
        stem_stride: Stride of the first convolution.
    """

    reach = 0

    def __init__(self, stages: Widths = ((32, 64), (128, 128)), stem_stride: int = 1) -> None:
        super().__init__()
        check_stages(stages, stem_stride)
        self.layers, channels, stride = nn.Sequential(), 1, stem_stride
        for index, widths in enumerate(stages):
            if index:
                self.layers.append(nn.MaxPool2d(2))
            for width in widths:
                self.layers.extend(
                    [frame_conv(channels, width, 3, stride), nn.LeakyReLU(SLOPE, inplace=True)]
                )
                channels, stride = width, 1

    def forward(self, frames: Tensor) -> Tensor:
        """[N, T, 64, 44] -> [N, T, C, H, W]."""
        return self.layers(as_maps(frames)).unflatten(0, frames.shape[:2])


def _per_part(parts: int, channels: int, width: int, size: int = 1) -> nn.Conv1d:
    return nn.Conv1d(parts * channels, parts * width, size, padding=size // 2, groups=parts, bias=False)


def _gate(parts: int, channels: int, width: int, norm: bool = True) -> nn.Sequential:
    """Build a gate without its last sigmoid, which `_weights` applies."""
    narrow = max(1, channels // 16)
    return nn.Sequential(
        _per_part(parts, channels, narrow),
        nn.BatchNorm1d(parts * narrow) if norm else nn.Identity(),
        nn.LeakyReLU(SLOPE),
        _per_part(parts, narrow, width),
    )


def _apply(layer: nn.Module, x: Tensor) -> Tensor:
    """Apply a 1D layer along time to x [N, P, T, C], with parts and channels as its channels."""
    return layer(x.mT.flatten(1, 2)).unflatten(1, (x.shape[1], -1)).mT


def _weights(gates: Tensor, lengths: Tensor | None) -> Tensor:
    """sigmoid(gates) over its sum along axis 2. As a softmax, that sum cannot underflow."""
    return fill_padding(-F.softplus(-gates), lengths, -torch.inf).softmax(dim=2)


@register("temporal", "cstl")
class ContextSensitive(nn.Module):
    """CSTL's temporal module: gated means at three scales of time, and each part's best frame."""

    key, description = "context", "context-sensitive temporal learning"

    def __init__(self, parts: int, channels: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(_per_part(parts, channels, channels, 3), nn.BatchNorm1d(parts * channels))
            for _ in range(2)
        )
        self.long_gate = _gate(parts, channels, channels)
        self.scale_gate = _gate(parts, 3 * channels, 3 * channels, norm=False)
        self.score, self.reduce = _gate(parts, 3 * channels, 1), _per_part(parts, 3 * channels, channels)

    def forward(self, features: Tensor, lengths: Tensor | None = None) -> Tensor:
        """[N, P, T, C] -> [N, P, 1, 3 C]: the mean of the scales, the scored mean and the best frame."""
        frame = fill_padding(features, lengths)
        near = fill_padding(_apply(self.first, frame), lengths)
        short = near + _apply(self.second, near)
        long = (_weights(_apply(self.long_gate, frame), lengths) * frame).sum(dim=2, keepdim=True)

        sums = torch.cat([frame, frame + short, frame + short + long], dim=3)
        sums, gates = (x.unflatten(3, (3, -1)).flatten(2, 3) for x in (sums, _apply(self.scale_gate, sums)))
        mixed = (_weights(gates, None if lengths is None else 3 * lengths) * sums).sum(dim=2, keepdim=True)

        scales = torch.cat([frame, short, long.expand_as(frame)], dim=3)
        scores = _apply(self.score, scales)
        scored = (_weights(scores, lengths) * _apply(self.reduce, scales)).sum(dim=2, keepdim=True)
        best = fill_padding(scores, lengths, -torch.inf).argmax(dim=2, keepdim=True)
        is_best = best == torch.arange(frame.shape[2], device=frame.device)[:, None]
        return torch.cat(
            [F.leaky_relu(mixed, SLOPE), scored, (is_best * frame).sum(dim=2, keepdim=True)], dim=3
        )


@register("head", "cstl")
class ScoredMeanHead(Head):
    """CSTL's head: a linear map for each part, and one shared classifier of the scored mean."""

    usual_loss = "cross-entropy"

    def __init__(self, parts: int, channels: int, classes: int, embedding_dim: int = 256) -> None:
        super().__init__(parts, channels, embedding_dim)
        if channels % 3:
            raise InputError("it needs the three outputs of model.temporal cstl; try model.head neck")
        self.norm = BatchNorm(parts * channels // 3)
        self.classifier_weight = nn.Parameter(0.02 * torch.randn(classes, channels // 3))

    @property
    def classifier(self) -> Tensor:  # type: ignore[override]
        return self.classifier_weight.expand(len(self.projection), -1, -1)

    def forward(self, tokens: Tensor) -> Tensor:
        """In training, the scored mean follows each embedding, for `class_features`."""
        embeddings = super().forward(tokens)
        return torch.cat([embeddings, tokens.chunk(3, dim=3)[1]], dim=3) if self.training else embeddings

    def class_features(self, embeddings: Tensor) -> Tensor:
        scored = embeddings[..., self.projection.shape[2] :].mean(dim=2)
        if not scored.shape[2]:
            raise ValueError("CSTL's classifier needs what its head returns in training: call model.train()")
        return self.norm(scored.flatten(1)).view(scored.shape)

    def loss_parameters(self) -> list[nn.Parameter]:
        return [self.classifier_weight, *self.norm.parameters()]
