"""Temporal Periodic Alignment: AFPE, the trend/seasonal split, and the TAM blocks (section 3.2)."""

from typing import Literal

import torch
from torch import Tensor, nn

from gait_kernels.clips import check_clips, check_lengths
from gait_kernels.temporal.decomposition.reference import decompose
from gait_kernels.temporal.position_add.reference import add_position
from gait_kernels.temporal.two_streams.reference import pool_time
from gaitformer.models.layers import compute_dtype
from gaitformer.models.temporal.positions import AFPE, sinusoid
from gaitformer.models.temporal.tam import Stream, TAMBlock
from gaitformer.registry import register

_POSITIONS = {"afpe": "AFPE", "sinusoidal": "sinusoidal positions", "none": "no position encoding"}


class TPA(nn.Module):
    """Aggregates each body part's frames into `tokens` vectors. All parts share the weights.

    Args:
        channels: Width of the features (C).
        heads: Attention heads. They must divide the channels.
        blocks: TAM blocks.
        ffn_width: Hidden width of TAM's feed-forward layers.
        tokens: Tokens for each body part (K).
        period: Frames in one gait cycle.
        components: Fourier components of AFPE (T_d).
        position: The position encoding: afpe, sinusoidal or none.
        decompose: Without it, the blocks are a vanilla decoder's: one stream, on the whole frames.
    """

    key, takes_parts_alone = "tpa", True

    def __init__(
        self,
        channels: int,
        *,
        heads: int | None = None,
        blocks: int = 6,
        ffn_width: int | None = None,
        tokens: int = 1,
        period: int = 30,
        components: int = 1,
        position: str = "afpe",
        decompose: bool = True,
    ) -> None:
        super().__init__()
        if min(channels, blocks, tokens, period, 1 if ffn_width is None else ffn_width) < 1:
            raise ValueError(
                "channels, blocks, tokens, period and ffn_width must be at least 1, "
                f"got {channels}, {blocks}, {tokens}, {period} and {ffn_width}"
            )
        if position not in _POSITIONS:
            raise ValueError(f"position must be one of {', '.join(_POSITIONS)}, got {position!r}")
        self.heads = max(n for n in range(1, 9) if channels % n == 0) if heads is None else heads
        self.channels, self.period = channels, period
        self.position, self.decompose = position, decompose
        self.afpe = AFPE(channels, period, components) if position == "afpe" else None
        self.x_token = nn.Parameter(0.02 * torch.randn(tokens, channels))
        if decompose:
            self.h_token = nn.Parameter(0.02 * torch.randn(tokens, channels))
        block = TAMBlock if decompose else Stream
        self.blocks = nn.ModuleList(
            block(channels, self.heads, ffn_width or 2 * channels) for _ in range(blocks)
        )

    def forward(
        self, features: Tensor, frame_numbers: Tensor | None = None, lengths: Tensor | None = None
    ) -> Tensor:
        """Aggregate over time.

        Args:
            features: [N, P, T, C], for N clips of P body parts and T frames.
            frame_numbers: [N, T] integers that never decrease. By default 0, 1, 2, ...
            lengths: [N], the frames before each clip's padding, which may hold anything.

        Returns:
            [N, P, K, C].
        """
        frame_numbers = self.checked_numbers(features, frame_numbers, lengths)
        full = self.add_positions(features, frame_numbers, lengths)
        x = self.x_token.repeat(*features.shape[:2], 1, 1)
        if not self.decompose:
            for block in self.blocks:
                x = block(x, full, lengths)
            return x
        trend, seasonal = decompose(full, frame_numbers, self.period, lengths)
        trend, h = pool_time(trend, len(self.x_token), lengths), self.h_token.repeat(*x.shape[:2], 1, 1)
        for block in self.blocks:
            x, h = block(x, h, full, seasonal, trend, lengths)
        return x

    def checked_numbers(
        self, features: Tensor, frame_numbers: Tensor | None, lengths: Tensor | None
    ) -> Tensor:
        """Check the arguments of `forward`, and give the frame numbers or their default."""
        check_clips(features, frame_numbers, lengths)
        clips, _, steps, channels = features.shape
        if channels != self.channels:
            raise ValueError(f"expected features [N, P, T, {self.channels}], got {list(features.shape)}")
        if lengths is not None:
            check_lengths(lengths, steps)
        if frame_numbers is None:
            return torch.arange(steps, device=features.device).expand(clips, steps)
        return frame_numbers

    def add_positions(self, features: Tensor, frame_numbers: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Add the position encoding to the features (Eq. 4). Padding becomes 0."""
        table = self.table()
        return add_position(self.before_table(features, frame_numbers, table), table, frame_numbers, lengths)

    def table(self) -> Tensor:
        """Return AFPE's table [period, C], in autocast's dtype if that is on. It is 0 without AFPE."""
        if self.afpe is None:
            return self.x_token.new_zeros(self.period, self.channels, dtype=compute_dtype(self.x_token))
        return self.afpe()

    def before_table(self, features: Tensor, frame_numbers: Tensor, table: Tensor) -> Tensor:
        """The features as the table is added to them: in its dtype, and with the sinusoids if chosen."""
        if self.position == "sinusoidal":
            features = features + sinusoid(frame_numbers, self.channels, features.dtype)[:, None]
        return features.to(table.dtype).contiguous()

    @property
    def description(self) -> str:
        return f"{'TAM' if self.decompose else 'a vanilla decoder'} and {_POSITIONS[self.position]}"


@register("temporal", "tam")
class PaperTPA(TPA):
    """The paper's TPA: positions, a trend and a seasonal part, and blocks of two attention streams.

    Args:
        position: The position encoding. auto is afpe with tam, and none with decoder.
    """

    two_streams, essential = True, ("tokens", "position")

    def __init__(
        self,
        channels: int,
        period: int,
        heads: int = 8,
        blocks: int = 6,
        ffn_width: int = 512,
        tokens: int = 1,
        components: int = 1,
        position: Literal["auto", "afpe", "sinusoidal", "none"] = "auto",
    ) -> None:
        usual = "afpe" if self.two_streams else "none"
        sizes = {"heads": heads, "blocks": blocks, "ffn_width": ffn_width, "tokens": tokens}
        super().__init__(
            channels,
            **sizes,
            period=period,
            components=components,
            position=usual if position == "auto" else position,
            decompose=self.two_streams,
        )


@register("temporal", "decoder")
class Decoder(PaperTPA):
    """A vanilla Transformer decoder, for the ablations: one stream, and no trend."""

    two_streams = False
