"""Norm, activation and 2x2 max pool for training on a CPU, with the pool first.

A norm with positive weights and LeakyReLU keep the order of a channel's values. So the pool can pick from the
convolution's output, and they apply to a quarter of the pixels. Only the statistics read all of them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor

from gait_kernels.backbone.batch_norm.reference import Statistics, norm_backward, normalized, statistics_of
from gait_kernels.backbone.convolution import Next
from gait_kernels.backbone.norm_activation import reference
from gait_kernels.backend import is_eager_cpu_training
from gait_kernels.operators import refuse_second_derivative


def norm_activate_both(maps: Tensor, norm: Any, pool: int, conv: Next, slope: float) -> tuple[Tensor, Tensor]:
    applies = pool == 2 and is_eager_cpu_training(maps) and getattr(norm, "exact_sums", True)
    # Tensors that are only counted have no values to look at.
    if not applies or isinstance(maps, FakeTensor) or not (norm.weight > 0).all():
        return reference.norm_activate_both(maps, norm, pool, conv, slope)
    maps = maps.contiguous(memory_format=torch.channels_last)
    pooled = _PoolThenNormalize.apply(maps, norm.weight, norm.bias, statistics_of(maps, norm))
    pooled = reference.activate_(pooled, slope)
    return pooled, pooled if conv is None else conv.apply(pooled)


class _PoolThenNormalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor, statistics: Statistics) -> Tensor:
        picked, places = F.max_pool2d(maps, 2, return_indices=True)
        ctx.save_for_backward(maps, weight, picked, places)
        ctx.statistics = statistics
        return normalized(picked, weight, bias, statistics)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        maps, weight, picked, places = ctx.saved_tensors
        d_maps, factor, d_vectors = norm_backward(grad, picked, maps, weight, ctx.statistics)
        window = [2, 2], [2, 2], [0, 0], [1, 1], False
        at_places = torch.ops.aten.max_pool2d_with_indices_backward(grad, maps, *window, places)
        return d_maps.addcmul_(at_places, factor), *d_vectors, None
