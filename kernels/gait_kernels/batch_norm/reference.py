"""Batch norm in plain PyTorch.

PyTorch's own serves where it can. But on a CPU its channels-last kernels add up a whole channel in one fp32
register, which a silhouette's constant background drives off by a percent and more. And its SyncBatchNorm
refuses CPU tensors. So here the same kernels sum each pixel apart, over a few frames, and fp64 does the rest.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

_FRAMES_PER_SUM = 256


class BatchNorm(nn.BatchNorm2d):
    """For [N, C] or [N, C, H, W]. With `synchronized` set, the batch is that of all processes together."""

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


def batch_norm(maps: Tensor, norm: Any) -> Tensor:
    """Apply `norm`, an affine batch norm module with running statistics, to maps [N, C, ...]."""
    momentum, shared = count_batch(maps.shape, norm) if norm.training else 0.0, is_synchronized(norm)
    sums = (norm.training or torch.is_grad_enabled()) and getattr(norm, "exact_sums", True)
    inexact = maps.is_cpu and (maps.ndim == 4 or (maps.ndim == 5 and maps.stride(1) == 1))
    if not (shared or (sums and inexact and not torch.compiler.is_compiling())):
        running = norm.running_mean, norm.running_var
        return F.batch_norm(maps, *running, norm.weight, norm.bias, norm.training, momentum, norm.eps)
    if norm.training:
        moments = over_processes(_moments(maps.detach()), shared)
        count, mean = moments[0], moments[1] / moments[0]
        variance = (moments[2] / count - mean**2).clamp(min=0)
        update_running(norm, mean, variance * count / (count - 1), momentum)
    else:  # running statistics do not depend on the batch, as if it were endless
        mean, variance = norm.running_mean, norm.running_var
        count = torch.full_like(mean, torch.inf)
    return _Normalize.apply(maps, norm.weight, norm.bias, mean, variance, count, norm.eps, shared)


def _wide(maps: Tensor) -> torch.dtype:
    return torch.promote_types(maps.dtype, torch.float32)


def _rows(maps: Tensor) -> Tensor:
    """[N, C, ...] -> [N, pixels C], in at least fp32."""
    return maps.movedim(1, -1).flatten(1).to(_wide(maps))


def _blocks(rows: Tensor) -> Iterator[Tensor]:
    return (block.contiguous() for block in rows.split(_FRAMES_PER_SUM) if len(block))


def _moments(maps: Tensor) -> Tensor:
    """Each channel's count, sum and sum of squares: fp64 [3, C]."""
    moments = maps.new_zeros(3, maps.shape[1], dtype=torch.float64)
    for block in _blocks(_rows(maps)):
        statistics = torch.batch_norm_update_stats(block, None, None, 0.0)
        mean, variance = (x.view(-1, maps.shape[1]).double() for x in statistics)
        moments[0] += len(block) * len(mean)
        moments[1] += len(block) * mean.sum(dim=0)
        moments[2] += len(block) * variance.addcmul_(mean, mean).sum(dim=0)
    return moments


class _Normalize(torch.autograd.Function):
    """Normalises by statistics over `count` values. The backward accounts for the batch's share in them."""

    @staticmethod
    def forward(
        ctx: Any,
        maps: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        variance: Tensor,
        count: Tensor,
        eps: float,
        shared: bool,
    ) -> Tensor:
        ctx.save_for_backward(maps, weight, mean.double(), (variance.double() + eps).rsqrt(), count)
        ctx.shared = shared
        mean, variance, weight, bias = (x.to(_wide(maps)) for x in (mean, variance, weight, bias))
        return F.batch_norm(maps, mean, variance, weight, bias, eps=eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        maps, weight, mean, inverse_std, count = ctx.saved_tensors
        rows, grads, channels = _rows(maps), _rows(grad), maps.shape[1]

        def for_each_pixel(*vectors: Tensor) -> Tensor:
            return torch.stack(vectors).to(rows.dtype).repeat(1, rows.shape[1] // channels)

        means, inverse_stds = for_each_pixel(mean, inverse_std)
        own = mean.new_zeros(2, channels)  # this process's gradients of the weight and the bias
        for block, g in zip(_blocks(rows), _blocks(grads), strict=True):
            _, *sums = torch.ops.aten.native_batch_norm_backward(
                g, block, means, None, None, means, inverse_stds, True, 0.0, [False, True, True]
            )
            own += torch.stack(sums).view(2, -1, channels).sum(dim=1, dtype=own.dtype)
        totals = over_processes(own, ctx.shared)

        scale = weight * inverse_std
        slope = -scale * inverse_std * totals[0] / count
        scales, slopes, offsets = for_each_pixel(scale, slope, -scale * totals[1] / count - slope * mean)
        d_rows = torch.addcmul(offsets, rows, slopes).addcmul_(grads, scales).to(maps.dtype)
        d_maps = d_rows.view(len(maps), *maps.shape[2:], channels).movedim(-1, 1)
        return d_maps, *own.to(weight.dtype), None, None, None, None, None
