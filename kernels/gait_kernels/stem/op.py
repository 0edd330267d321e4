"""The stem as PyTorch operators, which can span the next convolution."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from gait_kernels.backend import dispatch
from gait_kernels.batch_norm.op import from_moments, norm_gradients
from gait_kernels.batch_norm.reference import over_processes
from gait_kernels.batch_norm.rows import INVERSE_COUNT, INVERSE_STD, MEAN, SCALE
from gait_kernels.convolution import (
    Conv,
    cast_weight,
    check_conv,
    output_size,
    span_arguments,
    span_backward,
    span_fake,
    span_forward,
    span_results,
)
from gait_kernels.launch import launch
from gait_kernels.maps import SLOPE, check_maps, check_norm, check_slope, to_maps, to_pixels
from gait_kernels.max_pool import op as max_pool
from gait_kernels.max_pool.reference import window_side
from gait_kernels.norm_activation.op import norm_activate_both
from gait_kernels.stem import algebra

MOST_INPUTS, LONGEST_PATCH = 4, 160  # a ResNet's patch has 3 x 7 x 7 = 147 values


def is_stem(frames: Tensor, first: Conv) -> bool:
    """Whether `stem_activate` takes this convolution: it has few inputs, and they need no gradient."""
    few = frames.shape[1] <= MOST_INPUTS and first.weight.shape[1:].numel() <= LONGEST_PATCH
    return few and first.groups == 1 and not (frames.requires_grad and torch.is_grad_enabled())


def stem_activate(
    frames: Tensor, first: Conv, norm: Any, pool: int = False, conv: Conv | None = None, slope: float = SLOPE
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
    if conv is not None:
        check_conv(conv, shape, frames)
    return dispatch(
        _in_triton, _in_pytorch, frames, first, norm, window_side(pool), conv, slope, products=True
    )


def _in_pytorch(frames: Tensor, first: Conv, norm: Any, *after: Any) -> tuple[Tensor, Tensor]:
    if algebra.pays_off(frames, first, norm):
        return algebra.stem_activate(frames, first, norm, *after)
    return norm_activate_both(first.apply(frames), norm, *after)


def _in_triton(
    frames: Tensor, first: Conv, norm: Any, pool: int, conv: Conv | None, slope: float
) -> tuple[Tensor, Tensor]:
    matrix = to_pixels(first.weight).flatten(1).T
    if first.bias is not None:
        matrix = torch.cat([matrix, first.bias[None]])
    pixels, matrix = to_pixels(frames.detach()).contiguous(), cast_weight(matrix, frames.dtype)
    layer = list(first.weight.shape[2:]), first.geometry()
    totals = moments(pixels, matrix.detach(), *layer) if norm.training else None
    arguments = pixels, *from_moments(totals, first.output_shape(frames.shape), norm), matrix, *layer, slope
    if pool == 1:
        return span_results(conv, *forward(*arguments, *span_arguments(conv, frames.dtype)))
    maps = to_maps(max_pool.forward(forward(*arguments, None, [])[0], pool)[0])
    return maps, maps if conv is None else conv.apply(maps)


def _output_shape(frames: Tensor, matrix: Tensor, size: list[int], geometry: list[int]) -> tuple[int, ...]:
    return frames.shape[0], *output_size(frames.shape[1:-1], size, geometry), matrix.shape[1]


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    from gait_kernels.stem import kernel

    return span_forward(kernel.forward(*arguments[:-2]), *arguments[-2:])


def _backward(
    frames: Tensor,
    matrix: Tensor,
    size: list[int],
    geometry: list[int],
    coefficients: Tensor,
    slope: float,
    synchronized: bool,
    *spanned: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    from gait_kernels.stem import kernel

    layer = frames, matrix, size, geometry
    first_pass = partial(kernel.backward_sums, *layer, coefficients, slope)
    _, partials, d_conv = span_backward(first_pass, _output_shape(*layer), *spanned)
    sums = partials.sum(dim=0)
    (with_dy, with_x, alone), gradients = sums[:, : len(matrix)], sums[0, -1]
    products = (with_dy * matrix).sum(dim=0).addcmul_(coefficients[MEAN], gradients, value=-1)
    own = torch.stack([products.mul_(coefficients[INVERSE_STD]), gradients])
    a, b = over_processes(own, synchronized) * coefficients[INVERSE_COUNT]
    d_matrix = with_dy.addcmul(with_x, a * coefficients[INVERSE_STD], value=-1).addcmul_(alone, b, value=-1)
    return d_matrix.mul_(coefficients[SCALE]), own, d_conv


@torch.library.custom_op("gait_kernels::stem_moments", mutates_args=())
def moments(frames: Tensor, matrix: Tensor, size: list[int], geometry: list[int]) -> Tensor:
    """Each output channel's count, sum and sum of squares, as fp64 [3, C]. `size` is the kernel's."""
    from gait_kernels.stem import kernel

    return launch("stem_moments", kernel.moments, frames, matrix, size, geometry)


@torch.library.custom_op("gait_kernels::stem", mutates_args=())
def forward(
    frames: Tensor,
    coefficients: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    synchronized: bool,
    matrix: Tensor,
    size: list[int],
    geometry: list[int],
    slope: float,
    conv: Tensor | None,
    conv_geometry: list[int],
) -> tuple[Tensor, Tensor]:
    """Takes frames [F, ..., C], a `Normalization`, the first convolution as [K, O], and `span_arguments`."""
    layer = frames, matrix, size, geometry
    out, convolved = launch("stem", _forward, *layer, coefficients, slope, conv, conv_geometry)
    return out.to(frames.dtype), convolved.to(frames.dtype)


@torch.library.custom_op("gait_kernels::stem_backward", mutates_args=())
def backward(
    frames: Tensor,
    matrix: Tensor,
    size: list[int],
    geometry: list[int],
    coefficients: Tensor,
    slope: float,
    synchronized: bool,
    grad: Tensor | None,
    d_convolved: Tensor | None,
    conv: Tensor | None,
    conv_geometry: list[int],
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the matrix, of the norm's weight and bias as [2, C], and of `conv` (or nothing)."""
    own = frames, matrix, size, geometry, coefficients, slope, synchronized
    d_matrix, sums, d_conv = launch("stem_backward", _backward, *own, grad, d_convolved, conv, conv_geometry)
    return d_matrix.to(matrix.dtype), sums, d_conv.to(frames.dtype)


@moments.register_fake
def _moments_fake(frames: Tensor, matrix: Tensor, *_: Any) -> Tensor:
    return frames.new_empty((3, matrix.shape[1]), dtype=torch.float64)


@forward.register_fake
def _forward_fake(frames: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *_, matrix, size, geometry, _, conv, conv_geometry = others
    return span_fake(frames.new_empty(_output_shape(frames, matrix, size, geometry)), conv, conv_geometry)


@backward.register_fake
def _backward_fake(frames: Tensor, matrix: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    sums, conv = frames.new_empty((2, matrix.shape[1]), dtype=torch.float32), others[-2]
    return matrix.new_empty(matrix.shape), sums, frames.new_empty((0,) if conv is None else conv.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    frames, coefficients, _, _, ctx.synchronized, matrix, *ctx.layer, ctx.slope, conv, ctx.geometry = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(frames, matrix, coefficients, conv)


def _differentiate(ctx: Any, grad: Tensor | None, d_convolved: Tensor | None) -> tuple[Any, ...]:
    frames, matrix, coefficients, conv = ctx.saved_tensors
    conv = None if d_convolved is None else conv
    if grad is None and conv is None:
        return (None,) * 11
    own = frames, matrix, *ctx.layer, coefficients, ctx.slope, ctx.synchronized
    d_matrix, sums, d_conv = backward(*own, grad, d_convolved, conv, ctx.geometry)
    return (
        None,
        *norm_gradients(ctx, sums),
        d_matrix,
        None,
        None,
        None,
        None if conv is None else d_conv,
        None,
    )


forward.register_autograd(_differentiate, setup_context=_save)
