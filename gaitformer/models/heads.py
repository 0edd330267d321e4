"""Heads (section 3.1) map each body part's features to the embedding, and hold the classifier."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gait_kernels.backbone.batch_norm.reference import BatchNorm
from gaitformer.config.limits import require
from gaitformer.registry import register


@register("head", "linear")
class Head(nn.Module):
    """A linear map for each body part, and no classifier: the head of GaitSet and GaitPart.

    Args:
        embedding_dim: Width of each part's embedding.
        xavier_head: Start from OpenGait's much smaller weights, for which its recipes with SGD are tuned.
    """

    usual_loss = "none"  # the classification loss that `loss.classifier: auto` stands for
    classifier: nn.Parameter  # [P, classes, D], in the heads that have one

    def __init__(
        self, parts: int, channels: int, embedding_dim: int = 256, xavier_head: bool = False
    ) -> None:
        super().__init__()
        require(locals(), "model.", "embedding_dim", 1)
        self.projection = nn.Parameter(torch.randn(parts, channels, embedding_dim) * channels**-0.5)
        if xavier_head:
            self._start_small()

    def _start_small(self) -> None:
        """Xavier's rule for a tensor [P, in, out], which PyTorch takes for a convolution's kernel."""
        nn.init.xavier_uniform_(self.projection)
        if hasattr(self, "classifier"):
            nn.init.xavier_uniform_(self.classifier.detach().mT)

    def forward(self, tokens: Tensor) -> Tensor:
        """[N, P, K, C] -> embeddings [N, P, K, D]."""
        return torch.einsum("npkc,pcd->npkd", tokens, self.projection)

    def class_features(self, embeddings: Tensor) -> Tensor:
        """[N, P, K, D] -> [N, P, D], to compare with the classifier."""
        return embeddings.mean(dim=2)

    def loss_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that only a loss uses. No embedding depends on them."""
        return []


@register("head", "neck")
class NeckHead(Head):
    """GaitFormer's head: a linear map for each body part, then a batch norm for the classifier alone."""

    usual_loss = "arcface"

    def __init__(
        self, parts: int, channels: int, classes: int, embedding_dim: int = 256, xavier_head: bool = False
    ) -> None:
        super().__init__(parts, channels, embedding_dim)
        self.norm = BatchNorm(parts * embedding_dim)
        self.classifier = nn.Parameter(0.02 * torch.randn(parts, classes, embedding_dim))
        if xavier_head:
            self._start_small()

    def class_features(self, embeddings: Tensor) -> Tensor:
        pooled = embeddings.mean(dim=2)
        return self.norm(pooled.flatten(1)).view(pooled.shape)

    def loss_parameters(self) -> list[nn.Parameter]:
        return [self.classifier, *self.norm.parameters()]


@register("head", "unit")
class UnitHead(NeckHead):
    """The neck, whose batch norm gives the embedding: each body part at unit length, so all count alike.

    In training mode it returns the linear maps' output, as the neck does, and the triplet loss sees that.
    """

    def forward(self, tokens: Tensor) -> Tensor:
        if self.training:
            return super().forward(tokens)
        # The norm takes away a large offset, which would leave 16-bit rounding errors standing out.
        with torch.autocast(tokens.device.type, enabled=False):
            raw = super().forward(tokens.to(self.projection.dtype))
        norm: Any = self.norm
        shape = (len(self.projection), 1, -1)
        scale = (norm.weight * (norm.running_var + norm.eps).rsqrt()).view(shape)
        normed = (raw - norm.running_mean.view(shape)) * scale + norm.bias.view(shape)
        return F.normalize(normed, dim=3)


@register("head", "shared-norm")
class SharedNormHead(Head):
    """GaitGL's head: a linear map for each body part, then one batch norm, which gives the embedding."""

    usual_loss = "cross-entropy"

    def __init__(
        self, parts: int, channels: int, classes: int, embedding_dim: int = 256, xavier_head: bool = False
    ) -> None:
        super().__init__(parts, channels, embedding_dim)
        self.norm = BatchNorm(embedding_dim)
        self.classifier = nn.Parameter(0.02 * torch.randn(parts, classes, embedding_dim))
        if xavier_head:
            self._start_small()

    def forward(self, tokens: Tensor) -> Tensor:
        return self.norm(super().forward(tokens).movedim(3, 1)).movedim(1, 3)

    def loss_parameters(self) -> list[nn.Parameter]:
        return [self.classifier]
