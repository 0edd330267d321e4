"""TPA's fused `forward`. TAM's blocks take both streams in each product, and form no keys or values.

    u_h = W_k,h^T q_h / sqrt(d)        out_h = W_v,h (softmax(u_h x^T) x) + b_v,h

Whatever is linear in the weights alone is done once, for all blocks: the layer norms' weights and biases move
into the layers after them, 1 / sqrt(d) into the key, and the value's bias into the output's.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gait_kernels
from gait_kernels.temporal.tokens.op import product
from gait_kernels.temporal.tokens.reference import layer_norm
from gait_kernels.temporal.two_streams.reference import Streams
from gaitformer.fusion.layers import remembered
from gaitformer.models.layers import compute_dtype
from gaitformer.models.temporal.tam import TAMBlock
from gaitformer.models.temporal.tpa import TPA


def forward(
    tpa: TPA, features: Tensor, frame_numbers: Tensor | None = None, lengths: Tensor | None = None
) -> Tensor:
    def derive() -> Any:
        table = tpa.table()
        with torch.autocast(table.device.type, enabled=False):
            return table, stack_weights(tpa.blocks, tpa.heads, table.dtype)

    frame_numbers = tpa.checked_numbers(features, frame_numbers, lengths)
    table, blocks = remembered(tpa, (compute_dtype(tpa.x_token), features.device), derive)
    features = tpa.before_table(features, frame_numbers, table)
    clips = (features, table, frame_numbers, lengths)
    with torch.autocast(features.device.type, enabled=False):
        if tpa.decompose:
            tokens = len(tpa.x_token)
            streams = gait_kernels.open_streams(*clips, heads=tpa.heads, tokens=tokens, blocks=len(blocks))
            x = run_blocks(blocks, torch.stack([tpa.x_token, tpa.h_token]), streams)
        else:
            x = run_decoder_blocks(blocks, tpa.x_token, gait_kernels.add_position(*clips), lengths)
    return x.view(*features.shape[:2], *tpa.x_token.shape)


class BlockWeights(NamedTuple):
    """One block's weights. Axis 0 is the stream, full then seasonal; for key and value, stream and head.

    A decoder's block has one stream, and no Lateral.
    """

    out_bias: Tensor
    up_bias: Tensor
    down_bias: Tensor
    query: Tensor
    query_bias: Tensor
    key: Tensor  # [2 H, d, C]
    value: Tensor
    out: Tensor
    up: Tensor
    down: Tensor
    lateral: Any = None  # of the block, not of a stream
    lateral_bias: Any = None


def stack_weights(blocks: Iterable[Any], heads: int, dtype: torch.dtype) -> list[BlockWeights]:
    """Stack the weights of TAM's or a decoder's blocks, in `dtype`. Gradients flow back to them."""
    blocks = list(blocks)
    streams, laterals = blocks, []
    if isinstance(blocks[0], TAMBlock):
        streams = [stream for block in blocks for stream in (block.full_stream, block.seasonal_stream)]
        laterals = [torch.cat([getattr(b.lateral, name) for b in blocks]) for name in ("weight", "bias")]
    wide = torch.promote_types(dtype, torch.float32)

    def stack(path: str) -> Tensor:
        *children, name = path.split(".")
        layers = streams
        for child in children:
            layers = [layer._modules[child] for layer in layers]  # five times as quick as getattr
        return torch.stack([getattr(layer, name) for layer in layers]).to(wide)

    def after_norm(layer: str, norm: str) -> tuple[Tensor, Tensor]:
        weight = stack(f"{layer}.weight")
        return weight * stack(f"{norm}.weight")[:, None], _apply(
            weight, stack(f"{layer}.bias"), stack(f"{norm}.bias")
        )

    query, query_bias = after_norm("attention.query", "attention_norm")
    up, up_bias = after_norm("ffn.0", "ffn_norm")
    out = stack("attention.out.weight")
    out_bias = _apply(out, stack("attention.out.bias"), stack("attention.value.bias"))
    width = out.shape[2] // heads
    key, value = (stack(f"attention.{x}.weight").view(-1, width, out.shape[2]) for x in ("key", "value"))
    stacked = (
        query,
        query_bias[:, :, None],
        key * width**-0.5,
        value,
        out,
        up,
        stack("ffn.2.weight"),
        *laterals[:1],
    )
    biases = out_bias, up_bias, stack("ffn.2.bias")  # the kernels add these in fp32
    by_block = [
        tensor.chunk(len(blocks)) for tensor in (*biases, *(x.to(dtype) for x in stacked), *laterals[1:])
    ]
    return [BlockWeights(*tensors) for tensors in zip(*by_block, strict=True)]


def _apply(weight: Tensor, bias: Tensor, vector: Tensor) -> Tensor:
    return torch.baddbmm(bias[:, :, None], weight, vector[:, :, None]).squeeze(2)


def run_blocks(blocks: list[BlockWeights], first: Tensor, streams: Streams) -> Tensor:
    """Eq. 5 for every block. The learned tokens x and h, stacked as [2, K, C] -> the last x, [N P K, C]."""
    clips, parts, *size = streams.trend.shape
    trend, shape = streams.trend.flatten(0, 2), (2, len(blocks[0].key) // 2, clips, parts, *size)
    tokens, normed = first[:, None].expand(-1, clips * parts, -1, -1).flatten(1, 2), None
    for w in blocks:
        if normed is None:  # every clip's part starts with the same tokens, so they are projected once
            queries = _queries(w, layer_norm(first, w.query.dtype)) @ w.key
            mixed = streams.attend(queries.view(*shape[:2], 1, 1, *size).expand(shape))
        else:
            mixed = streams.attend(_queries(w, normed), w.key)
        tokens, update = _after_attention(w, tokens, mixed)
        tokens, normed = gait_kernels.merge_streams(
            update, w.down_bias, tokens, trend, w.lateral, w.lateral_bias
        )
    return tokens[0]


def run_decoder_blocks(
    blocks: list[BlockWeights], first: Tensor, frames: Tensor, lengths: Tensor | None
) -> Tensor:
    """The learned tokens [K, C] and frames [N, P, T, C] -> [N P K, C]."""
    tokens = first.expand(*frames.shape[:2], -1, -1).flatten(0, 2)[None]
    normed = layer_norm(tokens, blocks[0].query.dtype)
    for w in blocks:
        queries = (
            product(_queries(w, normed), w.key).unflatten(1, (*frames.shape[:2], len(first))).movedim(0, 2)
        )
        mixed = gait_kernels.cross_attend(frames, queries.flatten(2, 3), lengths)  # [N, P, H K, C]
        tokens, update = _after_attention(w, tokens, mixed.view(queries.shape).movedim(2, 0))
        tokens, normed = gait_kernels.add_norm(update, w.down_bias, tokens)
    return tokens[0]


# Queries and values are held transposed, so that splitting and joining the heads copies nothing.


def _queries(w: BlockWeights, normed: Tensor) -> Tensor:
    """S streams' tokens after their layer norm, [S, M, C] -> each head's queries, [S H, M, d]."""
    return product(w.query, normed.mT, w.query_bias).view(*w.key.shape[:2], normed.shape[1]).mT


def _after_attention(w: BlockWeights, tokens: Tensor, mixed: Tensor) -> tuple[Tensor, Tensor]:
    """Return the tokens after attention and the FFN's output without its bias, from the heads' outputs."""
    streams, count, channels = tokens.shape
    values = product(w.value, mixed.reshape(w.value.shape[0], count, channels).mT).view(
        streams, channels, count
    )
    tokens, normed = gait_kernels.add_norm(product(values.mT, w.out.mT), w.out_bias, tokens)
    return tokens, gait_kernels.bias_gelu(normed.bmm(w.up.mT), w.up_bias).bmm(w.down.mT)
