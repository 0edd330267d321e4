"""One block of the Temporal Aggregation Module (Eq. 5), and its cross-attention."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gait_kernels.clips import known_true, valid_steps

MAX_SDPA_BATCH = 2**15  # on a GPU, SDPA puts its batch on a grid axis that stops at 65,535


class CrossAttention(nn.Module):
    """Multi-head attention from a few tokens to the frames, as the paper writes it.

    tokens [N, P, K, C], frames [N, P, T, C] with finite padding, lengths [N] -> [N, P, K, C].
    """

    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        if heads < 1 or channels % heads:
            raise ValueError(f"heads ({heads}) must divide the channel count ({channels})")
        self.heads = heads
        self.query = nn.Linear(channels, channels)
        self.key = nn.Linear(channels, channels, bias=False)  # a bias would cancel in the softmax
        self.value = nn.Linear(channels, channels)
        self.out = nn.Linear(channels, channels)

    def forward(self, tokens: Tensor, frames: Tensor, lengths: Tensor | None) -> Tensor:
        _, parts, steps, _ = frames.shape
        q, k, v = map(self._split_heads, (self.query(tokens), self.key(frames), self.value(frames)))
        mask = None
        if lengths is not None:
            mask = valid_steps(lengths, steps).repeat_interleave(parts, dim=0)[:, None, None]
        mixed = self.attend(q, k, v, mask)
        return self.out(mixed.transpose(1, 2).reshape(tokens.shape))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """Return softmax(q k^T / sqrt(d)) v, for queries [B, H, K, d] and keys and values [B, H, T, d]."""
        if not known_true(q.shape[0] > MAX_SDPA_BATCH):
            return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        groups = [x.split(MAX_SDPA_BATCH) for x in (q, k, v, mask) if x is not None]
        return torch.cat([F.scaled_dot_product_attention(*group) for group in zip(*groups, strict=True)])

    def weights(self, tokens: Tensor, frames: Tensor) -> Tensor:
        """Return the attention weights [N, P, H, K, T] that `forward` gives the frames of unpadded clips."""
        q, k = self._split_heads(self.query(tokens)), self._split_heads(self.key(frames))
        return (q @ k.mT * q.shape[-1] ** -0.5).softmax(dim=-1).unflatten(0, frames.shape[:2])

    def _split_heads(self, x: Tensor) -> Tensor:
        """[N, P, L, C] -> [N P, H, L, d]."""
        return x.flatten(0, 1).unflatten(-1, (self.heads, -1)).transpose(1, 2)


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
