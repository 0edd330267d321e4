"""The TAM blocks of tam.py, from the same weights, with both streams in each product and no keys or values.

    u_h = W_k,h^T q_h / sqrt(d)        out_h = W_v,h (softmax(u_h x^T) x) + b_v,h

Whatever is linear in the weights alone is done once, for all blocks: the layer norms' weights and biases move
into the layers after them, 1 / sqrt(d) into the query, and the value's bias into the output's.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gait_kernels.two_streams.reference import Streams


class BlockWeights(NamedTuple):
    """One block's weights. Axis 0 is the stream, full then seasonal; for key and value, stream and head."""

    query: Tensor
    query_bias: Tensor
    key: Tensor  # [2 H, d, C]
    value: Tensor
    out: Tensor
    out_bias: Tensor
    up: Tensor
    up_bias: Tensor
    down: Tensor
    down_bias: Tensor
    lateral: Tensor  # of the block, not of a stream
    lateral_bias: Tensor


def stack_weights(blocks: Iterable[Any], heads: int, dtype: torch.dtype) -> list[BlockWeights]:
    """From TAMBlocks, to compute in `dtype`. Gradients flow back to their parameters."""
    blocks = list(blocks)
    streams = [stream for block in blocks for stream in (block.full_stream, block.seasonal_stream)]
    wide = torch.promote_types(dtype, torch.float32)

    def stack(layer: Callable[[Any], Any], name: str) -> Tensor:
        return torch.stack([getattr(layer(stream), name) for stream in streams]).to(wide)

    def after_norm(layer: Callable[[Any], Any], norm: Callable[[Any], Any]) -> tuple[Tensor, Tensor]:
        weight = stack(layer, "weight")
        return weight * stack(norm, "weight")[:, None], _apply(
            weight, stack(layer, "bias"), stack(norm, "bias")
        )

    query, query_bias = after_norm(lambda s: s.attention.query, lambda s: s.attention_norm)
    up, up_bias = after_norm(lambda s: s.ffn[0], lambda s: s.ffn_norm)
    out = stack(lambda s: s.attention.out, "weight")
    out_bias = _apply(
        out, stack(lambda s: s.attention.out, "bias"), stack(lambda s: s.attention.value, "bias")
    )
    width = out.shape[2] // heads
    stacked = BlockWeights(
        query * width**-0.5,
        query_bias[:, :, None] * width**-0.5,
        stack(lambda s: s.attention.key, "weight").view(-1, width, out.shape[2]),
        stack(lambda s: s.attention.value, "weight").view(-1, width, out.shape[2]),
        out,
        out_bias[:, None],
        up,
        up_bias[:, None],
        stack(lambda s: s.ffn[2], "weight"),
        stack(lambda s: s.ffn[2], "bias")[:, None],
        torch.cat([block.lateral.weight for block in blocks]),
        torch.cat([block.lateral.bias for block in blocks]),
    )
    by_block = [tensor.to(dtype).chunk(len(blocks)) for tensor in stacked]
    return [BlockWeights(*tensors) for tensors in zip(*by_block, strict=True)]


def _apply(weight: Tensor, bias: Tensor, vector: Tensor) -> Tensor:
    return torch.baddbmm(bias[:, :, None], weight, vector[:, :, None]).squeeze(2)


def run_block(w: BlockWeights, tokens: Tensor, streams: Streams) -> tuple[Tensor, Tensor]:
    """Eq. 5. x and h, stacked as [2, M, C] with M = N P K -> the next x and h, each [M, C].

    Queries and values are held transposed, so that splitting and joining the heads copies nothing.
    """
    _, count, channels = tokens.shape
    heads, width = len(w.key) // 2, w.key.shape[1]

    def normed(x: Tensor) -> Tensor:
        return F.layer_norm(x, (channels,)).to(w.query.dtype)

    q = torch.baddbmm(w.query_bias, w.query, normed(tokens).mT)  # [2, H d, M]
    u = q.view(2 * heads, width, count).mT @ w.key  # [2 H, M, C]
    mixed = streams.attend(u.view(2, heads, *streams.trend.shape))
    values = w.value @ mixed.reshape(u.shape).mT  # [2 H, d, M]
    tokens = tokens + torch.baddbmm(w.out_bias, values.view(q.shape).mT, w.out.mT)
    hidden = F.gelu(torch.baddbmm(w.up_bias, normed(tokens), w.up.mT))
    h_next, s = tokens + torch.baddbmm(w.down_bias, hidden, w.down.mT)

    lateral = F.linear((streams.trend.reshape(s.shape) + s).to(w.lateral.dtype), w.lateral, w.lateral_bias)
    return (h_next + lateral) / 2, h_next
