"""GaitPart's temporal module: each body part's motion over a few frames."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gait_kernels.backbone.maps import SLOPE
from gait_kernels.clips import fill_padding
from gaitformer.models.layers import max_over_time
from gaitformer.registry import register


class MotionBranch(nn.Module):
    """(moving average + moving max) x a gate, on [N, P C, T]. Each part is a group with its own weights."""

    def __init__(
        self, parts: int, channels: int, window: int, second_kernel: int, bias: bool, slope: float
    ) -> None:
        super().__init__()
        self.window, wide, narrow = window, parts * channels, parts * max(1, channels // 4)
        self.slope = slope
        self.squeeze = nn.Conv1d(wide, narrow, 3, padding=1, groups=parts, bias=bias)
        self.expand = nn.Conv1d(
            narrow, wide, second_kernel, padding=second_kernel // 2, groups=parts, bias=bias
        )

    def forward(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        """A clip's padding acts as each layer's own does: 0, and never a maximum."""
        zeroed, lowest = fill_padding(x, lengths), fill_padding(x, lengths, torch.finfo(x.dtype).min)
        # In 2D, since the 1D pools export for one T only.
        window, half = (1, self.window), self.window // 2
        # On a GPU, avg_pool2d's own padding can give wrong gradients (pytorch/pytorch#188344).
        mean = F.avg_pool2d(F.pad(zeroed, (half, half))[:, :, None], window, 1)
        peak = F.max_pool2d(lowest[:, :, None], window, 1, (0, half))
        template = fill_padding((mean + peak)[:, :, 0], lengths)
        hidden = fill_padding(F.leaky_relu(self.squeeze(zeroed), self.slope), lengths)
        return template * self.expand(hidden).sigmoid()


@register("temporal", "micro-motion")
class MicroMotion(nn.Module):
    """GaitPart's gated moving averages and maxima over 3 and 5 frames, then the maximum over time."""

    key, description = "motion", "micro-motion capture"
    bias, slope = False, SLOPE

    def __init__(self, parts: int, channels: int) -> None:
        super().__init__()
        self.short = MotionBranch(
            parts, channels, window=3, second_kernel=1, bias=self.bias, slope=self.slope
        )
        self.long = MotionBranch(parts, channels, window=5, second_kernel=3, bias=self.bias, slope=self.slope)

    def forward(self, features: Tensor, lengths: Tensor | None = None) -> Tensor:
        x = features.mT.flatten(1, 2)
        peaks = max_over_time(self.short(x, lengths) + self.long(x, lengths), lengths)
        return peaks.unflatten(1, (features.shape[1], -1)).mT


@register("temporal", "biased-micro-motion")
class BiasedMicroMotion(MicroMotion):
    """Micro-motion capture as 3DLocal has it: its gates have biases, and ReLU."""

    bias, slope = True, 0.0
