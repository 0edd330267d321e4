"""Multi-head cross-attention from a few tokens to the frames, as the paper writes it."""

import torch.nn.functional as F
from torch import Tensor, nn

from gait_kernels.clips import valid_steps


class CrossAttention(nn.Module):
    """tokens [N, P, K, C], frames [N, P, T, C] with finite padding, lengths [N] -> [N, P, K, C]."""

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
        q, k, v = (
            x.flatten(0, 1).unflatten(-1, (self.heads, -1)).transpose(1, 2)  # [N P, H, K or T, d]
            for x in (self.query(tokens), self.key(frames), self.value(frames))
        )
        mask = None
        if lengths is not None:
            mask = valid_steps(lengths, steps).repeat_interleave(parts, dim=0)[:, None, None]
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        return self.out(mixed.transpose(1, 2).reshape(tokens.shape))
