"""Importing this teaches `torch.utils.flop_counter` the operators. It is apart because that imports triton.

The counts are those of the references' matrix products, so that both paths count the same.
"""

import math
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

_OPS = torch.ops.gait_kernels


@register_flop_formula([_OPS.decomposition, _OPS.decomposition_backward])
def _decomposition(frames: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(frames) * frames[2]


@register_flop_formula(_OPS.cross_attention)
def _cross_attention(frames: torch.Size, queries: torch.Size, *_: Any, **__: Any) -> int:
    return 4 * math.prod(frames) * queries[2]


@register_flop_formula(_OPS.cross_attention_backward)
def _cross_attention_backward(grad: torch.Size, frames: torch.Size, *_: Any, **__: Any) -> int:
    return 8 * math.prod(frames) * grad[2]


@register_flop_formula(_OPS.streams_prepare)
def _streams_prepare(frames: torch.Size, *others: Any, **_: Any) -> int:
    clips, _parts, steps, _channels = frames
    return 2 * (math.prod(frames) + clips * steps**2) * others[4]


@register_flop_formula(_OPS.streams_prepare_backward)
def _streams_prepare_backward(
    d_trend: torch.Size, windows: torch.Size, _: Any, factors: list[torch.Size], **__: Any
) -> int:
    grads_and_queries = factors[1::3] + factors[2::3]
    return 2 * windows[2] * sum(map(math.prod, [d_trend, *grads_and_queries]))


def _two_products_and_detrending(queries: torch.Size, steps: int) -> int:
    return 4 * math.prod(queries) * steps + 2 * math.prod(queries[:-1]) * steps**2


@register_flop_formula(_OPS.streams_attend)
def _streams_attend(centred: torch.Size, *others: Any, **_: Any) -> int:
    return _two_products_and_detrending(others[3], centred[2])


@register_flop_formula(_OPS.streams_attend_backward)
def _streams_attend_backward(grad: torch.Size, centred: torch.Size, *_: Any, **__: Any) -> int:
    return _two_products_and_detrending(grad, centred[2])


@register_flop_formula(_OPS.norm_activation)
def _norm_activation(*inputs: Any, out_shape: torch.Size, **_: Any) -> int:
    conv = inputs[6]
    return 0 if conv is None else 2 * math.prod(out_shape[:3]) * math.prod(conv)


@register_flop_formula(_OPS.norm_activation_backward)
def _norm_activation_backward(grad: torch.Size, *others: Any, **_: Any) -> int:
    conv = others[4]
    return 0 if conv is None else 4 * math.prod(grad[:3]) * math.prod(conv)
