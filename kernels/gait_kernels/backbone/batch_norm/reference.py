"""Batch norm in plain PyTorch.

PyTorch's own serves where it can. But on a CPU its channels-last kernels add up a whole channel in one fp32
register, which a silhouette's constant background drives off by a percent and more. And its SyncBatchNorm
refuses CPU tensors. So here the same kernels sum each pixel apart, over a few frames, and fp64 does the rest.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from gait_kernels.operators import refuse_second_derivative

_FRAMES_PER_SUM = 256


class BatchNorm(nn.BatchNorm2d):
    """Batch norm of [N, C] or [N, C, H, W]. With `synchronized`, it uses all processes' batches."""

    synchronized = False

    def forward(self, input: Tensor) -> Tensor:
        return batch_norm(input, self)


def is_synchronized(norm: Any) -> bool:
    if isinstance(norm, nn.SyncBatchNorm) and norm.process_group is not None:
        raise ValueError("statistics are synchronised over the default process group only")
    wanted = isinstance(norm, nn.SyncBatchNorm) or getattr(norm, "synchronized", False)
    return norm.training and wanted and dist.is_initialized() and dist.get_world_size() > 1


def over_processes(sums: Tensor, synchronized: bool) -> Tensor:
    """The total of every process's `sums` if the norm is synchronised, and otherwise `sums` itself."""
    if synchronized:
        sums = sums.clone()
        dist.all_reduce(sums)
    return sums


def count_batch(shape: Sequence[int], norm: Any) -> float:
    """Count one more training batch of maps of `shape`, and return its weight in the running statistics."""
    if math.prod(shape) <= shape[1] and not is_synchronized(norm):
        raise ValueError(f"batch norm needs more than one value a channel to train, got {list(shape)}")
    norm.num_batches_tracked.add_(1)
    return 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum


def update_running(norm: Any, mean: Tensor, unbiased_variance: Tensor, momentum: float) -> None:
    running = [norm.running_mean, norm.running_var]
    if not torch.compiler.is_compiling():  # as in PyTorch's norm, an earlier call's backward must not object
        running = [tensor.data for tensor in running]
    torch._foreach_lerp_(
        running, [mean.to(running[0].dtype), unbiased_variance.to(running[1].dtype)], momentum
    )


class Statistics(NamedTuple):
    """What a norm normalises by, each [C]. Running statistics count as those of an endless batch."""

    mean: Tensor
    variance: Tensor
    values: Tensor  # how many they were taken over
    eps: float
    shared: bool  # whether the batch is that of all processes


def batch_norm(maps: Tensor, norm: Any) -> Tensor:
    """Apply `norm`, an affine batch norm module with running statistics, to maps [N, C, ...]."""
    sums = (norm.training or torch.is_grad_enabled()) and getattr(norm, "exact_sums", True)
    inexact = maps.is_cpu and (maps.ndim == 4 or (maps.ndim == 5 and maps.stride(1) == 1))
    if is_synchronized(norm) or (sums and inexact and not torch.compiler.is_compiling()):
        return _Normalize.apply(maps, norm.weight, norm.bias, statistics_of(maps, norm))
    momentum, running = (
        count_batch(maps.shape, norm) if norm.training else 0.0,
        (norm.running_mean, norm.running_var),
    )
    return F.batch_norm(maps, *running, norm.weight, norm.bias, norm.training, momentum, norm.eps)


def statistics_of(maps: Tensor, norm: Any) -> Statistics:
    """Return what `norm` normalises by. In training, those of the batch, which update the running ones."""
    if not norm.training:
        mean, variance = (x.to(torch.float64, copy=True) for x in (norm.running_mean, norm.running_var))
        return Statistics(mean, variance, torch.full_like(mean, torch.inf), norm.eps, False)
    momentum, shared = count_batch(maps.shape, norm), is_synchronized(norm)
    moments = over_processes(_moments(maps.detach()), shared)
    count, mean = moments[0], moments[1] / moments[0]
    variance = (moments[2] / count - mean**2).clamp(min=0)
    update_running(norm, mean, variance * count / (count - 1), momentum)
    return Statistics(mean, variance, count, norm.eps, shared)


def normalized(maps: Tensor, weight: Tensor, bias: Tensor, statistics: Statistics) -> Tensor:
    mean, variance, weight, bias = (x.to(_wide(maps)) for x in (*statistics[:2], weight, bias))
    return F.batch_norm(maps, mean, variance, weight, bias, eps=statistics.eps)


def norm_backward(
    grad: Tensor, inputs: Tensor, maps: Tensor, weight: Tensor, statistics: Statistics
) -> tuple[Tensor, Tensor, Tensor]:
    """The backward of `normalized(inputs)`, where `inputs` are `maps` or some of their pixels.

    Returns:
        The gradient that reaches `maps` through their statistics; the factor [C, 1, ...] by which `grad` adds
        to it at `inputs`; and this process's gradients of the weight and the bias, as [2, C].
    """
    mean, inverse_std = statistics.mean, (statistics.variance + statistics.eps).rsqrt()
    rows, channels, wide = _rows(inputs), len(mean), _wide(maps)
    means, inverse_stds = torch.stack([mean, inverse_std]).to(wide).repeat(1, rows.shape[1] // channels)
    own = mean.new_zeros(2, channels)
    for block, g in zip(_blocks(rows), _blocks(_rows(grad)), strict=True):
        _, *sums = torch.ops.aten.native_batch_norm_backward(
            g, block, means, None, None, means, inverse_stds, True, 0.0, [False, True, True]
        )
        own += torch.stack(sums).view(2, -1, channels).sum(dim=1, dtype=own.dtype)
    totals = over_processes(own, statistics.shared)

    # Both terms take the factor as it is rounded, so that they still cancel over the batch.
    factor = (weight * inverse_std).to(maps.dtype)
    d_weight, d_bias = -factor * totals / statistics.values
    through_statistics = normalized(maps, d_weight, d_bias, statistics)
    return through_statistics, factor.view(-1, *[1] * (maps.ndim - 2)), own.to(weight.dtype)


def _wide(maps: Tensor) -> torch.dtype:
    return torch.promote_types(maps.dtype, torch.float32)


def _rows(maps: Tensor) -> Tensor:
    """[N, C, ...] -> [N, pixels C]. A CPU's kernels widen 16-bit values as they read them."""
    rows = maps.movedim(1, -1).flatten(1)
    return rows if maps.is_cpu else rows.to(_wide(maps))


def _blocks(rows: Tensor) -> Iterator[Tensor]:
    return (block.contiguous() for block in rows.split(_FRAMES_PER_SUM) if len(block))


def _moments(maps: Tensor) -> Tensor:
    """Each channel's count, sum and sum of squares: fp64 [3, C]."""
    moments = maps.new_zeros(3, maps.shape[1], dtype=torch.float64)
    for block in _blocks(_rows(maps)):
        unused = block.new_zeros(2, block.shape[1], dtype=_wide(maps))  # they set the results' dtype
        statistics = torch.batch_norm_update_stats(block, unused[0], unused[1], 0.0)
        mean, variance = (x.view(-1, maps.shape[1]).double() for x in statistics)
        moments[0] += len(block) * len(mean)
        moments[1] += len(block) * mean.sum(dim=0)
        moments[2] += len(block) * variance.addcmul_(mean, mean).sum(dim=0)
    return moments


class _Normalize(torch.autograd.Function):
    """Normalises by given statistics. The backward accounts for the batch's share in them."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor, statistics: Statistics) -> Tensor:
        ctx.save_for_backward(maps, weight)
        ctx.statistics = statistics
        return normalized(maps, weight, bias, statistics)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (maps, weight), statistics = ctx.saved_tensors, ctx.statistics
        if torch.is_grad_enabled() and not statistics.shared:  # PyTorch's own has a second derivative
            mean, variance = (x.to(weight.dtype) for x in statistics[:2])
            vectors = weight, mean, variance, mean, (variance + statistics.eps).rsqrt()
            options = bool(statistics.values.isfinite().all()), statistics.eps, [True] * 3
            return *torch.ops.aten.native_batch_norm_backward(grad, maps, *vectors, *options), None
        refuse_second_derivative("a synchronised batch norm")
        d_maps, factor, d_vectors = norm_backward(grad, maps, maps, weight, statistics)
        return d_maps.addcmul_(grad, factor), *d_vectors, None
