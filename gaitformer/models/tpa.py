"""Temporal Periodic Alignment: AFPE, the trend/seasonal split, and the TAM blocks (section 3.2)."""

import torch
from torch import Tensor, nn

import gait_kernels
from gait_kernels.clips import check_clips
from gait_kernels.decomposition.reference import decompose
from gait_kernels.position_add.reference import add_position
from gaitformer.models.afpe import AFPE
from gaitformer.models.tam import TAMBlock


class TPA(nn.Module):
    """Aggregates each part's frames into `tokens` vectors. All parts share the weights.

    The defaults are the paper's. `fused` chooses the path, and does not change the state dict.
    """

    def __init__(
        self,
        channels: int,
        fused: bool = False,
        *,
        heads: int = 8,
        blocks: int = 6,
        ffn_width: int | None = None,
        tokens: int = 1,
        period: int = 30,
        components: int = 1,
    ) -> None:
        super().__init__()
        if min(blocks, tokens) < 1:
            raise ValueError(f"blocks and tokens must be at least 1, got {blocks} and {tokens}")
        self.channels, self.fused, self.period = channels, fused, period
        self.afpe = AFPE(channels, period, components)
        self.x_token = nn.Parameter(0.02 * torch.randn(tokens, channels))
        self.h_token = nn.Parameter(0.02 * torch.randn(tokens, channels))
        self.blocks = nn.ModuleList(
            TAMBlock(channels, heads, ffn_width or 2 * channels, fused) for _ in range(blocks)
        )

    def forward(
        self, features: Tensor, frame_numbers: Tensor | None = None, lengths: Tensor | None = None
    ) -> Tensor:
        """features [N, P, T, C], frame_numbers [N, T], lengths [N] -> [N, P, K, C].

        Frame numbers never decrease, and default to 0, 1, 2, ... Padding may hold anything.
        """
        check_clips(features, frame_numbers, lengths)
        clips, parts, steps, channels = features.shape
        if channels != self.channels:
            raise ValueError(f"expected features [N, P, T, {self.channels}], got {list(features.shape)}")
        if frame_numbers is None:
            frame_numbers = torch.arange(steps, device=features.device).expand(clips, steps)
        if lengths is not None:
            torch._assert_async(((lengths >= 1) & (lengths <= steps)).all(), "lengths must be from 1 to T")

        add = gait_kernels.add_position if self.fused else add_position
        split = gait_kernels.decompose if self.fused else decompose
        table = self.afpe()  # its dtype is autocast's, if that is on
        full = add(features.to(table.dtype).contiguous(), table, frame_numbers, lengths)  # Eq. 4
        trend, seasonal = split(full, frame_numbers, self.period, lengths)
        trend = pool_time(trend, len(self.x_token), lengths)

        x, h = (token.repeat(clips, parts, 1, 1) for token in (self.x_token, self.h_token))
        for block in self.blocks:
            x, h = block(x, h, full, seasonal, trend, lengths)
        return x


def pool_time(frames: Tensor, stretches: int, lengths: Tensor | None) -> Tensor:
    """Average [N, P, T, C] over equal stretches of each clip's length, as adaptive average pooling does."""
    steps = frames.shape[2]
    length = steps if lengths is None else lengths[:, None, None, None]
    index = torch.arange(stretches, device=frames.device)[:, None]
    first, stop = index * length // stretches, ((index + 1) * length + stretches - 1) // stretches
    step = torch.arange(steps, device=frames.device)
    weights = ((first <= step) & (step < stop)).to(frames.dtype) / (stop - first)
    return weights.expand(*frames.shape[:2], -1, -1) @ frames
