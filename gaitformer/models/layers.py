"""Small pieces that several models are built from."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gait_kernels.backbone.horizontal_pool.reference import pool_bands
from gait_kernels.backbone.maps import SLOPE, to_maps, to_pixels
from gait_kernels.clips import fill_padding
from gait_kernels.maximum import maximum
from gaitformer.errors import InputError

Conv = TypeVar("Conv", nn.Conv2d, nn.Conv3d)
Widths = Sequence[Sequence[int]]
PAPER_STAGES = ((32, 32), (64, 64), (128, 128, 256, 256))
SMALL_STAGES = ((32, 32), (64, 64), (128, 128))  # GaitSet's for CASIA-B


class Steps(NamedTuple):
    """Values at each step of time. A step is a frame, unless the backbone merges frames."""

    values: Tensor  # maps [N, T, C, H, W], or the features of body parts [N, P, T, C]
    frame_numbers: Tensor  # [N, T]
    lengths: Tensor | None  # [N], the steps before the padding


def as_maps(frames: Tensor) -> Tensor:
    """[N, T, H, W] -> [N T, 1, H, W], with strides that make a convolution's output channels-last."""
    return to_maps(frames.reshape(-1, *frames.shape[2:], 1))


def max_over_time(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Take the maximum over time without the padding: [N, _, T, ...] -> [N, _, 1, ...]."""
    return maximum(fill_padding(x, lengths, -torch.inf), 2).unsqueeze(2)


def mean_over_time(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Take the mean over time without the padding: [N, _, T, ...] -> [N, _, 1, ...]."""
    if lengths is None:
        return x.mean(dim=2, keepdim=True)
    return fill_padding(x, lengths).sum(dim=2, keepdim=True) / lengths.view(-1, *[1] * (x.ndim - 1))


def compute_dtype(weight: Tensor) -> torch.dtype:
    """What a layer with this weight computes in: autocast's dtype where that applies, else its own."""
    cast = torch.is_autocast_enabled(weight.device.type) and weight.dtype != torch.float64
    return torch.get_autocast_dtype(weight.device.type) if cast else weight.dtype


def xavier(conv: Conv) -> Conv:
    """Initialise a layer by Xavier's rule. Without a norm, a signal fades under PyTorch's default."""
    nn.init.xavier_uniform_(conv.weight)
    return conv


class SubsamplingConv(nn.Conv2d):
    """A strided 1x1 convolution. With 2 to 7 input channels, oneDNN's own backward crashes on AVX2 CPUs."""

    def forward(self, input: Tensor) -> Tensor:
        return F.conv2d(input[:, :, :: self.stride[0], :: self.stride[1]], self.weight, self.bias)


def frame_conv(channels: int, width: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    """Build a 2D convolution without a bias, padded with zeros by half the kernel."""
    kind = SubsamplingConv if size == 1 and stride > 1 and channels < 8 else nn.Conv2d
    return xavier(kind(channels, width, size, stride, size // 2, bias=False))


class Conv3d(nn.Conv3d):
    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu and compute_dtype(self.weight) == torch.bfloat16 and input.shape[2] == 2:
            # For exactly two steps, oneDNN's weight gradient reads memory that it never wrote.
            return super().forward(F.pad(input, (0, 0, 0, 0, 0, 1)))[:, :, :2]
        return super().forward(input)


def clip_conv(
    channels: int, width: int, size: tuple[int, int, int] = (3, 3, 3), stride: int = 1
) -> nn.Conv3d:
    """Build a padded 3D convolution without a bias, for [N, C, T, H, W]. Time is never strided."""
    padding = size[0] // 2, size[1] // 2, size[2] // 2
    return xavier(Conv3d(channels, width, size, (1, stride, stride), padding, bias=False))


def check_stages(stages: Widths, stem_stride: int, least: int = 1) -> None:
    if len(stages) < least or any(not widths or min(widths) < 1 for widths in stages):
        raise InputError(f"model.stages must be at least {least} lists of positive widths, got {stages}")
    if stem_stride < 1:
        raise InputError(f"model.stem_stride must be at least 1, got {stem_stride}")


def check_bands(name: str, counts: Sequence[int], rows: int) -> None:
    if not counts or any(count < 1 or rows % count for count in counts):
        raise InputError(f"model.{name} must each divide the backbone's {rows} rows, got {list(counts)}")


def bands_of_stages(local_bands: Sequence[int], stages: Widths) -> Sequence[int]:
    """The bands of the local convolutions in each stage after the first. By default there is one."""
    if local_bands and len(local_bands) != len(stages) - 1:
        raise InputError(
            f"model.local_bands needs a number for each stage after the first, got {local_bands}"
        )
    return local_bands or [1] * (len(stages) - 1)


class Bands(nn.Module):
    """Horizontal pooling: maps [N, T, C, H, W] -> [N, P, T, C].

    The height is cut into each of `counts` numbers of bands. A band is one body part, and gives mean + max.
    """

    def __init__(self, counts: Sequence[int]) -> None:
        super().__init__()
        self.counts = counts

    def forward(self, maps: Tensor) -> Tensor:
        check_bands("bands", self.counts, maps.shape[3])
        return pool_bands(maps.flatten(0, 1), maps.shape[1], self.counts)


class Peak(nn.Module):
    """Each pixel's maximum over time: maps [N, T, C, H, W] -> [N, 1, C, H, W], channels-last."""

    def forward(self, maps: Tensor, lengths: Tensor | None = None) -> Tensor:
        return max_over_time(maps.movedim(2, 4)[:, None], lengths)[:, 0].movedim(4, 2)


class PlainStage(nn.Module):
    """Convolutions with LeakyReLU and no norm, as in GaitSet and GaitPart: [F, C, H, W] -> [F, C', H, W].

    With several `bands` they are focal: each band is padded on its own. With a `stem_stride`, the first
    convolution is 5x5 and has that stride.
    """

    def __init__(self, channels: int, widths: Sequence[int], bands: int = 1, stem_stride: int = 0) -> None:
        super().__init__()
        self.bands, self.convs, self.activation = bands, nn.ModuleList(), nn.LeakyReLU(SLOPE, inplace=True)
        size, stride = (5, stem_stride) if stem_stride else (3, 1)
        for width in widths:
            self.convs.append(frame_conv(channels, width, size, stride))
            channels, size, stride = width, 3, 1

    def forward(self, maps: Tensor) -> Tensor:
        maps = self.cut(maps)
        for conv in self.convs:
            maps = self.activation(conv(maps))
        return self.join(maps)

    def cut(self, maps: Tensor) -> Tensor:
        """Make each band a frame of its own. Channels-last maps are not copied."""
        check_bands("local_bands", [self.bands], maps.shape[2])
        return to_maps(to_pixels(maps).unflatten(1, (self.bands, -1)).flatten(0, 1))

    def join(self, maps: Tensor) -> Tensor:
        return to_maps(to_pixels(maps).unflatten(0, (-1, self.bands)).flatten(1, 2))


def later_stages(stages: Widths, local_bands: Sequence[int] = ()) -> list[PlainStage]:
    """The plain stages after the first."""
    inputs, bands = [widths[-1] for widths in stages[:-1]], bands_of_stages(local_bands, stages)
    return [PlainStage(*sizes) for sizes in zip(inputs, stages[1:], bands, strict=True)]
