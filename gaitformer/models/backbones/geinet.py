"""GEINet (Shiraga et al., ICB 2016): a small network on the gait energy image, the mean silhouette."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gaitformer.config.limits import require
from gaitformer.models.layers import Steps, mean_over_time
from gaitformer.models.temporal.maximum import Maximum
from gaitformer.registry import register

_IMAGE, _LAST_MAPS = (128, 88), (45, 28, 18)


@register("architecture", "geinet")
class GEINet:
    """Shiraga et al., 2016: two convolutions on the mean silhouette, and a softmax classifier."""

    backbone, temporal, head = "geinet", "single-step", "geinet"


class ResponseNorm(nn.Module):
    """nn.LocalResponseNorm(5), by a 2D pool. On a GPU, the backward of its 3D pool is not deterministic."""

    def forward(self, maps: Tensor) -> Tensor:
        energy = F.avg_pool2d(maps.square().flatten(2)[:, None], (5, 1), 1, (2, 0))
        return maps / (1 + 1e-4 * energy.view(maps.shape)) ** 0.75


@register("backbone", "geinet")
class EnergyEncoder(nn.Module):
    """Two convolutions and a linear map of the mean silhouette at 128 x 88. The body is not cut into bands.

    Args:
        embedding_dim: Width of the embedding.
    """

    def __init__(self, embedding_dim: int = 1024) -> None:
        super().__init__()
        require(locals(), "model.", "embedding_dim", 1)
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 18, 7), nn.ReLU(), nn.MaxPool2d(2), ResponseNorm()),
            *(nn.Conv2d(18, 45, 5), nn.ReLU(), nn.MaxPool2d(3, 2), ResponseNorm()),
            *(nn.Flatten(), nn.Linear(torch.Size(_LAST_MAPS).numel(), embedding_dim)),
        )

    def forward(self, frames: Tensor, frame_numbers: Tensor, lengths: Tensor | None = None) -> Steps:
        """[N, T, 64, 44] -> the features of one part at one step, [N, 1, 1, D]."""
        image = F.interpolate(mean_over_time(frames[:, None], lengths)[:, 0], _IMAGE, mode="bilinear")
        return Steps(self.layers(image)[:, None, None], frame_numbers[:, :1], None)


@register("temporal", "single-step")
class SingleStep(Maximum):
    """Passes on the features of a backbone that has pooled time itself."""

    description = "time pooled in the backbone"


@register("head", "geinet")
class DropoutHead(nn.Module):
    """GEINet's head: the features are the embedding, and the classifier sees them after ReLU and dropout."""

    usual_loss = "cross-entropy"

    def __init__(self, parts: int, channels: int, classes: int) -> None:
        super().__init__()
        self.dropout = nn.Dropout(0.5)
        self.classifier = nn.Parameter(0.02 * torch.randn(parts, classes, channels + 1))  # with the biases

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens

    def class_features(self, embeddings: Tensor) -> Tensor:
        return F.pad(self.dropout(embeddings.mean(dim=2).relu()), (0, 1), value=1.0)

    def loss_parameters(self) -> list[nn.Parameter]:
        return [self.classifier]
