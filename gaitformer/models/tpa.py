"""Temporal Periodic Alignment: AFPE, the trend/seasonal split, and the TAM blocks (section 3.2)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

import gait_kernels
from gait_kernels.clips import check_clips
from gait_kernels.decomposition.reference import decompose
from gait_kernels.position_add.reference import add_position
from gait_kernels.two_streams.reference import pool_time
from gaitformer.models.afpe import AFPE
from gaitformer.models.fused_tam import BlockWeights, run_block, stack_weights
from gaitformer.models.tam import TAMBlock


class FusedWeights(NamedTuple):
    """What the fused path derives from the parameters, whatever the input."""

    table: Tensor
    blocks: list[BlockWeights]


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
        self.channels, self.fused, self.heads, self.period = channels, fused, heads, period
        self.afpe = AFPE(channels, period, components)
        self.x_token = nn.Parameter(0.02 * torch.randn(tokens, channels))
        self.h_token = nn.Parameter(0.02 * torch.randn(tokens, channels))
        self.blocks = nn.ModuleList(
            TAMBlock(channels, heads, ffn_width or 2 * channels) for _ in range(blocks)
        )

    def forward(
        self, features: Tensor, frame_numbers: Tensor | None = None, lengths: Tensor | None = None,
        *, weights: FusedWeights | None = None,
    ) -> Tensor:  # fmt: skip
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
        if self.fused:
            return self._fused(features, frame_numbers, lengths, weights or self.fused_weights())

        table = self.afpe()  # its dtype is autocast's, if that is on
        full = add_position(features.to(table.dtype).contiguous(), table, frame_numbers, lengths)  # Eq. 4
        trend, seasonal = decompose(full, frame_numbers, self.period, lengths)
        trend = pool_time(trend, len(self.x_token), lengths)

        x, h = (token.repeat(clips, parts, 1, 1) for token in (self.x_token, self.h_token))
        for block in self.blocks:
            x, h = block(x, h, full, seasonal, trend, lengths)
        return x

    def fused_weights(self) -> FusedWeights:
        table = self.afpe()
        with torch.autocast(table.device.type, enabled=False):
            return FusedWeights(table, stack_weights(self.blocks, self.heads, table.dtype))

    def _fused(
        self, features: Tensor, frame_numbers: Tensor, lengths: Tensor | None, weights: FusedWeights
    ) -> Tensor:
        sizes = {"heads": self.heads, "tokens": len(self.x_token), "blocks": len(self.blocks)}
        features = features.to(weights.table.dtype).contiguous()
        streams = gait_kernels.open_streams(features, weights.table, frame_numbers, lengths, **sizes)
        x, h = (token.expand_as(streams.trend).flatten(0, 2) for token in (self.x_token, self.h_token))
        with torch.autocast(features.device.type, enabled=False):
            for block in weights.blocks:
                x, h = run_block(block, torch.stack([x, h]), streams)
        return x.view(streams.trend.shape)
