"""Turns a batch norm into the per-channel coefficients that the kernels apply (see rows.py).

The coefficients carry no gradient. Each operator that applies them accounts in its own backward for their
dependence on the batch, through INVERSE_COUNT, which is 0 for statistics that do not come from the batch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gait_kernels.backbone.batch_norm.reference import count_batch, is_synchronized, update_running
from gait_kernels.backbone.batch_norm.rows import MEAN, UNBIASED_VARIANCE
from gait_kernels.backbone.maps import to_pixels
from gait_kernels.backbone.max_pool.reference import empty_picks
from gait_kernels.launch import launch
from gait_kernels.operators import operator


class Normalization(NamedTuple):
    """A norm as operators take it. The weight and the bias are here only to receive their gradients."""

    coefficients: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    synchronized: bool = False


def normalization(maps: Tensor, norm: Any) -> Normalization:
    """The coefficients of `norm` for `maps`. In training, this also updates the running statistics."""
    totals = moments(to_pixels(maps.detach()), norm.weight.detach(), 1)[0] if norm.training else None
    return from_moments(totals, maps.shape, norm)


def from_moments(totals: Tensor | None, shape: Sequence[int], norm: Any) -> Normalization:
    """Return a norm's coefficients from the batch's `moments`, or else from its running statistics."""
    weight, bias, shared = norm.weight.detach(), norm.bias.detach(), is_synchronized(norm)
    if totals is None:
        inverse_std = (norm.running_var.float() + norm.eps).rsqrt()
        coefficients = _fixed(norm.running_mean, weight * inverse_std, bias, inverse_std)
    else:
        momentum = count_batch(shape, norm)
        coefficients = batch_coefficients(totals, weight, bias, norm.eps, shared)
        update_running(norm, coefficients[MEAN], coefficients[UNBIASED_VARIANCE], momentum)
    return Normalization(coefficients, norm.weight, norm.bias, shared)


def bias_coefficients(bias: Tensor) -> Tensor:
    """Coefficients that only add `bias`: what is left of a norm that was folded into its convolution."""
    return _fixed(torch.zeros_like(bias), torch.ones_like(bias), bias, torch.ones_like(bias))


def _fixed(mean: Tensor, scale: Tensor, bias: Tensor, inverse_std: Tensor) -> Tensor:
    zeros = torch.zeros_like(mean)
    return torch.stack([row.float() for row in (mean, scale, bias, inverse_std, zeros, zeros)])


def norm_gradients(ctx: Any, sums: Tensor, first: int = 1) -> tuple[Tensor | None, ...]:
    """The gradients of a `Normalization` that is an operator's inputs `first` onward, from sums [2, C]."""
    weight, bias = (sums[row] if ctx.needs_input_grad[first + 1 + row] else None for row in range(2))
    return None, weight, bias, None


@operator("batch_moments")
def moments(pixels: Tensor, weight: Tensor, pool: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's count, sum and sum of squares as fp64 [3, C]; and what a pool after the norm picks."""
    from gait_kernels.backbone.batch_norm import kernel

    totals, picked, places = launch("batch_moments", kernel.moments, pixels, weight, pool)
    return totals, picked.to(pixels.dtype), places


@operator("batch_coefficients")
def batch_coefficients(
    totals: Tensor, weight: Tensor, bias: Tensor, eps: float, synchronized: bool
) -> Tensor:
    from gait_kernels.backbone.batch_norm import kernel

    return launch("batch_coefficients", kernel.coefficients, totals, weight, bias, eps, synchronized)


@moments.register_fake
def _moments_fake(pixels: Tensor, weight: Tensor, pool: int) -> tuple[Tensor, Tensor, Tensor]:
    return pixels.new_empty((3, pixels.shape[-1]), dtype=torch.float64), *empty_picks(pixels, pool)


@batch_coefficients.register_fake
def _coefficients_fake(totals: Tensor, *_: Any) -> Tensor:
    return totals.new_empty((6, totals.shape[1]), dtype=torch.float32)
