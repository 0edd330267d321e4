"""MetaGait (Dou et al., ECCV 2022) as released: GaitGL, with a gate on its last maps that each clip sets."""

from typing import Any

import torch
from torch import Tensor, nn

from gait_kernels.backbone.maps import SLOPE
from gaitformer.errors import InputError
from gaitformer.models.backbones.gaitgl import GlobalLocalEncoder
from gaitformer.models.layers import Steps, mean_over_time
from gaitformer.registry import register


@register("architecture", "metagait")
class MetaGait:
    """Dou et al., 2022: GaitGL, whose channels are gated before the maximum over time."""

    backbone, temporal, head = "metagait", "max", "shared-norm"


class MetaGate(nn.Module):
    """Each channel's mean [N, C] -> its factor [N, C]: a gate on all channels, plus three on neighbours."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        if channels % 2:
            raise InputError(f"the last width in model.stages must be even, got {channels}")
        first, second = (nn.Linear(channels, channels, bias=False) for _ in range(2))
        self.whole = nn.Sequential(first, nn.LeakyReLU(SLOPE), second, nn.Sigmoid())
        self.local = nn.ModuleList(nn.Conv1d(1, 1, size, padding=size // 2, bias=False) for size in (1, 5, 3))
        self.mixing = nn.Parameter(torch.randn(3, channels) * channels**-0.5)
        self.scales = nn.Sequential(
            nn.Linear(channels, 16), nn.Linear(16, 6), nn.Sigmoid()
        )  # of its half-rows

    def forward(self, mean: Tensor) -> Tensor:
        mixing = (self.mixing.view(6, -1) * self.scales(mean)[..., None]).reshape(-1, *self.mixing.shape)
        local = torch.cat([conv(mean[:, None]) for conv in self.local], dim=1).sigmoid()
        return self.whole(mean) + ((mixing @ mean[..., None]) * local).sum(dim=1)


@register("backbone", "metagait")
class GatedEncoder(GlobalLocalEncoder):
    """GaitGL's backbone, with each channel of its output scaled by a gate on the whole clip's mean."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.gate, self.reach = MetaGate(self.channels), None

    def forward(self, frames: Tensor, frame_numbers: Tensor, lengths: Tensor | None = None) -> Steps:
        maps, numbers, steps = super().forward(frames, frame_numbers, lengths)
        factors = self.gate(mean_over_time(maps.mean(dim=(3, 4))[:, None], steps)[:, 0, 0])
        return Steps(maps * factors.to(maps.dtype)[:, None, :, None, None], numbers, steps)
