"""Horizontal pooling for training on a CPU, where autograd's backward of `amax` and `mean` is slow.

That one makes a mask of booleans and several tensors of the maps' size. This one makes a single tensor.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gait_kernels.backbone.horizontal_pool import reference
from gait_kernels.backbone.maps import to_maps, to_pixels
from gait_kernels.backbone.norm_activation.reference import norm_activate
from gait_kernels.backend import is_eager_cpu_training
from gait_kernels.operators import refuse_second_derivative


def pool_bands(maps: Tensor, steps: int, bands: Sequence[int], norm: Any, slope: float) -> Tensor:
    if not is_eager_cpu_training(maps):
        return reference.pool_bands(maps, steps, bands, norm, slope)
    maps = maps.contiguous(memory_format=torch.channels_last)
    maps = maps if norm is None else norm_activate(maps, norm, slope=slope)
    return _Bands.apply(maps, bands).unflatten(0, (-1, steps)).transpose(1, 2)


class _Bands(torch.autograd.Function):
    """maps [F, C, H, W] -> [F, P, C]. Every band is made of whole rows, so each row is reduced once.

    The reductions are PyTorch's pools, which are vectorised over the channels in every precision.
    """

    @staticmethod
    def forward(ctx: Any, maps: Tensor, bands: Sequence[int]) -> Tensor:
        height, width = maps.shape[2:]
        means, peaks = F.avg_pool2d(maps, (1, width)), F.max_pool2d(maps, (1, width))
        ctx.save_for_backward(maps, peaks)
        ctx.bands = bands
        parts = [
            _of_rows(F.avg_pool2d, means, height // n) + _of_rows(F.max_pool2d, peaks, height // n)
            for n in bands
        ]
        return torch.cat([to_pixels(part)[:, :, 0] for part in parts], dim=1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        refuse_second_derivative()
        maps, peaks = ctx.saved_tensors
        height, width = maps.shape[2:]
        at_peak = torch.eq(maps, peaks, out=torch.empty_like(maps))
        ties = F.avg_pool2d(at_peak, (1, width), divisor_override=1)
        to_each, to_peaks = torch.zeros_like(peaks), torch.zeros_like(peaks)
        for count, of_bands in zip(ctx.bands, grad.split(list(ctx.bands), dim=1), strict=True):
            rows, g = height // count, to_maps(of_bands[:, :, None].contiguous())
            if rows == 1:
                to_each.add_(g, alpha=1 / width)
                to_peaks.addcdiv_(g, ties)
                continue
            highest = _to_rows(F.max_pool2d(peaks, (rows, 1)), rows)
            reaches = torch.eq(peaks, highest, out=torch.empty_like(peaks))
            band_ties = F.avg_pool2d(reaches * ties, (rows, 1), divisor_override=1)
            to_each.add_(_to_rows(g, rows), alpha=1 / (rows * width))
            to_peaks.addcmul_(reaches, _to_rows(g / band_ties, rows))  # split evenly, as `amax` does
        return torch.addcmul(to_each, at_peak, to_peaks, out=at_peak), None


def _of_rows(pool: Any, of_rows: Tensor, rows: int) -> Tensor:
    return of_rows if rows == 1 else pool(of_rows, (rows, 1))


def _to_rows(of_bands: Tensor, rows: int) -> Tensor:
    """Each band's value for each of its rows: [F, C, B, 1] -> [F, C, B rows, 1]."""
    return to_maps(to_pixels(of_bands)[:, :, None].expand(-1, -1, rows, -1, -1).flatten(1, 2))
