"""Multi-head cross-attention from a few tokens to the frames, in two forms that share their weights."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gait_kernels import cross_attend
from gait_kernels.clips import valid_steps


class CrossAttention(nn.Module):
    """tokens [N, P, K, C], frames [N, P, T, C] with finite padding, lengths [N] -> [N, P, K, C]."""

    def __init__(self, channels: int, heads: int, fused: bool) -> None:
        super().__init__()
        if heads < 1 or channels % heads:
            raise ValueError(f"heads ({heads}) must divide the channel count ({channels})")
        self.heads, self.fused = heads, fused
        self.query = nn.Linear(channels, channels)
        self.key = nn.Linear(channels, channels, bias=False)  # a bias would cancel in the softmax
        self.value = nn.Linear(channels, channels)
        self.out = nn.Linear(channels, channels)

    def forward(self, tokens: Tensor, frames: Tensor, lengths: Tensor | None) -> Tensor:
        attend = self._without_keys if self.fused else self._with_keys
        return self.out(attend(self.query(tokens), frames, lengths))

    def _with_keys(self, queries: Tensor, frames: Tensor, lengths: Tensor | None) -> Tensor:
        """As the paper writes it: project every frame to a key and a value."""
        _, parts, steps, _ = frames.shape
        q, k, v = (
            x.flatten(0, 1).unflatten(-1, (self.heads, -1)).transpose(1, 2)  # [N P, H, K or T, d]
            for x in (queries, self.key(frames), self.value(frames))
        )
        mask = None
        if lengths is not None:
            mask = valid_steps(lengths, steps).repeat_interleave(parts, dim=0)[:, None, None]
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2).reshape(queries.shape)

    def _without_keys(self, queries: Tensor, frames: Tensor, lengths: Tensor | None) -> Tensor:
        """The same function, with both projections moved to the token side.

        u_h = W_k,h^T q_h / sqrt(d);  out_h = W_v,h (softmax(u_h x^T) x) + b_v,h
        """
        w_key, w_value = (layer.weight.unflatten(0, (self.heads, -1)) for layer in (self.key, self.value))
        q = queries.unflatten(-1, (self.heads, -1)) * w_key.shape[1] ** -0.5
        u = torch.einsum("npkhd,hdc->npkhc", q, w_key)
        mixed = cross_attend(frames, u.flatten(2, 3).contiguous(), lengths).view(u.shape)
        values = torch.einsum("npkhc,hdc->npkhd", mixed, w_value).flatten(3)
        return values + self.value.bias.to(values.dtype)
