"""Importing this teaches `torch.utils.flop_counter` the operators. It is apart because that imports triton.

The counts are those of the references' matrix products, so that both paths count the same. Only ArcFace
counts a little more, since it pads its classes.
"""

import math
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from gait_kernels.cpu.packed import has_onednn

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


def _convolution(output: torch.Size | None, weight: torch.Size | None) -> int:
    """Count the FLOPs of a convolution that gives pixels [F, ..., O], or 0 if there is none."""
    return 0 if output is None or weight is None else 2 * math.prod(output[:-1]) * math.prod(weight)


@register_flop_formula(_OPS.norm_activation)
def _norm_activation(*inputs: Any, out_shape: tuple[torch.Size, ...], **_: Any) -> int:
    return _convolution(out_shape[1], inputs[-2])


@register_flop_formula(_OPS.norm_activation_backward)
def _norm_activation_backward(*inputs: Any, **_: Any) -> int:
    return 2 * _convolution(inputs[-3], inputs[-2])


@register_flop_formula(_OPS.narrow_convolution)
def _narrow_convolution(pixels: torch.Size, weight: torch.Size, **_: Any) -> int:
    return _convolution(pixels, weight)


def _first_convolution(
    frames: torch.Size, matrix: torch.Size, size: list[int], _: Any, out: list[int]
) -> int:
    return 2 * frames[0] * math.prod(out) * math.prod(size) * frames[-1] * matrix[1]


@register_flop_formula(_OPS.stem)
def _stem(*inputs: Any, out_shape: tuple[torch.Size, ...], **_: Any) -> int:
    return _first_convolution(inputs[0], *inputs[7:11]) + _convolution(out_shape[1], inputs[-2])


@register_flop_formula(_OPS.stem_backward)
def _stem_backward(*inputs: Any, **_: Any) -> int:
    return _first_convolution(*inputs[:5]) + 2 * _convolution(inputs[-3], inputs[-2])


@register_flop_formula(_OPS.merge_streams)
def _merge_streams(update: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * update[1] * update[2] ** 2


@register_flop_formula(_OPS.merge_streams_backward)
def _merge_streams_backward(normed: torch.Size, *_: Any, **__: Any) -> int:
    return 4 * normed[1] * normed[2] ** 2


@register_flop_formula(_OPS.arcface)
def _arcface(features: torch.Size, *_: Any, out_shape: tuple[torch.Size, ...], **__: Any) -> int:
    return 2 * math.prod(features) * out_shape[1][2]


@register_flop_formula(_OPS.arcface_backward)
def _arcface_backward(
    grad: torch.Size, features: torch.Size, _: Any, slopes: torch.Size, *__: Any, **___: Any
) -> int:
    return 4 * math.prod(features) * slopes[2]


if has_onednn(torch.float32):

    @register_flop_formula(torch.ops.mkldnn._convolution_pointwise)
    def _packed(_: Any, weight: torch.Size, *__: Any, out_shape: torch.Size, **___: Any) -> int:
        return 2 * math.prod(out_shape) * math.prod(weight[1:])
