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
