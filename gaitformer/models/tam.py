"""One block of the Temporal Aggregation Module (Eq. 5)."""

from torch import Tensor, nn

from gaitformer.models.attention import CrossAttention


class Stream(nn.Module):
    """FFN(MHCA(tokens, frames)), each pre-norm and residual. The frames are never normalised."""

    def __init__(self, channels: int, heads: int, ffn_width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(channels)
        self.attention = CrossAttention(channels, heads)
        self.ffn_norm = nn.LayerNorm(channels)
        self.ffn = nn.Sequential(nn.Linear(channels, ffn_width), nn.GELU(), nn.Linear(ffn_width, channels))

    def forward(self, tokens: Tensor, frames: Tensor, lengths: Tensor | None) -> Tensor:
        tokens = tokens + self.attention(self.attention_norm(tokens), frames, lengths)
        return tokens + self.ffn(self.ffn_norm(tokens))


class TAMBlock(nn.Module):
    def __init__(self, channels: int, heads: int, ffn_width: int) -> None:
        super().__init__()
        self.full_stream = Stream(channels, heads, ffn_width)
        self.seasonal_stream = Stream(channels, heads, ffn_width)
        self.lateral = nn.Linear(channels, channels)

    def forward(
        self, x: Tensor, h: Tensor, full: Tensor, seasonal: Tensor, trend: Tensor, lengths: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Eq. 5. Tokens x and h and the pooled trend are [N, P, K, C]; full and seasonal are [N, P, T, C]."""
        h_next = self.full_stream(x, full, lengths)
        s = self.seasonal_stream(h, seasonal, lengths)
        x_next = (h_next + self.lateral(trend + s)) / 2
        return x_next, h_next
