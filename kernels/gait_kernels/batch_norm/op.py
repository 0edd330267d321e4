"""A norm as the kernels take it: per-channel coefficients, fp32 [6, C], with the rows that rows.py names.

They carry no gradient. Each operator that applies them accounts in its own backward for their dependence on
the batch, through INVERSE_COUNT, which is 0 for statistics that do not come from the batch.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gait_kernels.batch_norm.reference import count_batch, is_synchronized, update_running
from gait_kernels.batch_norm.rows import MEAN, UNBIASED_VARIANCE
from gait_kernels.launch import launch
from gait_kernels.maps import to_pixels


class Normalization(NamedTuple):
    """(x - MEAN) SCALE + BIAS. The weight and the bias are here only to receive their gradients."""

    coefficients: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    synchronized: bool = False


def normalization(maps: Tensor, norm: Any) -> Normalization:
    """In training, this takes the batch's statistics and updates the running ones."""
    weight, bias, shared = norm.weight.detach(), norm.bias.detach(), is_synchronized(norm)
    if norm.training:
        momentum = count_batch(maps, norm)
        coefficients = forward(to_pixels(maps.detach()), weight, bias, norm.eps, shared)
        update_running(norm, coefficients[MEAN], coefficients[UNBIASED_VARIANCE], momentum)
    else:
        inverse_std = (norm.running_var.float() + norm.eps).rsqrt()
        coefficients = _fixed(norm.running_mean, weight * inverse_std, bias, inverse_std)
    return Normalization(coefficients, norm.weight, norm.bias, shared)


def bias_coefficients(bias: Tensor) -> Tensor:
    """Coefficients that only add `bias`: what is left of a norm that was folded into its convolution."""
    return _fixed(torch.zeros_like(bias), torch.ones_like(bias), bias, torch.ones_like(bias))


def _fixed(mean: Tensor, scale: Tensor, bias: Tensor, inverse_std: Tensor) -> Tensor:
    zeros = torch.zeros_like(mean)
    return torch.stack([row.float() for row in (mean, scale, bias, inverse_std, zeros, zeros)])


def norm_gradients(ctx: Any, sums: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The weight's and the bias's gradient, for an operator whose inputs start (maps, *Normalization)."""
    return sums[0] if ctx.needs_input_grad[2] else None, sums[1] if ctx.needs_input_grad[3] else None


@torch.library.custom_op("gait_kernels::batch_statistics", mutates_args=())
def forward(pixels: Tensor, weight: Tensor, bias: Tensor, eps: float, synchronized: bool) -> Tensor:
    from gait_kernels.batch_norm import kernel

    return launch("batch_statistics", kernel.coefficients, pixels, weight, bias, eps, synchronized)


@forward.register_fake
def _forward_fake(pixels: Tensor, *_: Any) -> Tensor:
    return pixels.new_empty((6, pixels.shape[3]), dtype=torch.float32)
