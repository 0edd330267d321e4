"""A backbone for inference, with each norm folded into the convolution before it. It has no gradient."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gait_kernels.backend import dispatch
from gait_kernels.batch_norm.op import Normalization, bias_coefficients
from gait_kernels.horizontal_pool import op as horizontal_pool
from gait_kernels.maps import SLOPE, to_maps, to_pixels
from gait_kernels.norm_activation import op as norm_activation
from gait_kernels.winograd import Winograd, pays_off, transform


class FoldedLayer(NamedTuple):
    """A convolution, its bias, LeakyReLU, and a 2x2 max pool if `pool`."""

    weight: Tensor
    bias: Tensor
    coefficients: Tensor  # the bias, as the kernels take it
    stride: tuple[int, ...]
    pool: bool
    winograd: Winograd | None  # the weight again, where that is quicker on a CPU

    def convolve(self, maps: Tensor, bias: Tensor | None) -> Tensor:
        return F.conv2d(maps, self.weight, bias, self.stride, self.weight.shape[2] // 2)


@torch.no_grad()
def fold_layer(
    conv: nn.Conv2d, norm: Any, pool: bool, size: Sequence[int], dtype: torch.dtype
) -> FoldedLayer:
    """`conv` has no bias, and is padded by half its width; `size` is its output's height and width."""
    wide = torch.promote_types(dtype, torch.float32)
    scale = norm.weight.to(wide) * (norm.running_var.to(wide) + norm.eps).rsqrt()
    weight = (
        (conv.weight * scale[:, None, None, None]).to(dtype).contiguous(memory_format=torch.channels_last)
    )
    bias = norm.bias - norm.running_mean * scale
    quicker = conv.stride == (1, 1) and pays_off(weight, *size) and not torch.compiler.is_compiling()
    winograd = transform(weight, *size) if quicker else None
    return FoldedLayer(weight, bias.to(dtype), bias_coefficients(bias), conv.stride, pool, winograd)


@torch.no_grad()
def encode_folded(maps: Tensor, layers: Sequence[FoldedLayer], steps: int, bands: Sequence[int]) -> Tensor:
    """The layers, then horizontal pooling: [N T, C, H, W] -> [N, P, T, C']. The last layer has no pool."""
    return dispatch(_in_triton, _in_pytorch, maps.to(layers[0].weight.dtype), layers, steps, bands)


def _in_triton(maps: Tensor, layers: Sequence[FoldedLayer], steps: int, bands: Sequence[int]) -> Tensor:
    """cuDNN would add the bias in a pass of its own, so the kernel that follows adds it."""
    for layer in layers[:-1]:
        pixels = to_pixels(layer.convolve(maps, None))
        maps = to_maps(norm_activation.forward(pixels, *Normalization(layer.coefficients), layer.pool, None))
    pixels = to_pixels(layers[-1].convolve(maps, None))
    return horizontal_pool.forward(pixels, *Normalization(layers[-1].coefficients), steps, list(bands))


def _in_pytorch(maps: Tensor, layers: Sequence[FoldedLayer], steps: int, bands: Sequence[int]) -> Tensor:
    """Pools come before the activation, without indices, and all bands from one pass over each row."""
    for layer in layers:
        if layer.winograd is None:
            maps = layer.convolve(maps, layer.bias)
        else:
            maps = layer.winograd.convolve(maps).add_(layer.bias[:, None, None])
        if layer.pool:
            pixels = to_pixels(maps)[:, : maps.shape[2] // 2 * 2, : maps.shape[3] // 2 * 2]
            pairs = torch.maximum(pixels[:, ::2], pixels[:, 1::2])
            maps = to_maps(torch.maximum(pairs[:, :, ::2], pairs[:, :, 1::2]))
        maps = F.leaky_relu_(maps, SLOPE)
    means, peaks = to_pixels(maps).mean(dim=2), to_pixels(maps).amax(dim=2)
    parts = [means.unflatten(1, (n, -1)).mean(dim=2) + peaks.unflatten(1, (n, -1)).amax(dim=2) for n in bands]
    return torch.cat(parts, dim=1).unflatten(0, (-1, steps)).transpose(1, 2)
