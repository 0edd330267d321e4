"""The stem in PyTorch operations for a CPU, with the batch norm folded into the convolution in training too.

The convolution is linear in a patch of the frames. With m the mean and S the covariance of the batch's
patches, its output has the mean W m and the variance diag(W S W^T). So the norm becomes a scale of the weight
and a bias, and autograd carries the statistics' gradient through tensors of the weight's size. No pass over
the output is left but the activation's. The sums behind m and S add up across processes.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gait_kernels.backbone.batch_norm.reference import (
    count_batch,
    is_synchronized,
    over_processes,
    update_running,
)
from gait_kernels.backbone.convolution import Conv, Next, split_geometry
from gait_kernels.backbone.maps import to_maps, to_pixels
from gait_kernels.backbone.max_pool.reference import max_pool
from gait_kernels.backbone.norm_activation.reference import activate_
from gait_kernels.operators import refuse_second_derivative

_PIXELS_PER_SUM = 2**12  # they stay in the cache, and fp32 adds so few accurately
# Measured on one core: with more products or fewer outputs, the norm's own passes are quicker.
_MOST_PRODUCTS_PER_CHANNEL, _FEWEST_OUTPUTS = 50, 2**22


def pays_off(frames: Tensor, first: Conv, norm: Any) -> bool:
    """Whether `stem_activate` applies, and is quicker than the convolution followed by the norm."""
    if torch.compiler.is_compiling() or not (norm.training and frames.is_cpu and frames.ndim == 4):
        return False
    shape, patch = first.output_shape(frames.shape), first.weight.shape[1:].numel()
    # Processes whose shares differ in size must still choose alike, since the two forms exchange other sums.
    large = is_synchronized(norm) or math.prod(shape) >= _FEWEST_OUTPUTS
    return large and patch**2 <= _MOST_PRODUCTS_PER_CHANNEL * shape[1] and frames.itemsize >= 4


def stem_activate(
    frames: Tensor, first: Conv, norm: Any, pool: int, conv: Next, slope: float
) -> tuple[Tensor, Tensor]:
    momentum = count_batch(first.output_shape(frames.shape), norm)
    rows, columns = split_geometry(first.geometry())[1]
    # About their mean, the frames cancel less in the weight's gradient. The padding is shifted with them.
    level = frames.mean(dim=(0, 2, 3))
    pixels = F.pad(to_pixels(frames), (0, 0, columns, columns, rows, rows)).contiguous().sub_(level)
    padded = to_maps(pixels.flatten().view(pixels.shape))  # channels-last strides, even for one channel
    first = first._replace(padding=0)

    shift = level.double().repeat_interleave(first.weight.shape[2:].numel())
    unshift = torch.eye(len(shift) + 1, dtype=shift.dtype)
    unshift[:-1, -1] = shift
    own = sum((patches @ patches.T).double() for _, patches in _patch_blocks(padded, first))
    sums = over_processes(unshift @ own @ unshift.T, is_synchronized(norm))
    count, mean = sums[-1, -1], sums[-1, :-1] / sums[-1, -1]
    covariance = sums[:-1, :-1] / count - mean.outer(mean)

    weight, own_bias = first.weight.flatten(1).double(), 0.0 if first.bias is None else first.bias
    variance = ((weight @ covariance) * weight).sum(dim=1).clamp(min=0)
    with torch.no_grad():
        update_running(norm, weight @ mean + own_bias, variance * count / (count - 1), momentum)
    scale = norm.weight * (variance + norm.eps).rsqrt()
    # The norm cancels the convolution's own bias, whose gradient is therefore 0, and not missing.
    bias = norm.bias - scale * (weight @ (mean - shift)) + 0 * own_bias
    folded = (weight * scale[:, None]).view_as(first.weight), bias
    maps = max_pool(_Activate.apply(padded, *folded, first, slope), pool)
    return maps, maps if conv is None else conv.apply(maps)


class _Activate(torch.autograd.Function):
    """A convolution like `first` and its activation. The backward takes a few frames at a time.

    It adds in fp64. The background repeats one gradient, whose roundings would not average out in fp32.
    """

    @staticmethod
    def forward(ctx: Any, padded: Tensor, weight: Tensor, bias: Tensor, first: Conv, slope: float) -> Tensor:
        out = activate_(first._replace(weight=weight, bias=bias).apply(padded), slope)
        ctx.first, ctx.slope = first, slope
        ctx.save_for_backward(padded, None if slope == 1 else out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        (padded, out), shape = ctx.saved_tensors, ctx.first.weight.shape
        sums = grad.new_zeros((shape[1:].numel() + 1, shape[0]), dtype=torch.float64)
        for own, patches in _patch_blocks(padded.double(), ctx.first):
            g = grad[own]
            if out is not None:
                g = torch.ops.aten.leaky_relu_backward(g, out[own], ctx.slope, True)
            sums.addmm_(patches, to_pixels(g).flatten(0, 2).double())
        return None, sums[:-1].T.reshape(shape), sums[-1], None, None


def _patch_blocks(padded: Tensor, first: Conv) -> Iterator[tuple[slice, Tensor]]:
    """Yield a few frames at a time: which, and their patches as the columns of a matrix, over a row of 1."""
    strides, _, dilations = split_geometry(first.geometry())
    patches = padded
    for axis, size, stride, dilation in zip((2, 3), first.weight.shape[2:], strides, dilations, strict=True):
        patches = patches.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    patches = patches.permute(1, 4, 5, 0, 2, 3)  # [C, k, k, F, H, W]
    step = max(1, _PIXELS_PER_SUM // patches.shape[4:].numel())
    for start in range(0, len(padded), step):
        group = patches[:, :, :, start : start + step]
        block = padded.new_empty(group.shape[:3].numel() + 1, group.shape[3:].numel())
        block[:-1].view(group.shape).copy_(group)
        block[-1] = 1
        yield slice(start, start + step), block
