"""The head (section 3.1): maps to the metric space and to the classes, with separate weights per part."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gait_kernels.batch_norm.reference import BatchNorm


class Head(nn.Module):
    def __init__(self, parts: int, channels: int, embedding_dim: int, classes: int) -> None:
        super().__init__()
        self.projection = nn.Parameter(torch.randn(parts, channels, embedding_dim) * channels**-0.5)
        self.norm = BatchNorm(parts * embedding_dim)
        self.classifier = nn.Parameter(0.02 * torch.randn(parts, classes, embedding_dim))

    def forward(self, tokens: Tensor) -> Tensor:
        """[N, P, K, C] -> embeddings [N, P, K, D]."""
        return torch.einsum("npkc,pcd->npkd", tokens, self.projection)

    def directions(self, embeddings: Tensor) -> Tensor:
        """[N, P, K, D] -> unit vectors [N, P, D], to compare with `classifier` [P, classes, D]."""
        pooled = embeddings.mean(dim=2)
        return F.normalize(self.norm(pooled.flatten(1)).view(pooled.shape), dim=2)
