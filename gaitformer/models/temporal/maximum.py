"""The simplest temporal module, which most gait models use."""

from torch import Tensor, nn

from gaitformer.models.layers import max_over_time
from gaitformer.registry import register


@register("temporal", "max")
class Maximum(nn.Module):
    """Each feature's maximum over time."""

    description = "the maximum over time"

    def forward(self, features: Tensor, lengths: Tensor | None = None) -> Tensor:
        return max_over_time(features, lengths)
