"""A convolution for inference on a CPU. oneDNN, part of PyTorch, runs it and the activation in one pass."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from gait_kernels.backbone.convolution import Conv, split_geometry
from gait_kernels.backbone.norm_activation.reference import activate_


@cache
def has_onednn(dtype: torch.dtype) -> bool:
    """Whether PyTorch has oneDNN, and oneDNN has vector code for `dtype` on this processor."""
    if not torch.backends.mkldnn.is_available() or torch.cpu.get_capabilities()["architecture"] != "x86_64":
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype in (torch.float32, torch.int8)


class Reordered:
    """A weight in oneDNN's layout. The best layout depends on the input's size, so it follows the largest."""

    def __init__(self) -> None:
        self._held: tuple[int, Any] = 0, None

    def for_input(self, maps: Tensor, reorder: Callable[[], Tensor]) -> Tensor:
        if maps.numel() > 2 * self._held[0]:
            self._held = maps.numel(), reorder()
        return self._held[1]

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the reordered weight out of a copy, since such a tensor can be neither copied nor saved."""
        return Reordered, ()


class Packed:
    """`conv`, with its weight put into oneDNN's layout once, where `F.conv2d` would do that at every call."""

    def __init__(self, conv: Conv) -> None:
        stride, padding, dilation = split_geometry(conv.geometry())
        self.conv, self._geometry, self._weight = conv, (padding, stride, dilation, conv.groups), Reordered()

    def __call__(self, maps: Tensor, slope: float = 1.0) -> Tensor:
        """The convolution, and then LeakyReLU(slope)."""
        if not has_onednn(maps.dtype):
            return activate_(self.conv.apply(maps), slope)
        onednn, conv, geometry = torch.ops.mkldnn, self.conv, self._geometry
        reorder = partial(onednn._reorder_convolution_weight, conv.weight, *geometry, maps.shape)
        weight = self._weight.for_input(maps, reorder)
        after: tuple[str, list[float]] = ("none", []) if slope in (0, 1) else ("leaky_relu", [slope])
        maps = onednn._convolution_pointwise(maps, weight, conv.bias, *geometry, *after, None)
        return maps.relu_() if slope == 0 else maps  # oneDNN's own ReLU turns NaN into 0
