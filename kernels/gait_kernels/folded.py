"""A convolution for inference, with the batch norm after it folded into its weights. It has no gradient."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gait_kernels.backend import dispatch
from gait_kernels.batch_norm.op import Normalization, bias_coefficients
from gait_kernels.horizontal_pool import op as horizontal_pool
from gait_kernels.maps import to_maps, to_pixels
from gait_kernels.norm_activation import op as norm_activation
from gait_kernels.norm_activation.reference import activate_
from gait_kernels.norm_add import op as norm_add
from gait_kernels.winograd import Winograd, pays_off, transform


class FoldedLayer(NamedTuple):
    weight: Tensor
    bias: Tensor
    coefficients: Tensor  # the bias, as the kernels take it
    geometry: tuple[Any, ...]  # stride, padding, dilation and groups
    winograd: Winograd | None  # the weight again, where that is quicker on a CPU

    def convolve(self, maps: Tensor) -> Tensor:
        """The convolution and the norm."""
        if self.winograd is None or torch.compiler.is_compiling():
            return F.conv2d(maps, self.weight, self.bias, *self.geometry)
        return self.winograd.convolve(maps).add_(self.bias[:, None, None])

    def activate(self, maps: Tensor, slope: float, pool: bool) -> Tensor:
        """The convolution and the norm, LeakyReLU(slope), and a 2x2 max pool if `pool`."""
        return dispatch(_activate_in_triton, _activate, maps, self, slope, pool)

    def add_activate(self, maps: Tensor, shortcut: Tensor, slope: float) -> Tensor:
        """The convolution and the norm, plus a shortcut of their output's shape, and LeakyReLU(slope)."""
        return dispatch(_add_in_triton, _add, maps, self, shortcut, slope)

    def pool_bands(self, maps: Tensor, slope: float, steps: int, bands: Sequence[int]) -> Tensor:
        """The convolution, the norm, LeakyReLU and horizontal pooling: [N T, C, H, W] -> [N, P, T, C']."""
        return dispatch(_bands_in_triton, _bands, maps, self, slope, steps, bands)


@torch.no_grad()
def fold_layer(conv: nn.Conv2d, norm: Any, size: Sequence[int], dtype: torch.dtype) -> FoldedLayer:
    """For inputs of the height and width `size`, to compute in `dtype`. `conv` pads with zeros."""
    wide = torch.promote_types(dtype, torch.float32)
    scale = norm.weight.to(wide) * (norm.running_var.to(wide) + norm.eps).rsqrt()
    weight = (
        (conv.weight * scale[:, None, None, None]).to(dtype).contiguous(memory_format=torch.channels_last)
    )
    bias = norm.bias - (norm.running_mean if conv.bias is None else norm.running_mean - conv.bias) * scale
    geometry = conv.stride, conv.padding, conv.dilation, conv.groups
    quicker = geometry == ((1, 1), (1, 1), (1, 1), 1) and not torch.compiler.is_compiling()
    winograd = transform(weight, *size) if quicker and pays_off(weight, *size) else None
    return FoldedLayer(weight, bias.to(dtype), bias_coefficients(bias), geometry, winograd)


def _unbiased(maps: Tensor, layer: FoldedLayer) -> tuple[Any, ...]:
    """cuDNN would add the bias in a pass of its own, so the kernel that follows adds it."""
    return to_pixels(F.conv2d(maps, layer.weight, None, *layer.geometry)), *Normalization(layer.coefficients)


def _activate_in_triton(maps: Tensor, layer: FoldedLayer, slope: float, pool: bool) -> Tensor:
    return to_maps(norm_activation.forward(*_unbiased(maps, layer), slope, 1 + pool, None, None, None, [])[0])


def _add_in_triton(maps: Tensor, layer: FoldedLayer, shortcut: Tensor, slope: float) -> Tensor:
    return to_maps(norm_add.forward(*_unbiased(maps, layer), to_pixels(shortcut), *Normalization(), slope))


def _add(maps: Tensor, layer: FoldedLayer, shortcut: Tensor, slope: float) -> Tensor:
    return activate_(layer.convolve(maps).add_(shortcut), slope)


def _bands_in_triton(
    maps: Tensor, layer: FoldedLayer, slope: float, steps: int, bands: Sequence[int]
) -> Tensor:
    return horizontal_pool.forward(*_unbiased(maps, layer), steps, list(bands), slope)


def _activate(maps: Tensor, layer: FoldedLayer, slope: float, pool: bool) -> Tensor:
    """The pool comes before the activation, and keeps no indices."""
    maps = layer.convolve(maps)
    if pool:
        pixels = to_pixels(maps)[:, : maps.shape[2] // 2 * 2, : maps.shape[3] // 2 * 2]
        pairs = torch.maximum(pixels[:, ::2], pixels[:, 1::2])
        maps = to_maps(torch.maximum(pairs[:, :, ::2], pairs[:, :, 1::2]))
    return F.leaky_relu_(maps, slope) if slope else F.relu_(maps)


def _bands(maps: Tensor, layer: FoldedLayer, slope: float, steps: int, bands: Sequence[int]) -> Tensor:
    """All bands come from one pass over each row."""
    pixels = to_pixels(_activate(maps, layer, slope, False))
    means, peaks = pixels.mean(dim=2), pixels.amax(dim=2)
    parts = [means.unflatten(1, (n, -1)).mean(dim=2) + peaks.unflatten(1, (n, -1)).amax(dim=2) for n in bands]
    return torch.cat(parts, dim=1).unflatten(0, (-1, steps)).transpose(1, 2)
