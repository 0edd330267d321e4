"""Describes a convolution, and runs one inside another operator so that its input need not be saved.

An operator "spans" the convolution that reads its output. cuDNN computes most of those. In the
backward, the operator's first kernel writes the convolution's input again, in a pass that it makes anyway.
That kernel also adds the gradient from the output's other reader, if it has one.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gait_kernels.backbone.maps import to_maps, to_pixels
from gait_kernels.backbone.narrow_convolution import op as narrow
from gait_kernels.backend import without_autocast
from gait_kernels.clips import check_device
from gait_kernels.launch import refuse_forward_mode


class Conv(NamedTuple):
    """A 2D or 3D convolution with zero padding. The fields are the arguments of `F.conv2d`, in order."""

    weight: Tensor
    bias: Tensor | None = None
    stride: int | Sequence[int] = 1
    padding: int | Sequence[int] = 0
    dilation: int | Sequence[int] = 1
    groups: int = 1

    def geometry(self) -> list[int]:
        """Each axis's stride, then each one's padding and dilation, then the groups: what operators take."""
        axes = self.weight.ndim - 2
        sizes = [[x] if isinstance(x, int) else list(x) for x in (self.stride, self.padding, self.dilation)]
        return [n for size in sizes for n in (size * axes if len(size) == 1 else size)] + [self.groups]

    def output_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the shape [F, O, ...] of the output for an input of the shape [F, C, ...]."""
        return shape[0], self.weight.shape[0], *output_size(shape[2:], self.weight.shape[2:], self.geometry())

    def apply(self, maps: Tensor) -> Tensor:
        """Convolve in the dtype of `maps`."""
        bias = None if self.bias is None else self.bias.to(maps.dtype)
        return torch.convolution(
            maps, self.weight.to(maps.dtype), bias, *convolution_arguments(self.geometry())
        )


class Fork:
    """Takes the place of the next convolution, for an output that has two other readers.

    An operation then returns its output twice, in the same memory: give one to each reader, and change
    neither in place. The kernels add the two gradients as they read them, which saves autograd a pass.
    """

    def apply(self, maps: Tensor) -> Tensor:
        return maps


Next = Conv | Fork | None  # what reads an operation's output


def as_conv(conv: Tensor | Conv) -> Conv:
    """Return a `Conv`. A bare weight stands for the convolution that keeps the size of its input."""
    if isinstance(conv, Conv):
        return conv
    if any(size % 2 == 0 for size in conv.shape[2:]):
        raise ValueError(f"a bare conv weight must be [O, C, k, k] with k odd, got {list(conv.shape)}")
    return Conv(conv, padding=[size // 2 for size in conv.shape[2:]])


def check_conv(conv: Next, shape: Sequence[int], maps: Tensor) -> None:
    """Check that `conv` can read maps of `shape` on the device of `maps`."""
    if not isinstance(conv, Conv):
        return
    weight, geometry = conv.weight, conv.geometry()
    check_device("conv", weight, maps)
    if weight.ndim != len(shape) or weight.shape[1] * conv.groups != shape[1] or 0 in weight.shape:
        raise ValueError(f"a conv weight {list(weight.shape)} does not fit maps {list(shape)}")
    if conv.bias is not None and conv.bias.shape != weight.shape[:1]:
        raise ValueError(f"conv's bias must be [{weight.shape[0]}], got {list(conv.bias.shape)}")
    stride, padding, dilation = split_geometry(geometry)
    if len(geometry) != 3 * weight.ndim - 5 or min(*stride, *dilation) < 1 or min(padding) < 0:
        raise ValueError("conv needs a stride >= 1, a padding >= 0 and a dilation >= 1 for each axis")
    if any(size < 1 for size in conv.output_shape(shape)[2:]):
        raise ValueError(f"conv's kernel {list(weight.shape[2:])} is larger than the maps {list(shape)}")


def split_geometry(geometry: Sequence[int]) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
    """The strides, paddings and dilations."""
    axes = len(geometry) // 3
    return geometry[:axes], geometry[axes : 2 * axes], geometry[2 * axes : 3 * axes]


def output_size(size: Sequence[int], kernel: Sequence[int], geometry: Sequence[int]) -> list[int]:
    return [
        (n + 2 * padding - dilation * (k - 1) - 1) // stride + 1
        for n, k, stride, padding, dilation in zip(size, kernel, *split_geometry(geometry), strict=True)
    ]


def convolution_arguments(geometry: Sequence[int]) -> tuple[Any, ...]:
    """What `torch.convolution` takes after the bias."""
    return *split_geometry(geometry), False, [0] * (len(geometry) // 3), geometry[-1]


def cast_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous copy in `dtype`. One launch gives its gradient the weight's dtype and layout."""
    refuse_forward_mode("around a convolution")
    return _CastWeight.apply(weight, dtype)


class _CastWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(weight)
        # Not `copy_`: torch 2.11 compiles a Function whose result was written in place to a gradient of 0.
        return weight.to(dtype, memory_format=torch.contiguous_format, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return torch.empty_like(ctx.saved_tensors[0]).copy_(grad), None


def span_arguments(conv: Next, dtype: torch.dtype) -> tuple[Tensor | None, list[int]]:
    """An operator's last two arguments: the weight as [O, ..., C], and the geometry."""
    if not isinstance(conv, Conv):
        return None, []
    return cast_weight(to_pixels(conv.weight), dtype), conv.geometry()


def span_results(conv: Next, activated: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """An operator's two outputs as maps, with the convolution's bias. Without `conv`, the first twice."""
    maps = to_maps(activated)
    if conv is None:
        return maps, maps
    if isinstance(conv, Fork):
        return maps, to_maps(_Fill.apply(second, activated.detach()))
    return maps, to_maps(second if conv.bias is None else second + conv.bias.to(second.dtype))


class _Fill(torch.autograd.Function):
    """Gives a placeholder its values. An operator cannot return the same memory twice by itself."""

    @staticmethod
    def forward(ctx: Any, _placeholder: Tensor, values: Tensor) -> Tensor:
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def placeholder(pixels: Tensor) -> Tensor:
    """The second output without a convolution. It has no values, and only receives a `Fork`'s gradient."""
    return pixels.new_empty(()).expand(pixels.shape)


def span_forward(
    pixels: Tensor, dtype: torch.dtype, weight: Tensor | None, geometry: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """An operator's two outputs in `dtype`: the pixels, and their convolution."""
    pixels = pixels.to(dtype)
    if weight is None:
        return pixels, placeholder(pixels)
    return pixels, convolve_pixels(pixels, weight.to(dtype), geometry)


def convolve_pixels(pixels: Tensor, weight: Tensor, geometry: Sequence[int]) -> Tensor:
    """[F, ..., C] -> [F, ..., O], for a weight [O, ..., C]. It has no gradient."""
    if narrow.convolves(pixels, weight, geometry):
        return narrow.convolve(pixels, weight)
    with without_autocast(pixels):
        maps = torch.convolution(to_maps(pixels), to_maps(weight), None, *convolution_arguments(geometry))
    return to_pixels(maps).contiguous()


def span_fake(pixels: Tensor, weight: Tensor | None, geometry: Sequence[int]) -> tuple[Tensor, Tensor]:
    if weight is None:
        return pixels, placeholder(pixels)
    size = output_size(pixels.shape[1:-1], weight.shape[1:-1], geometry)
    return pixels, pixels.new_empty(pixels.shape[0], *size, weight.shape[0])


def one_or_two(first: Tensor | None, second: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The gradients of an output's two readers, with one that is missing last."""
    first, second = (second, None) if first is None else (first, second)
    assert first is not None
    return first, second


def span_backward(
    first_pass: Callable[[Tensor, Tensor | None, Tensor | None], Any],
    shape: Sequence[int],
    grad: Tensor | None,
    d_second: Tensor | None,
    weight: Tensor | None,
    geometry: Sequence[int],
) -> tuple[Any, Tensor]:
    """From the gradients of an operator's two outputs: what `first_pass` returns, and the weight's gradient.

    The activation has `shape`. `first_pass(grad, other_grad, out)` gets its one or two gradients, and must
    fill `out` with the activation, unless `out` is None.
    """
    if weight is None or d_second is None:
        grads = one_or_two(grad, d_second)
        return first_pass(*grads, None), grads[0].new_empty(0)
    activated = d_second.new_empty(shape)
    tensors = to_maps(d_second), to_maps(activated), to_maps(weight)

    def gradient(which: int) -> Tensor:
        if (own := narrow.gradient(which, d_second, activated, weight, geometry)) is not None:
            return own
        wanted = [index == which for index in range(3)]
        gradients = torch.ops.aten.convolution_backward(
            *tensors, None, *convolution_arguments(geometry), wanted
        )
        return to_pixels(gradients[which]).contiguous()

    result = first_pass(gradient(0), grad, activated)  # that gradient reads only the activation's shape
    return result, gradient(1)
