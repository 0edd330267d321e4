"""A convolution for inference, with the batch norm after it folded into its weights. It has no gradient."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gait_kernels.backbone.batch_norm.op import Normalization, bias_coefficients
from gait_kernels.backbone.convolution import Conv, convolve_pixels, split_geometry
from gait_kernels.backbone.horizontal_pool import op as horizontal_pool
from gait_kernels.backbone.maps import to_maps, to_pixels
from gait_kernels.backbone.max_pool.reference import max_pool
from gait_kernels.backbone.norm_activation import op as norm_activation
from gait_kernels.backbone.norm_activation.reference import activate_
from gait_kernels.backbone.norm_add import op as norm_add
from gait_kernels.backbone.stem import op as stem
from gait_kernels.backend import dispatch, is_eager_cpu, uses_triton
from gait_kernels.cpu import packed, winograd
from gait_kernels.cpu.int8 import Grid, Int8


class FoldedLayer(NamedTuple):
    conv: Conv
    coefficients: Tensor  # the bias, as the kernels take it
    on_cpu: packed.Packed | winograd.Winograd | Int8 | None  # the same convolution, made ready for a CPU

    def convolve(self, maps: Tensor, slope: float = 1.0) -> Tensor:
        """The convolution and the norm, and LeakyReLU(slope)."""
        ready = self.on_cpu if is_eager_cpu(maps) else None
        if ready is not None and (
            not isinstance(ready, winograd.Winograd) or winograd.suits(*maps.shape[2:])
        ):
            return ready(maps, slope)
        return activate_(self.conv.apply(maps), slope)

    def activate(self, maps: Tensor, slope: float, pool: int) -> Tensor:
        """The convolution and the norm, LeakyReLU(slope), and a max pool whose window has the side `pool`."""
        is_first = stem.is_stem(maps, self.conv) and uses_triton(maps.device, products=True)
        in_triton = _stem_in_triton if is_first else _activate_in_triton
        maps = dispatch(in_triton, _activate, maps, self, slope, pool == 2)
        return max_pool(maps, 3) if pool == 3 else maps

    def add_activate(self, maps: Tensor, shortcut: Tensor, slope: float) -> Tensor:
        """The convolution and the norm, plus a shortcut of their output's shape, and LeakyReLU(slope)."""
        return dispatch(_add_in_triton, _add, maps, self, shortcut, slope)

    def pool_bands(self, maps: Tensor, slope: float, steps: int, bands: Sequence[int]) -> Tensor:
        """The convolution, the norm, LeakyReLU and horizontal pooling: [N T, C, H, W] -> [N, P, T, C']."""
        return dispatch(_bands_in_triton, _bands, maps, self, slope, steps, bands)

    def onto(self, grid: Grid, maps: Tensor, pool: int) -> Tensor:
        """From one int8 layer to the next: `activate`'s result as uint8, for a `grid` that `saturates`."""
        assert isinstance(self.on_cpu, Int8)
        levels = self.on_cpu.onto(grid, maps)
        return _halve(levels) if pool == 2 else levels


def fewest_values_to_fold(conv: Conv, pooled: bool) -> int:
    """Return how large an input must be for a CPU to gain by folding a norm for that one call."""
    outputs, inputs = conv.weight.shape[0], conv.weight.shape[1] * conv.groups
    shrinks = math.prod(split_geometry(conv.geometry())[0])
    beyond_weights = 2**17 if pooled or winograd.pays_off(conv, 3, 3) else 2**20  # outputs, as measured
    return (beyond_weights + conv.weight.numel()) * inputs * shrinks // outputs


@torch.no_grad()
def fold_layer(
    conv: Conv, norm: Any, size: Sequence[int], dtype: torch.dtype, grid: Grid | None = None
) -> FoldedLayer:
    """Return the layer that gives `dtype`. It takes inputs of any size, and is quickest at `size`.

    `norm` may be None. With the inputs' `grid`, it computes in int8.
    """
    wide = torch.promote_types(dtype, torch.float32)
    weight = conv.weight.to(wide)
    bias = weight.new_zeros(weight.shape[0]) if conv.bias is None else conv.bias.to(wide)
    if norm is not None:
        scale = norm.weight.to(wide) * (norm.running_var.to(wide) + norm.eps).rsqrt()
        weight = weight * scale.view(-1, *[1] * (weight.ndim - 1))
        bias = norm.bias + (bias - norm.running_mean) * scale
    layout = torch.channels_last if weight.ndim == 4 else torch.channels_last_3d
    folded = conv._replace(weight=weight.to(dtype).contiguous(memory_format=layout), bias=bias.to(dtype))
    on_cpu: Any = None
    if grid is not None:
        on_cpu = Int8(conv._replace(weight=weight, bias=bias), grid, dtype)
    elif is_eager_cpu(folded.weight):
        on_cpu = winograd.Winograd(folded) if winograd.pays_off(folded, *size) else packed.Packed(folded)
    return FoldedLayer(folded, bias_coefficients(bias), on_cpu)


def _unbiased(maps: Tensor, layer: FoldedLayer) -> tuple[Any, ...]:
    """Convolve without the bias, which the next kernel adds. cuDNN would add it in a pass of its own."""
    convolved = convolve_pixels(to_pixels(maps), to_pixels(layer.conv.weight), layer.conv.geometry())
    return convolved, *Normalization(layer.coefficients)


def _activate_in_triton(maps: Tensor, layer: FoldedLayer, slope: float, pool: bool) -> Tensor:
    return to_maps(norm_activation.forward(*_unbiased(maps, layer), slope, 1 + pool, None, None, None, [])[0])


def _stem_in_triton(frames: Tensor, layer: FoldedLayer, slope: float, pool: bool) -> Tensor:
    padded, matrix, sizes = stem.operands(frames, layer.conv._replace(bias=None))
    norm = Normalization(layer.coefficients)
    return stem.activate(padded, norm, (None, None), matrix, sizes, 1 + pool, None, slope)[0]


def _add_in_triton(maps: Tensor, layer: FoldedLayer, shortcut: Tensor, slope: float) -> Tensor:
    return to_maps(norm_add.forward(*_unbiased(maps, layer), to_pixels(shortcut), *Normalization(), slope)[0])


def _add(maps: Tensor, layer: FoldedLayer, shortcut: Tensor, slope: float) -> Tensor:
    return activate_(layer.convolve(maps).add_(shortcut), slope)


def _bands_in_triton(
    maps: Tensor, layer: FoldedLayer, slope: float, steps: int, bands: Sequence[int]
) -> Tensor:
    return horizontal_pool.forward(*_unbiased(maps, layer), steps, list(bands), slope)


def _activate(maps: Tensor, layer: FoldedLayer, slope: float, pool: bool) -> Tensor:
    maps = layer.convolve(maps, slope)
    return _halve(maps) if pool else maps


def _halve(maps: Tensor) -> Tensor:
    """A 2x2 max pool. PyTorch's own also finds the indices, but it is the one that an export should hold."""
    if not is_eager_cpu(maps):
        return max_pool(maps, 2)
    pixels = to_pixels(maps)[:, : maps.shape[2] // 2 * 2, : maps.shape[3] // 2 * 2]
    pairs = torch.maximum(pixels[:, ::2], pixels[:, 1::2])
    return to_maps(torch.maximum(pairs[:, :, ::2], pairs[:, :, 1::2]))


def _bands(maps: Tensor, layer: FoldedLayer, slope: float, steps: int, bands: Sequence[int]) -> Tensor:
    """Pool the horizontal bands, all from one pass over each row."""
    pixels = to_pixels(layer.convolve(maps, slope))
    slow_amax = pixels.itemsize == 2 and is_eager_cpu(pixels)  # it takes ten times as long as in fp32
    peaks = reduce(torch.maximum, pixels.unbind(2)) if slow_amax else pixels.amax(dim=2)
    wide, (rows, columns), parts = torch.promote_types(pixels.dtype, torch.float32), pixels.shape[1:3], []
    sums, peaks = pixels.sum(dim=2).to(wide), peaks.to(wide)
    for count in bands:
        own_sums, own_peaks = (x.unflatten(1, (count, -1)) for x in (sums, peaks))
        pair = (peaks, sums) if count == rows else (own_peaks.amax(dim=2), own_sums.mean(dim=2))
        parts.append(torch.add(*pair, alpha=1 / columns))
    features = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
    return features.to(pixels.dtype).unflatten(0, (-1, steps)).transpose(1, 2)
