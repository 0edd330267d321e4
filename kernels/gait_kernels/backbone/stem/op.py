"""The stem as PyTorch operators, which can span the next convolution."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gait_kernels.backbone.batch_norm.op import Normalization, from_moments, norm_gradients
from gait_kernels.backbone.convolution import (
    Conv,
    Next,
    cast_weight,
    check_conv,
    span_arguments,
    span_backward,
    span_fake,
    span_forward,
    span_results,
)
from gait_kernels.backbone.maps import SLOPE, check_maps, check_norm, check_slope, to_maps, to_pixels
from gait_kernels.backbone.max_pool import op as max_pool
from gait_kernels.backbone.max_pool.reference import window_side
from gait_kernels.backbone.norm_activation.op import norm_activate_both
from gait_kernels.backbone.stem.patches import pad_frames
from gait_kernels.backend import dispatch
from gait_kernels.launch import launch
from gait_kernels.operators import operator

MOST_INPUTS, LONGEST_PATCH = 4, 160  # a ResNet's patch has 3 x 7 x 7 = 147 values


def is_stem(frames: Tensor, first: Conv) -> bool:
    """Whether `stem_activate` takes this convolution: it has few inputs, and they need no gradient."""
    few = frames.shape[1] <= MOST_INPUTS and first.weight.shape[1:].numel() <= LONGEST_PATCH
    return few and first.groups == 1 and not (frames.requires_grad and torch.is_grad_enabled())


def stem_activate(
    frames: Tensor, first: Conv, norm: Any, pool: int = False, conv: Next = None, slope: float = SLOPE
) -> tuple[Tensor, Tensor]:
    """Compute `norm_activate_both(first.apply(frames), ...)` without storing the output of `first`.

    Args:
        frames: [F, C, H, W] or [N, C, T, H, W] with at most 4 channels. They must need no gradient.
        first: the network's first convolution, with at most 160 weights for each output channel.
        norm, pool, conv, slope: as for `norm_activate`.

    Returns:
        The pooled activation, and its convolution by `conv`. Without `conv`, both are the activation.

    Example:
        >>> first = Conv(torch.randn(32, 1, 5, 5), padding=2)
        >>> stem_activate(torch.rand(4, 1, 64, 44), first, torch.nn.BatchNorm2d(32))[0].shape
        torch.Size([4, 32, 64, 44])
    """
    check_maps(frames, allow_3d=True)
    check_conv(first, frames.shape, frames)
    if not is_stem(frames, first):
        raise ValueError(
            f"a stem needs frames without a gradient, at most {MOST_INPUTS} input channels in one group, and "
            f"at most {LONGEST_PATCH} weights for each output channel; got {list(first.weight.shape)}"
        )
    check_norm(norm, first.weight.shape[0], frames)
    check_slope(slope)
    shape = max_pool.check_pool(pool, first.output_shape(frames.shape))
    check_conv(conv, shape, frames)
    return dispatch(
        _in_triton, _in_pytorch, frames, first, norm, window_side(pool), conv, slope, products=True
    )


def _in_pytorch(frames: Tensor, first: Conv, norm: Any, *after: Any) -> tuple[Tensor, Tensor]:
    return norm_activate_both(first.apply(frames), norm, *after)


def operands(frames: Tensor, first: Conv) -> tuple[Tensor, Tensor, tuple[list[int], ...]]:
    """Return the padded frames, the matrix [K, O], and the kernel's size, geometry and output size."""
    matrix = to_pixels(first.weight).flatten(1).T
    if first.bias is not None:
        matrix = torch.cat([matrix, first.bias[None]])
    layer = list(first.weight.shape[2:]), first.geometry(), list(first.output_shape(frames.shape)[2:])
    return pad_frames(to_pixels(frames.detach()), *layer), cast_weight(matrix, frames.dtype), layer


def _in_triton(
    frames: Tensor, first: Conv, norm: Any, pool: int, conv: Next, slope: float
) -> tuple[Tensor, Tensor]:
    padded, matrix, layer = operands(frames, first)
    totals, *batch = moments(padded, matrix.detach(), *layer) if norm.training else [None] * 3
    applied = from_moments(totals, first.output_shape(frames.shape), norm)
    return activate(padded, applied, batch, matrix, layer, pool, conv, slope)


def activate(
    padded: Tensor,
    norm: Normalization,
    batch: Sequence[Tensor | None],
    matrix: Tensor,
    layer: tuple[list[int], ...],
    pool: int,
    conv: Next,
    slope: float,
) -> tuple[Tensor, Tensor]:
    """`stem_activate`'s results, from `operands` and the norm's coefficients."""
    arguments = padded, *norm, *batch, matrix, *layer, slope
    if pool == 1:
        return span_results(conv, *forward(*arguments, *span_arguments(conv, padded.dtype)))
    maps = to_maps(max_pool.forward(forward(*arguments, None, [])[0], pool)[0])
    return maps, maps if conv is None else conv.apply(maps)


def _moments(frames: Tensor, matrix: Tensor, *layer: list[int]) -> list[Tensor]:
    from gait_kernels.backbone.stem import kernel

    patches, weights = kernel.products(frames, *layer), matrix.double()
    with_x = patches[:, : len(matrix)] @ weights
    squares = torch.linalg.vecdot(with_x[: len(matrix)], weights, dim=0)
    return [torch.stack([patches[-1, -1].expand_as(squares), with_x[-1], squares]), patches, with_x]


def _forward(
    frames: Tensor, matrix: Tensor, coefficients: Tensor, slope: float, layer: Any, *spanned: Any
) -> Any:
    from gait_kernels.backbone.stem import kernel

    return span_forward(kernel.forward(frames, matrix, coefficients, slope, layer), *spanned)


def _backward(
    frames: Tensor,
    matrix: Tensor,
    coefficients: Tensor,
    slope: float,
    layer: Any,
    batch: Sequence[Tensor | None],
    synchronized: bool,
    *spanned: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    from gait_kernels.backbone.stem import kernel

    first_pass = partial(kernel.backward_sums, frames, matrix, coefficients, slope, layer)
    partials, d_conv = span_backward(first_pass, (len(frames), *layer[2], matrix.shape[1]), *spanned)
    return *kernel.gradients(partials, matrix, coefficients, batch, synchronized), d_conv


@operator("stem_moments")
def moments(
    frames: Tensor, matrix: Tensor, size: list[int], geometry: list[int], out: list[int]
) -> list[Tensor]:
    """In fp64: each channel's count, sum and sum of squares as [3, O]; and the sums of p^T p and of p^T x."""
    return launch("stem_moments", _moments, frames, matrix, size, geometry, out)


@operator("stem")
def forward(
    frames: Tensor,
    coefficients: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    synchronized: bool,
    patches: Tensor | None,
    with_x: Tensor | None,
    matrix: Tensor,
    size: list[int],
    geometry: list[int],
    out: list[int],
    slope: float,
    conv: Tensor | None,
    conv_geometry: list[int],
) -> tuple[Tensor, Tensor]:
    """Takes `operands`, a `Normalization`, the sums from `moments` if it ran, and `span_arguments`."""
    own = frames, matrix, coefficients, slope, (size, geometry, out)
    return launch("stem", _forward, *own, frames.dtype, conv, conv_geometry)


@operator("stem_backward")
def backward(
    frames: Tensor,
    matrix: Tensor,
    size: list[int],
    geometry: list[int],
    out: list[int],
    coefficients: Tensor,
    slope: float,
    patches: Tensor | None,
    with_x: Tensor | None,
    synchronized: bool,
    grad: Tensor | None,
    d_second: Tensor | None,
    conv: Tensor | None,
    conv_geometry: list[int],
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the matrix, of the norm's weight and bias as [2, C], and of `conv` (or nothing)."""
    own = frames, matrix, coefficients, slope, (size, geometry, out), (patches, with_x), synchronized
    d_matrix, sums, d_conv = launch("stem_backward", _backward, *own, grad, d_second, conv, conv_geometry)
    return d_matrix.to(matrix.dtype), sums, d_conv.to(frames.dtype)


@moments.register_fake
def _moments_fake(frames: Tensor, matrix: Tensor, size: list[int], *_: Any) -> list[Tensor]:
    length, channels = math.prod(size) * frames.shape[-1] + 1, matrix.shape[1]
    shapes = (3, channels), (length, length), (length, channels)
    return [frames.new_empty(shape, dtype=torch.float64) for shape in shapes]


@forward.register_fake
def _forward_fake(frames: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *_, matrix, _, _, out, _, conv, conv_geometry = others
    return span_fake(frames.new_empty(frames.shape[0], *out, matrix.shape[1]), conv, conv_geometry)


@backward.register_fake
def _backward_fake(frames: Tensor, matrix: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    sums, conv = frames.new_empty((2, matrix.shape[1]), dtype=torch.float32), others[-2]
    return matrix.new_empty(matrix.shape), sums, frames.new_empty((0,) if conv is None else conv.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    frames, coefficients, _, _, ctx.synchronized, patches, with_x, matrix, *ctx.layer = inputs[:-3]
    ctx.slope, conv, ctx.geometry = inputs[-3:]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(frames, matrix, coefficients, conv, patches, with_x)


def _differentiate(ctx: Any, grad: Tensor | None, d_second: Tensor | None) -> tuple[Any, ...]:
    frames, matrix, coefficients, conv, *batch = ctx.saved_tensors
    if grad is None and d_second is None:
        return (None,) * 14
    conv = None if d_second is None else conv
    own = frames, matrix, *ctx.layer, coefficients, ctx.slope, *batch, ctx.synchronized
    d_matrix, sums, d_conv = backward(*own, grad, d_second, conv, ctx.geometry)
    d_conv = None if conv is None else d_conv
    return None, *norm_gradients(ctx, sums), None, None, d_matrix, *[None] * 4, d_conv, None


forward.register_autograd(_differentiate, setup_context=_save)
