"""Position encodings: the paper's Adaptive Fourier-transform one (AFPE, Eq. 2 and 3), and sinusoids."""

import torch
from torch import Tensor, nn


def frequencies(period: int, components: int) -> Tensor:
    """Return AFPE's frequencies k = 1, 1 + d, ... docs/model.md says why they differ from the paper's."""
    return 1 + (period // components) * torch.arange(components)


def fourier_bases(period: int, components: int) -> Tensor:
    """Eq. 2: cos and sin of 2 pi k t / period, as [period, 2 * components]."""
    angles = (
        torch.outer(torch.arange(period), frequencies(period, components)) % period * (2 * torch.pi / period)
    )
    return torch.cat([angles.cos(), angles.sin()], dim=1)


class AFPE(nn.Module):
    """Eq. 3: a two-layer MLP turns the bases into a table [period, C], one row per phase of the walk."""

    bases: Tensor

    def __init__(self, channels: int, period: int, components: int) -> None:
        super().__init__()
        if not 1 <= components <= period:
            raise ValueError(f"components must be from 1 to the period ({period}), got {components}")
        self.register_buffer("bases", fourier_bases(period, components), persistent=False)
        self.mlp = nn.Sequential(
            nn.Linear(2 * components, channels), nn.ReLU(), nn.Linear(channels, channels)
        )

    def forward(self) -> Tensor:
        return self.mlp(self.bases)


def sinusoid(frame_numbers: Tensor, channels: int, dtype: torch.dtype) -> Tensor:
    """The usual Transformer's encoding, which has no period (Table 8): [N, T] -> [N, T, C].

    Frame n gets sin(n / 10000^(c / C)) in each even channel c, and its cosine in the next.
    """
    wide = torch.promote_types(dtype, torch.float32)
    channel = torch.arange(channels, device=frame_numbers.device)
    angles = frame_numbers[..., None] * 10000 ** ((channel % 2 - channel).to(wide) / channels)
    return torch.where(channel % 2 == 0, angles.sin(), angles.cos()).to(dtype)
