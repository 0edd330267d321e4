"""Horizontal pooling as a PyTorch operator: checks, registration and autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gait_kernels.backbone.batch_norm.op import Normalization, norm_gradients, normalization
from gait_kernels.backbone.horizontal_pool import algebra
from gait_kernels.backbone.maps import SLOPE, check_maps, check_slope, check_steps, to_maps, to_pixels
from gait_kernels.backend import dispatch
from gait_kernels.launch import launch
from gait_kernels.operators import operator


def pool_bands(
    maps: Tensor, steps: int, bands: Sequence[int], norm: Any = None, slope: float = SLOPE
) -> Tensor:
    """Cut the height into each number of `bands`, and take mean + max of each band.

    Args:
        maps: [N T, C, H, W]. Channels-last avoids a copy.
        steps: the number of frames in a clip, T.
        bands: the numbers of bands. Each must divide H.
        norm, slope: a batch norm and LeakyReLU to apply first, as for `norm_activate`.

    Returns:
        [N, P, T, C], with P = sum(bands).

    Example:
        >>> pool_bands(torch.randn(2 * 30, 8, 16, 11), 30, [4, 2, 1]).shape
        torch.Size([2, 7, 30, 8])
    """
    check_maps(maps, norm)
    check_slope(slope)
    check_steps(steps, maps)
    if not bands or any(count < 1 or maps.shape[2] % count for count in bands):
        raise ValueError(f"bands must each divide the {maps.shape[2]} rows, got {list(bands)}")
    return dispatch(_in_triton, algebra.pool_bands, maps, steps, bands, norm, slope)


def _in_triton(maps: Tensor, steps: int, bands: Sequence[int], norm: Any, slope: float) -> Tensor:
    pixels = to_pixels(maps).contiguous()
    applied = Normalization() if norm is None else normalization(to_maps(pixels), norm)
    return forward(pixels, *applied, steps, list(bands), slope)


@operator("horizontal_pool")
def forward(
    pixels: Tensor,
    coefficients: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    synchronized: bool,
    steps: int,
    bands: list[int],
    slope: float = SLOPE,
) -> Tensor:
    """pixels [N T, H, W, C], and a `Normalization`."""
    from gait_kernels.backbone.horizontal_pool import kernel

    return launch("horizontal_pool", kernel.forward, pixels, coefficients, steps, bands, slope).to(
        pixels.dtype
    )


@operator("horizontal_pool_backward")
def backward(
    grad: Tensor,
    pixels: Tensor,
    coefficients: Tensor | None,
    synchronized: bool,
    bands: list[int],
    slope: float,
) -> tuple[Tensor, Tensor]:
    """The gradients of the pixels, and of the norm's weight and bias as [2, C] (or [2, 0])."""
    from gait_kernels.backbone.horizontal_pool import kernel

    d_pixels, sums = launch(
        "horizontal_pool_backward", kernel.backward, grad, pixels, coefficients, synchronized, bands, slope
    )
    return d_pixels.to(pixels.dtype), sums


@forward.register_fake
def _forward_fake(pixels: Tensor, *others: Any) -> Tensor:
    steps, bands = others[4:6]
    return pixels.new_empty(pixels.shape[0] // steps, sum(bands), steps, pixels.shape[3])


@backward.register_fake
def _backward_fake(_: Tensor, pixels: Tensor, coefficients: Tensor | None, *__: Any) -> tuple[Tensor, Tensor]:
    channels = 0 if coefficients is None else pixels.shape[3]
    return pixels.new_empty(pixels.shape), pixels.new_empty((2, channels), dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    pixels, coefficients, _, _, ctx.synchronized, _, ctx.bands, ctx.slope = inputs
    ctx.save_for_backward(pixels, coefficients)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    d_pixels, sums = backward(grad, *ctx.saved_tensors, ctx.synchronized, ctx.bands, ctx.slope)
    return d_pixels, *norm_gradients(ctx, sums), None, None, None


forward.register_autograd(_differentiate, setup_context=_save)
