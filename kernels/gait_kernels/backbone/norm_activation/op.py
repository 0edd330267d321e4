"""Norm, activation and pool as a PyTorch operator, which can span the next convolution."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from gait_kernels.backbone.batch_norm.op import from_moments, moments, norm_gradients
from gait_kernels.backbone.batch_norm.rows import SCALE
from gait_kernels.backbone.convolution import (
    Conv,
    Next,
    as_conv,
    check_conv,
    span_arguments,
    span_backward,
    span_fake,
    span_forward,
    span_results,
)
from gait_kernels.backbone.maps import SLOPE, check_maps, check_slope, to_pixels
from gait_kernels.backbone.max_pool.op import check_pool
from gait_kernels.backbone.max_pool.reference import empty_pooled, window_side
from gait_kernels.backbone.norm_activation import algebra
from gait_kernels.backend import dispatch
from gait_kernels.launch import launch
from gait_kernels.operators import operator


def norm_activate(
    maps: Tensor, norm: Any, pool: int = False, conv: Tensor | Conv | None = None, slope: float = SLOPE
) -> Tensor:
    """Apply a batch norm and LeakyReLU, and then a max pool and a convolution if they are given.

    Args:
        maps: [F, C, H, W], or [N, C, T, H, W] without a pool. Channels-last avoids a copy.
        norm: a batch norm module, or any object with its attributes. In training mode it uses the batch's
            statistics and updates the running ones.
        pool: 2 or True for a 2x2 max pool; 3 for a 3x3 one with stride 2 and padding 1.
        conv: the next convolution, whose input is then not saved for the backward. Give a `Conv`, or a weight
            [O, C, k, k] with an odd k for a convolution that keeps the size.
        slope: LeakyReLU's slope. 0 is ReLU, and 1 is no activation.

    Example:
        >>> norm_activate(torch.randn(4, 8, 16, 12), torch.nn.BatchNorm2d(8), pool=2, slope=0).shape
        torch.Size([4, 8, 8, 6])
    """
    return norm_activate_both(maps, norm, pool, None if conv is None else as_conv(conv), slope)[1]


def norm_activate_both(
    maps: Tensor, norm: Any, pool: int = False, conv: Next = None, slope: float = SLOPE
) -> tuple[Tensor, Tensor]:
    """Like `norm_activate`, but return the convolution's input too, for a second reader such as a shortcut.

    Returns:
        The pooled activation, and its convolution. Without `conv`, or with a `Fork` in its place, both are
        the activation.
    """
    check_maps(maps, norm, allow_3d=True)
    check_slope(slope)
    shape = check_pool(pool, maps.shape)
    check_conv(conv, shape, maps)
    return dispatch(_in_triton, algebra.norm_activate_both, maps, norm, window_side(pool), conv, slope)


def _in_triton(maps: Tensor, norm: Any, pool: int, conv: Next, slope: float) -> tuple[Tensor, Tensor]:
    pixels, totals, picked, places = to_pixels(maps).contiguous(), None, None, None
    if norm.training:
        totals, picked, places = moments(pixels.detach(), norm.weight.detach(), pool)
    applied, picks = from_moments(totals, maps.shape, norm), (picked, places) if pool > 1 else (None, None)
    return span_results(
        conv, *forward(pixels, *applied, slope, pool, *picks, *span_arguments(conv, maps.dtype))
    )


def _forward(
    pixels: Tensor, coefficients: Tensor, slope: float, pool: int, *spanned: Any
) -> tuple[Tensor, Tensor]:
    from gait_kernels.backbone.norm_activation import kernel

    return span_forward(kernel.forward(pixels, coefficients, slope, pool), *spanned)


def _backward(
    pixels: Tensor,
    coefficients: Tensor,
    synchronized: bool,
    slope: float,
    pool: int,
    picked: Tensor | None,
    places: Tensor | None,
    *spanned: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    from gait_kernels.backbone.batch_norm.kernel import total_sums
    from gait_kernels.backbone.max_pool import kernel as max_pool
    from gait_kernels.backbone.norm_activation import kernel

    if pool > 1 and picked is None:  # the norm was frozen, so no pass for its statistics picked them
        picked, places = max_pool.forward(pixels, pool, coefficients[SCALE])
    source = pixels if picked is None else picked
    first_pass = partial(kernel.backward_sums, source, coefficients, slope)
    (grad, slope, partials), d_conv = span_backward(first_pass, source.shape, *spanned)
    own, total = total_sums(partials, synchronized)
    return kernel.backward(grad, pixels, coefficients, total, slope, pool, places), own, d_conv


@operator("norm_activation")
def forward(
    pixels: Tensor,
    coefficients: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    synchronized: bool,
    slope: float,
    pool: int,
    picked: Tensor | None,
    places: Tensor | None,
    conv: Tensor | None,
    geometry: list[int],
) -> tuple[Tensor, Tensor]:
    """Takes pixels [F, ..., C], a `Normalization`, what `moments` picked if it ran, and `span_arguments`."""
    source, side = (pixels, pool) if picked is None else (picked, 1)
    return launch(
        "norm_activation", _forward, source, coefficients, slope, side, pixels.dtype, conv, geometry
    )


@operator("norm_activation_backward")
def backward(
    pixels: Tensor,
    coefficients: Tensor,
    synchronized: bool,
    slope: float,
    pool: int,
    picked: Tensor | None,
    places: Tensor | None,
    grad: Tensor | None,
    d_second: Tensor | None,
    conv: Tensor | None,
    geometry: list[int],
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the pixels, of the norm's weight and bias as [2, C], and of `conv` (or nothing)."""
    own = pixels, coefficients, synchronized, slope, pool, picked, places
    d_pixels, sums, d_conv = launch(
        "norm_activation_backward", _backward, *own, grad, d_second, conv, geometry
    )
    return d_pixels.to(pixels.dtype), sums, d_conv.to(pixels.dtype)


@forward.register_fake
def _forward_fake(pixels: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *_, pool, _, _, conv, geometry = others
    return span_fake(empty_pooled(pixels, pool), conv, geometry)


@backward.register_fake
def _backward_fake(pixels: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    sums, conv = pixels.new_empty((2, pixels.shape[-1]), dtype=torch.float32), others[-2]
    return pixels.new_empty(pixels.shape), sums, pixels.new_empty((0,) if conv is None else conv.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    pixels, coefficients, _, _, *ctx.options, picked, places, conv, ctx.geometry = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(pixels, coefficients, picked, places, conv)


def _differentiate(ctx: Any, grad: Tensor | None, d_second: Tensor | None) -> tuple[Any, ...]:
    pixels, coefficients, picked, places, conv = ctx.saved_tensors
    conv = None if d_second is None else conv
    if grad is None and d_second is None:
        return (None,) * 11
    d_pixels, sums, d_conv = backward(
        pixels, coefficients, *ctx.options, picked, places, grad, d_second, conv, ctx.geometry
    )
    return d_pixels, *norm_gradients(ctx, sums), *[None] * 4, None if conv is None else d_conv, None


forward.register_autograd(_differentiate, setup_context=_save)
