"""The steps between a TAM block's matrix products in Triton, on tokens [S, M, C].

A program owns a few whole rows of one stream, and each kernel reads and writes its tensors once. The layer
norms have no weight or bias, so their backward needs only their output and each row's 1 / std.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.language import tensor as Block

from gait_kernels.backend import without_autocast
from gait_kernels.settings import setting
from gait_kernels.temporal.tokens import reference
from gait_kernels.tiles import ceil_div, load_rows, load_vector, locate, power_of_two, run, store_rows

_EPS = constexpr(reference.EPS)


@triton.jit
def _locate_rows(count: Block, TILE_R: constexpr, TILE_C: constexpr) -> tuple[Block, Block, Block, Block]:
    """This program's stream, its rows in that stream, which of those exist, and the columns."""
    stream, tile, _ = locate(tl.cdiv(count, TILE_R), 1)
    r = tile * TILE_R + tl.arange(0, TILE_R)
    return stream, r, r < count, tl.arange(0, TILE_C)


@triton.jit
def _load_biased(
    values: Block, bias: Block, stream: Block, count: Block, r: Block, c: Block, C: constexpr
) -> Block:
    return load_rows(values, stream * count + r, r < count, c, C).to(tl.float32) + load_vector(
        bias, stream, c, C
    )


@triton.jit
def _load_sum(
    update: Block, bias: Block, tokens: Block, stream: Block, count: Block, r: Block, c: Block, C: constexpr
) -> Block:
    residual = load_rows(tokens, stream * count + r, r < count, c, C).to(tl.float32)
    return residual + _load_biased(update, bias, stream, count, r, c, C)


@triton.jit(do_not_specialize=["count"])
def _lateral_input(
    update: Block,
    bias: Block,
    tokens: Block,
    trend: Block,
    out: Block,
    count: Block,
    C: constexpr,
    TILE_R: constexpr,
    TILE_C: constexpr,
) -> None:
    stream, r, inside, c = _locate_rows(count, TILE_R, TILE_C)
    s = _load_sum(update, bias, tokens, stream, count, r, c, C)
    store_rows(out, r, inside, c, C, s + load_rows(trend, r, inside, c, C).to(tl.float32))


@triton.jit(do_not_specialize=["count"])
def _add_norm(
    update: Block,
    bias: Block,
    tokens: Block,
    lateral: Block,
    lateral_bias: Block,
    total: Block,
    normed: Block,
    inverse_stds: Block,
    count: Block,
    C: constexpr,
    TILE_R: constexpr,
    TILE_C: constexpr,
) -> None:
    """Add and normalise rows. With `lateral`, one stream h gives two: (h + lateral) / 2, and h."""
    stream, r, inside, c = _locate_rows(count, TILE_R, TILE_C)
    if lateral is None:
        x = _load_sum(update, bias, tokens, stream, count, r, c, C)
    else:
        x = _load_sum(update, bias, tokens, 0, count, r, c, C)
        if stream == 0:
            x = (x + _load_biased(lateral, lateral_bias, 0, count, r, c, C)) * 0.5
    centred = tl.where((c < C)[None, :], x - tl.sum(x, axis=1)[:, None] / C, 0.0)
    inverse_std = tl.rsqrt(tl.sum(centred * centred, axis=1) / C + _EPS)
    rows = stream * count + r
    store_rows(total, rows, inside, c, C, x)
    store_rows(normed, rows, inside, c, C, centred * inverse_std[:, None])
    tl.store(inverse_stds + rows, inverse_std, mask=inside)


@triton.jit
def _total_gradient(
    d_total: Block,
    d_normed: Block,
    normed: Block,
    inverse_stds: Block,
    rows: Block,
    inside: Block,
    c: Block,
    C: constexpr,
) -> Block:
    """The gradient of the tokens: their own, and that through their layer norm if anything read it."""
    d = load_rows(d_total, rows, inside, c, C).to(tl.float32)
    if d_normed is not None:
        g = load_rows(d_normed, rows, inside, c, C).to(tl.float32)
        y = load_rows(normed, rows, inside, c, C).to(tl.float32)
        g -= (tl.sum(g, axis=1)[:, None] + y * tl.sum(g * y, axis=1)[:, None]) / C
        d += g * tl.load(inverse_stds + rows, mask=inside, other=0.0)[:, None]
    return d


@triton.jit(do_not_specialize=["count"])
def _add_norm_backward(
    d_update: Block,
    d_tokens: Block,
    d_lateral: Block,
    d_total: Block,
    d_normed: Block,
    normed: Block,
    inverse_stds: Block,
    count: Block,
    C: constexpr,
    TILE_R: constexpr,
    TILE_C: constexpr,
) -> None:
    stream, r, inside, c = _locate_rows(count, TILE_R, TILE_C)
    rows = stream * count + r
    d = _total_gradient(d_total, d_normed, normed, inverse_stds, rows, inside, c, C)
    if d_lateral is not None:
        store_rows(d_lateral, rows, inside, c, C, d * 0.5)
        d = d * 0.5 + _total_gradient(d_total, d_normed, normed, inverse_stds, rows + count, inside, c, C)
    store_rows(d_tokens, rows, inside, c, C, d)
    store_rows(d_update, rows, inside, c, C, d)


@triton.jit(do_not_specialize=["count"])
def _bias_gelu(
    hidden: Block,
    bias: Block,
    grad: Block,
    out: Block,
    count: Block,
    C: constexpr,
    TILE_R: constexpr,
    TILE_C: constexpr,
) -> None:
    """Writes GELU's output, or its input's gradient if `grad` is given."""
    stream, r, inside, c = _locate_rows(count, TILE_R, TILE_C)
    x = _load_biased(hidden, bias, stream, count, r, c, C)
    below = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)  # the normal distribution's share below x
    if grad is None:
        result = x * below
    else:
        density = tl.exp(-0.5 * x * x) * 0.3989422804014327
        result = load_rows(grad, stream * count + r, inside, c, C).to(tl.float32) * (below + x * density)
    store_rows(out, stream * count + r, inside, c, C, result)


def _run(kernel: triton.JITFunction, streams: int, first: Tensor, *others: Any) -> None:
    count, channels = first.shape[-2:]
    tile = power_of_two(channels)
    rows = max(1, setting("tokens", first).tile // tile)
    run(kernel, "tokens", streams * ceil_div(count, rows), first, *others, count, channels, rows, tile)


def add_norm(
    update: Tensor,
    bias: Tensor,
    tokens: Tensor,
    lateral: Tensor | None = None,
    lateral_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    shape = (update.shape[0] if lateral is None else 2, *update.shape[1:])
    outputs = (
        tokens.new_empty(shape),
        update.new_empty(shape),
        update.new_empty(shape[:2], dtype=torch.float32),
    )
    _run(_add_norm, shape[0], update, bias, tokens, lateral, lateral_bias, *outputs)
    return outputs


def add_norm_backward(
    normed: Tensor, inverse_stds: Tensor, d_total: Tensor, d_normed: Tensor | None
) -> tuple[Tensor, Tensor]:
    d_update, d_tokens = torch.empty_like(normed), torch.empty_like(d_total)
    _run(_add_norm_backward, len(normed), d_update, d_tokens, None, d_total, d_normed, normed, inverse_stds)
    return d_update, d_tokens


def merge(
    update: Tensor, bias: Tensor, tokens: Tensor, trend: Tensor, lateral: Tensor, lateral_bias: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The results of `add_norm`, and the lateral layer's input."""
    seasonal = torch.empty_like(trend)
    _run(_lateral_input, 1, update[1], bias[1], tokens[1], trend, seasonal)
    with without_autocast(update):
        mixed = F.linear(seasonal, lateral)
    return *add_norm(update[:1], bias, tokens[:1], mixed, lateral_bias), seasonal


def merge_backward(
    normed: Tensor,
    inverse_stds: Tensor,
    d_total: Tensor,
    d_normed: Tensor | None,
    seasonal: Tensor,
    lateral: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    d_outputs, d_tokens = normed.new_empty(3, *normed.shape[1:]), torch.empty_like(d_total)
    d_h, d_s, d_mixed = d_outputs
    _run(_add_norm_backward, 1, d_h, d_tokens[0], d_mixed, d_total, d_normed, normed, inverse_stds)
    with without_autocast(normed):
        d_tokens[1].copy_(torch.mm(d_mixed, lateral, out=d_s))
        return d_outputs, d_tokens, d_mixed.T.mm(seasonal)


def bias_gelu(hidden: Tensor, bias: Tensor, grad: Tensor | None = None) -> Tensor:
    out = torch.empty_like(hidden)
    _run(_bias_gelu, len(hidden), hidden, bias, grad, out)
    return out
