"""How the stem's kernels see the frames: padded, and cut into patches that vector loads can read.

A pixel's own patch is a few short, unaligned runs of values. So up to four neighbouring output pixels form a
group, and share one wide patch: an aligned segment from each line of the frames that they read. The kernels
multiply it by a banded matrix, which holds the convolution's weights once for each pixel of the group.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from gait_kernels.backbone.convolution import split_geometry

_VECTOR = 4  # values in one load. Wider groups would allow wider loads, but their patches outgrow a tile


class Patches(NamedTuple):
    """A kernel's constants. Distances within the padded frames are in values, with the channels last."""

    inputs: int  # channels of the frames
    channels: int  # of the output
    length: int  # of one pixel's patch
    group: int  # pixels
    segment: int  # values that a group reads from each line
    lines: int  # one for each of the convolution's taps in time and height
    kernel_rows: int
    kernel_columns: int
    column_stride: int
    column_dilation: int
    out_rows: int
    out_groups: int  # in a row
    time_stride: int
    frame_size: int
    next_row: int  # from one output row's patch to the next one's
    next_group: int
    tap_down: int  # from one line of a patch to the one below
    tap_later: int


def _grouping(inputs: int, kernel: int, stride: int, dilation: int, width: int) -> tuple[int, int]:
    """The pixels in a group, and the values in its segment, for an output of this `width`."""
    group = next(n for n in (4, 2, 1) if n == 1 or (width % n == 0 and n * stride * inputs <= _VECTOR))
    return group, _whole_vectors(((group - 1) * stride + (kernel - 1) * dilation + 1) * inputs)


def _whole_vectors(values: int) -> int:
    return (values + _VECTOR - 1) // _VECTOR * _VECTOR


def pad_frames(pixels: Tensor, kernel: Sequence[int], geometry: Sequence[int], out: Sequence[int]) -> Tensor:
    """[F, ..., W, C] -> [F, ..., W', C], with the convolution's zeros, and room for the last segment."""
    (*_, stride), (*outer, left), (*_, dilation) = split_geometry(geometry)
    width, inputs = pixels.shape[-2:]
    group, segment = _grouping(inputs, kernel[-1], stride, dilation, out[-1])
    padded_width = _whole_vectors((out[-1] - group) * stride + (segment + inputs - 1) // inputs)
    sides = [side for padding in reversed(outer) for side in (padding, padding)]
    return F.pad(pixels, (0, 0, left, padded_width - width - left, *sides)).contiguous()


def describe_patches(
    padded: Tensor, channels: int, kernel: Sequence[int], geometry: Sequence[int], out: Sequence[int]
) -> Patches:
    """For what `pad_frames` returned. The length of a 3D clip is left out, so a new one compiles nothing."""
    strides, _, dilations = ([1, *x][-3:] for x in split_geometry(geometry))
    height, width, inputs = padded.shape[-3:]
    group, segment = _grouping(inputs, kernel[-1], strides[2], dilations[2], out[-1])
    return Patches(
        inputs=inputs,
        channels=channels,
        length=math.prod(kernel) * inputs,
        group=group,
        segment=segment,
        lines=math.prod(kernel[:-1]),
        kernel_rows=kernel[-2],
        kernel_columns=kernel[-1],
        column_stride=strides[2],
        column_dilation=dilations[2],
        out_rows=out[-2],
        out_groups=out[-1] // group,
        time_stride=strides[0],
        frame_size=height * width * inputs,
        next_row=strides[1] * width * inputs,
        next_group=group * strides[2] * inputs,
        tap_down=dilations[1] * width * inputs,
        tap_later=dilations[0] * height * width * inputs,
    )
