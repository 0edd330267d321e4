"""Norm, activation and pool as a PyTorch operator: checks, registration and autograd.

The operator can also span the next convolution, which PyTorch runs. That convolution's input is then not
saved for the backward, but written again by a pass that the backward makes anyway.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gait_kernels.backend import dispatch
from gait_kernels.batch_norm.op import norm_gradients, normalization
from gait_kernels.clips import check_device
from gait_kernels.launch import launch
from gait_kernels.maps import SLOPE, check_maps, check_slope, to_maps, to_pixels
from gait_kernels.norm_activation import reference


def norm_activate(
    maps: Tensor, norm: Any, pool: bool = False, conv: Tensor | None = None, slope: float = SLOPE
) -> Tensor:
    """Batch norm, LeakyReLU(slope), a 2x2 max pool if `pool`, and a convolution if its weight is given.

    maps [F, C, H, W], best channels-last. `norm` is a batch norm module, whose mode decides the statistics.
    conv [O, C, k, k] has an odd k, and keeps the size. A slope of 0 is ReLU.
    """
    check_maps(maps, norm)
    check_slope(slope)
    if pool and min(maps.shape[2:]) < 2:
        raise ValueError(f"a 2x2 pool needs at least 2 rows and columns, got {list(maps.shape)}")
    if conv is not None:
        check_device("conv", conv, maps)
        if conv.ndim != 4 or conv.shape[1:3] != (maps.shape[1], conv.shape[3]) or conv.shape[3] % 2 == 0:
            raise ValueError(f"conv must be [O, {maps.shape[1]}, k, k] with k odd, got {list(conv.shape)}")
    return dispatch(_in_triton, reference.norm_activate, maps, norm, pool, conv, slope)


def _in_triton(maps: Tensor, norm: Any, pool: bool, conv: Tensor | None, slope: float) -> Tensor:
    if conv is not None:
        conv = to_pixels(conv.to(maps.dtype, memory_format=torch.channels_last))
    return to_maps(forward(to_pixels(maps), *normalization(maps, norm), pool, conv, slope))


def _forward(pixels: Tensor, coefficients: Tensor, pool: bool, conv: Tensor | None, slope: float) -> Tensor:
    from gait_kernels.norm_activation import kernel

    out = kernel.forward(pixels, coefficients, pool, slope)
    if conv is None:
        return out
    with torch.autocast(pixels.device.type, enabled=False):
        return to_pixels(F.conv2d(to_maps(out), to_maps(conv), padding=conv.shape[1] // 2)).contiguous()


def _conv_backward(grad: Tensor, inputs: Tensor, conv: Tensor, which: int) -> Tensor:
    """The gradient of the convolution's input (0), for which `inputs` gives only a shape, or weight (1)."""
    padding, wanted = [conv.shape[1] // 2] * 2, [index == which for index in range(3)]
    gradients = torch.ops.aten.convolution_backward(
        to_maps(grad), to_maps(inputs), to_maps(conv), None, [1, 1], padding, [1, 1], False, [0, 0], 1, wanted
    )
    return to_pixels(gradients[which]).contiguous()


def _backward(
    grad: Tensor,
    pixels: Tensor,
    coefficients: Tensor,
    synchronized: bool,
    pool: bool,
    conv: Tensor | None,
    slope: float,
) -> tuple[Tensor, Tensor, Tensor]:
    from gait_kernels.batch_norm.kernel import total_sums
    from gait_kernels.norm_activation import kernel

    if conv is None:
        partials, d_conv = (
            kernel.backward_sums(grad, pixels, coefficients, pool, None, slope),
            pixels.new_empty(0),
        )
    else:
        inputs = kernel.empty_output(pixels, pool)
        d_output, grad = grad, _conv_backward(grad, inputs, conv, 0)
        partials = kernel.backward_sums(grad, pixels, coefficients, pool, inputs, slope)
        d_conv = _conv_backward(d_output, inputs, conv, 1)
        del inputs  # before the pixels' gradient is allocated
    own, total = total_sums(partials, synchronized)
    return kernel.backward(grad, pixels, coefficients, total, pool, slope), own, d_conv


@torch.library.custom_op("gait_kernels::norm_activation", mutates_args=())
def forward(
    pixels: Tensor, coefficients: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    synchronized: bool, pool: bool, conv: Tensor | None, slope: float = SLOPE,
) -> Tensor:  # fmt: skip
    """pixels [F, H, W, C], a `Normalization`, conv [O, k, k, C]."""
    return launch("norm_activation", _forward, pixels, coefficients, pool, conv, slope).to(pixels.dtype)


@torch.library.custom_op("gait_kernels::norm_activation_backward", mutates_args=())
def backward(
    grad: Tensor,
    pixels: Tensor,
    coefficients: Tensor,
    synchronized: bool,
    pool: bool,
    conv: Tensor | None,
    slope: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the pixels, of the norm's weight and bias as [2, C], and of `conv` (or nothing)."""
    d_pixels, sums, d_conv = launch(
        "norm_activation_backward", _backward, grad, pixels, coefficients, synchronized, pool, conv, slope
    )
    return d_pixels.to(pixels.dtype), sums, d_conv.to(pixels.dtype)


@forward.register_fake
def _forward_fake(pixels: Tensor, *others: Any) -> Tensor:
    pool, conv = others[4:6]
    frames, height, width, channels = pixels.shape
    side = 2 if pool else 1
    return pixels.new_empty(frames, height // side, width // side, channels if conv is None else len(conv))


@backward.register_fake
def _backward_fake(_: Tensor, pixels: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    sums, conv = pixels.new_empty((2, pixels.shape[3]), dtype=torch.float32), others[3]
    return pixels.new_empty(pixels.shape), sums, pixels.new_empty((0,) if conv is None else conv.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    pixels, coefficients, _, _, ctx.synchronized, ctx.pool, conv, ctx.slope = inputs
    ctx.save_for_backward(pixels, coefficients, conv)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    pixels, coefficients, conv = ctx.saved_tensors
    d_pixels, sums, d_conv = backward(grad, pixels, coefficients, ctx.synchronized, ctx.pool, conv, ctx.slope)
    return d_pixels, None, *norm_gradients(ctx, sums), None, None, None if conv is None else d_conv, None


forward.register_autograd(_differentiate, setup_context=_save)
