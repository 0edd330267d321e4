"""A convolution in int8 on a CPU, run by oneDNN: unsigned inputs, signed weights and 32-bit sums."""

from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gait_kernels.backbone.convolution import Conv, split_geometry
from gait_kernels.backbone.maps import to_maps, to_pixels
from gait_kernels.backbone.norm_activation.reference import activate_
from gait_kernels.cpu.packed import Reordered

_TOP = 255
_HEADROOM = 1.5  # for inputs larger than any in the samples
_NARROWEST = 1 / 4  # of the widest channel's range, for a channel that the samples hardly stirred
_NEGLIGIBLE = 0.03  # the share of the samples' norm that negative values may have, and still be taken for 0


class Grid(NamedTuple):
    """The 256 values that each channel of a convolution's input is rounded to: (0..255 - zero) * step."""

    step: Tensor  # [C]
    zero: int
    mean: Tensor  # [C], of the samples
    rounded_mean: Tensor

    def saturates(self, slope: float | None) -> bool:
        """Whether rounding to the grid gives the same with LeakyReLU(slope) before it as without."""
        return slope is None or self.zero == 0

    def round(self, maps: Tensor) -> Tensor:
        """Floats [F, C, ...] -> channels-last uint8."""
        return to_maps(_levels(to_pixels(maps), self.step, self.zero).contiguous())


def _levels(pixels: Tensor, step: Tensor, zero: int) -> Tensor:
    rows, factors = (
        pixels.flatten(-2),
        (1 / step).repeat(pixels.shape[-2]),
    )  # vectorised, for few channels too
    scaled = torch.addcmul(step.new_full([1], zero + 0.5), rows, factors).clamp_(0, _TOP).view(pixels.shape)
    return scaled.to(torch.int16).to(torch.uint8)  # PyTorch takes seven times as long to do it in one step


def fit_grid(samples: Tensor) -> Grid:
    """Choose each channel's grid from finite samples [M, C] of a convolution's input.

    What a LeakyReLU lets through below 0 is mostly less than half a step, so such an input gets no negative
    values. The layer before it can then write the integers itself, since they saturate at 0.
    """
    low, high = -samples.amin(dim=0).clamp(max=0), samples.amax(dim=0).clamp(min=0)
    if samples.clamp(max=0).norm() <= _NEGLIGIBLE * samples.norm():
        zero, step = 0, high / (_TOP // _HEADROOM)
    else:
        zero = int((_TOP * low.max() / (low.max() + high.max())).round().clamp(2, _TOP - 2))
        step = torch.maximum(low / (zero // _HEADROOM), high / ((_TOP - zero) // _HEADROOM))
    step = step.clamp(min=_NARROWEST * step.max().item() or 1.0)
    rounded_mean = (_levels(samples, step, zero).float().mean(dim=0) - zero) * step
    return Grid(step, zero, samples.mean(dim=0), rounded_mean)


def _round_taps(weight: Tensor) -> Tensor:
    """Round [O, taps, C] so that each sum over the taps is rounded too: a flat region sees only that sum."""
    rounded = weight.round()
    for _ in range(weight.shape[1] // 2):
        error = weight - rounded
        missing = error.sum(dim=1, keepdim=True).round().clamp(-1, 1)
        if not missing.any():
            break
        rounded.scatter_add_(1, (error * missing).max(dim=1, keepdim=True).indices, missing)
    return rounded


class Int8:
    """A 2D or 3D `conv` in fp32 with one group, for inputs on `grid`. Its floats come out in `dtype`."""

    def __init__(self, conv: Conv, grid: Grid, dtype: torch.dtype, limit: int | None = None) -> None:
        self.conv, self.grid, self.dtype, self._weights = conv, grid, dtype, (Reordered(), Reordered())
        weight, limit = to_pixels(conv.weight).flatten(1, -2), limit or weight_limit()  # [O, taps, C]
        stepped = weight * grid.step
        self._scale = stepped.abs().amax(dim=(1, 2)).clamp(min=1e-30) / limit
        integers = _round_taps(stepped / self._scale[:, None, None]).clamp_(-limit, limit)
        self._integers = conv._replace(
            weight=integers.mT.reshape(conv.weight.shape).to(torch.int8).contiguous()
        )
        self._paired, self._zeros = (
            _on_column_pairs(self._integers),
            torch.zeros(len(weight), dtype=torch.long),
        )
        # A silhouette is mostly background, whose rounding errors are all alike. The bias makes up for them.
        self._bias = (weight.sum(dim=1) * grid.mean).sum(dim=1) + (0 if conv.bias is None else conv.bias)
        self._bias -= (integers.sum(dim=1) * grid.rounded_mean / grid.step).sum(dim=1) * self._scale

    def __call__(self, maps: Tensor, slope: float = 1.0) -> Tensor:
        """The convolution and LeakyReLU(slope). `maps` are floats, or uint8 on this layer's grid."""
        return activate_(self._run(maps, self._scale, self._bias, 0, self.dtype), slope)

    def onto(self, grid: Grid, maps: Tensor) -> Tensor:
        """The convolution, rounded to the next layer's grid."""
        return self._run(maps, self._scale / grid.step, self._bias / grid.step, grid.zero, None)

    def _run(self, maps: Tensor, scale: Tensor, bias: Tensor, zero: int, dtype: torch.dtype | None) -> Tensor:
        levels, conv = maps if maps.dtype == torch.uint8 else self.grid.round(maps), self._integers
        if self._paired is not None and levels.shape[3] % 2 == 0:
            pixels = to_pixels(levels)
            levels, conv = to_maps(pixels.reshape(*pixels.shape[:2], -1, 2 * pixels.shape[3])), self._paired
        onednn, geometry, own = torch.ops.onednn, (*split_geometry(conv.geometry()), 1), self.grid.zero
        reorder = partial(onednn.qconv_prepack, conv.weight, scale, 1.0, own, *geometry, levels.shape)
        weight = self._weights[conv is self._paired].for_input(levels, reorder)
        output: Any = 1.0, zero, dtype, "none", (), None  # its scale, zero and type, and no activation
        return onednn.qconv_pointwise(levels, 1.0, own, weight, scale, self._zeros, bias, *geometry, *output)


def _on_column_pairs(conv: Conv) -> Conv | None:
    """Return the same convolution for an input whose neighbouring columns are joined as channels, if it pays.

    The processor multiplies four input channels at once, so a first layer with one or two wastes the rest.
    """
    (*_, channels, _, taps), (stride, padding, dilation) = conv.weight.shape, split_geometry(conv.geometry())
    if conv.weight.ndim != 4 or channels > 2 or (stride[1], padding[1] % 2, dilation[1]) != (2, 0, 1):
        return None
    pixels = F.pad(to_pixels(conv.weight), (0, 0, 0, taps % 2))
    weight = to_maps(pixels.reshape(*pixels.shape[:2], -1, 2 * channels)).contiguous()
    return Conv(weight, None, (stride[0], 1), (padding[0], padding[1] // 2), dilation)


@cache
def weight_limit() -> int:
    """The largest weight. Without VNNI, oneDNN adds two products in 16 bits, so the weights get only 7."""
    ones = torch.ones(16, 16, 3, 3)
    layer = Int8(Conv(ones), Grid(ones[0, :, 0, 0], 0, *torch.zeros(2, 16)), torch.float32, limit=127)
    return 127 if layer(_TOP * ones).min() > 0.99 * _TOP * ones[0].numel() else 63
