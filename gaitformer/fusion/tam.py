"""The TAM blocks, from their own weights, with both streams in each product and no keys or values.

    u_h = W_k,h^T q_h / sqrt(d)        out_h = W_v,h (softmax(u_h x^T) x) + b_v,h

Whatever is linear in the weights alone is done once, for all blocks: the layer norms' weights and biases move
into the layers after them, 1 / sqrt(d) into the query, and the value's bias into the output's.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import gait_kernels
from gait_kernels.two_streams.reference import Streams
from gaitformer.models.temporal.tam import TAMBlock


class BlockWeights(NamedTuple):
    """One block's weights. Axis 0 is the stream, full then seasonal; for key and value, stream and head.

    A decoder's block has one stream, and no Lateral.
    """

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
    lateral: Any = None  # of the block, not of a stream
    lateral_bias: Any = None


def stack_weights(blocks: Iterable[Any], heads: int, dtype: torch.dtype) -> list[BlockWeights]:
    """From TAMBlocks or a decoder's Streams, to compute in `dtype`. Gradients flow back to them."""
    blocks = list(blocks)
    streams, laterals = blocks, []
    if isinstance(blocks[0], TAMBlock):
        streams = [stream for block in blocks for stream in (block.full_stream, block.seasonal_stream)]
        laterals = [torch.cat([getattr(b.lateral, name) for b in blocks]) for name in ("weight", "bias")]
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
    stacked = (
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
        *laterals,
    )
    by_block = [tensor.to(dtype).chunk(len(blocks)) for tensor in stacked]
    return [BlockWeights(*tensors) for tensors in zip(*by_block, strict=True)]


def _apply(weight: Tensor, bias: Tensor, vector: Tensor) -> Tensor:
    return torch.baddbmm(bias[:, :, None], weight, vector[:, :, None]).squeeze(2)


def run_block(w: BlockWeights, tokens: Tensor, streams: Streams) -> tuple[Tensor, Tensor]:
    """Eq. 5. x and h, stacked as [2, M, C] with M = N P K -> the next x and h, each [M, C]."""
    shape = (2, len(w.key) // 2, *streams.trend.shape)
    h_next, s = _run_streams(w, tokens, lambda u: streams.attend(u.view(shape)))
    lateral = F.linear((streams.trend.reshape(s.shape) + s).to(w.lateral.dtype), w.lateral, w.lateral_bias)
    return (h_next + lateral) / 2, h_next


def run_decoder_block(w: BlockWeights, tokens: Tensor, frames: Tensor, lengths: Tensor | None) -> Tensor:
    """tokens [M, C], frames [N, P, T, C] -> [M, C]."""

    def attend(u: Tensor) -> Tensor:
        queries = u.unflatten(1, (*frames.shape[:2], -1)).movedim(0, 2)  # [N, P, H, K, C]
        mixed = gait_kernels.cross_attend(frames, queries.flatten(2, 3), lengths)
        return mixed.view(queries.shape).movedim(2, 0)

    return _run_streams(w, tokens[None], attend)[0]


def _run_streams(w: BlockWeights, tokens: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
    """S streams' attention and FFN, on tokens [S, M, C]. `attend` takes each head's queries, [S H, M, C].

    Queries and values are held transposed, so that splitting and joining the heads copies nothing.
    """
    _, count, channels = tokens.shape

    def normed(x: Tensor) -> Tensor:
        return F.layer_norm(x, (channels,)).to(w.query.dtype)

    q = torch.baddbmm(w.query_bias, w.query, normed(tokens).mT)  # [S, H d, M]
    u = q.view(*w.key.shape[:2], count).mT @ w.key
    values = w.value @ attend(u).reshape(u.shape).mT  # [S H, d, M]
    tokens = tokens + torch.baddbmm(w.out_bias, values.view(q.shape).mT, w.out.mT)
    hidden = F.gelu(torch.baddbmm(w.up_bias, normed(tokens), w.up.mT))
    return tokens + torch.baddbmm(w.down_bias, hidden, w.down.mT)
