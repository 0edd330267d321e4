"""A 3x3 convolution for inference on a CPU, with a quarter of the multiplications: Winograd's F(4x4, 3x3).

Each 4x4 tile of the output comes from 36 products for a pair of channels, in place of 144. Those products are
one 1x1 convolution with 36 groups, so oneDNN runs them: on AMD's Zen 5, `torch.bmm` is far slower.
"""

import torch
from torch import Tensor

from gait_kernels.backbone.convolution import Conv
from gait_kernels.backbone.maps import to_maps, to_pixels
from gait_kernels.backbone.norm_activation.reference import activate_
from gait_kernels.cpu.packed import Packed, has_onednn

_TILE = 4
_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)  # and infinity. In fp32 these err less than 0, +-1, +-2
_SIZE = len(_POINTS) + 1


def _evaluation(terms: int) -> Tensor:
    """A polynomial's coefficients -> its values at the points, and its leading coefficient."""
    powers = torch.tensor(_POINTS, dtype=torch.float64)[:, None] ** torch.arange(terms)
    return torch.cat([powers, torch.eye(terms, dtype=torch.float64)[-1:]])


def pays_off(conv: Conv, height: int, width: int) -> bool:
    """Whether Winograd's algorithm is quicker: in fp32, for many channels and small maps."""
    outputs, inputs, *size = conv.weight.shape
    usual = size == [3, 3] and conv.geometry() == [1] * 7 and conv.weight.dtype == torch.float32
    wide = outputs >= 128 and inputs >= 64 and outputs % 16 == inputs % 16 == 0
    return usual and wide and suits(height, width) and has_onednn(torch.float32)


def suits(height: int, width: int) -> bool:
    return min(height, width) >= 3 and height * width <= 256


class Winograd:
    """Runs a 3x3 `conv` that has a bias, a stride of 1 and a padding of 1."""

    def __init__(self, conv: Conv) -> None:
        assert conv.bias is not None
        into, back, taps = _evaluation(_SIZE).inverse().T, _evaluation(_TILE).T, _evaluation(3)
        ones = back.pinverse().sum(dim=1)  # values at the points that stand for a tile of ones
        weight = torch.kron(taps, taps).to(conv.weight) @ conv.weight.permute(2, 3, 0, 1).reshape(9, -1)
        bias = torch.kron(ones, ones).to(conv.bias)[:, None] * conv.bias
        self._products = Packed(Conv(weight.view(bias.numel(), -1, 1, 1), bias.flatten(), groups=_SIZE**2))
        self._into, self._back = (x.to(conv.weight).contiguous() for x in (into, back))

    def __call__(self, maps: Tensor, slope: float = 1.0) -> Tensor:
        """The convolution, and then LeakyReLU(slope): [F, C, H, W] -> [F, O, H, W], channels-last."""
        frames, channels, height, width = maps.shape
        x = self._spread(to_pixels(maps).reshape(-1, width, channels))
        x = self._spread(x.view(-1, height, _SIZE * channels))
        x = to_pixels(self._products(to_maps(x.view(1, -1, 1, _SIZE**2 * channels))))
        outputs, tiles = x.shape[3] // _SIZE**2, (-(-height // _TILE), -(-width // _TILE))
        for rest in (_SIZE * outputs, outputs):  # back to pixels: along the height, and then the width
            x = self._back.expand(x.numel() // (_SIZE * rest), -1, -1).bmm(x.reshape(-1, _SIZE, rest))
        x = (
            x.view(*tiles, frames, _TILE, _TILE, outputs)
            .permute(2, 0, 3, 1, 4, 5)
            .flatten(3, 4)
            .flatten(1, 2)
        )
        return to_maps(activate_(x, slope)[:, :height, :width])

    def _spread(self, x: Tensor) -> Tensor:
        """Along one axis, from pixels to points: [B, length, R] -> [tiles, B, 6, R]."""
        starts = range(-1, x.shape[1] - 1, _TILE)
        points = x.new_empty(len(starts), len(x), _SIZE, x.shape[2])
        for start, tile in zip(starts, points, strict=True):
            first, stop = (
                max(start, 0),
                min(start + _SIZE, x.shape[1]),
            )  # the padding is zero, so it is left out
            into = self._into[:, first - start : stop - start]
            torch.bmm(into.expand(len(x), -1, -1), x[:, first:stop], out=tile)
        return points
