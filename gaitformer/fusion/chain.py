"""Runs a chain of layers as one operation of gait_kernels, or as the plain layers if its input does not fit.

    [convolution] -> batch norm -> [ReLU or LeakyReLU] -> [max pool] -> [next convolution | bands]
    [convolution] -> batch norm -> add a shortcut, which may have its own norm -> [ReLU or LeakyReLU]
                  -> [maximum over time]

The leading convolution is part of the operation if the norm can be folded into it for inference, or if it is
the network's stem.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from gait_kernels import Conv, Fork, is_stem, uses_triton
from gait_kernels.backbone.batch_norm.reference import BatchNorm
from gait_kernels.backend import is_eager_cpu
from gait_kernels.cpu.folded import fold_layer
from gaitformer.fusion.layers import is_frozen, memory, remembered
from gaitformer.fusion.operation import Norm, Operation
from gaitformer.fusion.steps import Flow, Step
from gaitformer.models.layers import check_bands, compute_dtype


def is_ordinary(x: Any) -> bool:
    """Whether the fused operations take this tensor. Tensors that are only counted are fake."""
    if type(x) not in (Tensor, nn.Parameter, FakeTensor) or x.layout != torch.strided or x.is_nested:
        return False
    in_doubles = x.dtype == torch.float64 and uses_triton(x.device)
    return x.device.type in ("cpu", "cuda") and x.is_floating_point() and not in_doubles and 0 not in x.shape


@dataclass
class Chain(Step):
    """Layers that follow each other. It has a convolution, a norm or both."""

    conv: Any
    norm: Any
    rest: list[Step]  # the plain steps after those two, which the following fields describe
    joins: bool = False
    slope: float | None = None
    saves_input: bool = False  # the plain activation does, so that its output may be changed in place
    pool: int = 1
    bands: Any = None
    peak: Any = None
    next_conv: Any = None  # the convolution that reads the result
    fewest_values: float = math.inf  # in an input from which a CPU gains by folding the norm at each call
    forks: bool = False  # the result has two readers, and both only read

    def run(self, flow: Flow) -> None:
        operation = self._begin(flow)
        rest = self.rest if operation is None else self._complete(operation, flow)
        if operation is not None:
            flow.maps, second = operation.run(flow.log)
            if isinstance(operation.next_conv, Fork):
                flow.twin = second
            elif operation.next_conv is not None:
                flow.convolved = second
            is_saved = self.pool == 1 and (self.joins or not uses_triton(second.device))
            flow.must_copy = self.saves_input and is_saved and second.requires_grad
        flow.run(rest)

    def _begin(self, flow: Flow) -> Operation | None:
        """Return the operation up to the norm. If there is none, run those layers plainly instead."""
        conv, convolved, flow.convolved = self.conv, flow.convolved, None
        flow.must_copy = flow.must_copy and conv is None
        if convolved is None and (self._gains_nothing(flow) or not self._fits(flow.maps)):
            for layer in (conv, self.norm):
                flow.maps = flow.maps if layer is None else layer.forward(flow.settled())
            return None
        norm = None if self.norm is None else Norm(self.norm)
        if conv is not None:
            operation = self._with_convolution(flow.maps, norm) if convolved is None else None
            if operation is None and not uses_triton(flow.maps.device):
                flow.settled()  # PyTorch is quickest in the layout that the weights have
            if operation is not None or flow.channels_last is not None:
                flow.channels_last = _plain_layout(flow) or _is_channels_last(conv.weight)
            if operation is not None:
                return operation
            flow.maps = type(conv).forward(conv, flow.maps) if convolved is None else convolved
        if norm is None:
            return None
        flow.channels_last = _plain_layout(flow)
        return Operation(flow.maps, norm=norm)

    def _gains_nothing(self, flow: Flow) -> bool:
        """Whether a CPU would run the layers' own operations anyway. Calling the layers is then quicker."""
        maps, has_own_form = flow.maps, self.bands is not None or (self.pool == 2 and torch.is_grad_enabled())
        if has_own_form or flow.log is not None or is_frozen(self.conv) or not is_eager_cpu(maps):
            return False
        return maps.numel() < self.fewest_values and not uses_triton(maps.device)

    def _fits(self, maps: Any) -> bool:
        conv, norm = self.conv, self.norm
        if _grid(conv) is not None and maps.dtype == torch.uint8:
            return True
        if not (is_ordinary(maps) and maps.ndim in (4, 5)):
            return False
        if norm is not None and not isinstance(norm, BatchNorm):  # which takes any number of axes
            norm._check_input_dim(maps)
        return (
            maps.shape[1] == len(norm.weight)
            if conv is None
            else _reads(conv, maps.shape, compute_dtype(maps))
        )

    def _with_convolution(self, maps: Tensor, norm: Norm | None) -> Operation | None:
        """Return an operation that includes the convolution, if that can be folded or is a stem."""
        layer, grid, conv = self.conv, _grid(self.conv), as_conv(self.conv)
        dtype, in_triton = compute_dtype(conv.weight), uses_triton(maps.device)
        weights = [conv.weight, conv.bias] + ([] if norm is None else [norm.weight, norm.bias])
        folds = maps.ndim == 4 and not _want_gradient(maps, *weights) and (norm is None or not norm.training)
        if is_frozen(layer):
            folds = folds and (norm is not None or is_eager_cpu(maps))
        else:
            folds = folds and norm is not None and not in_triton and is_eager_cpu(maps)
            folds = folds and maps.numel() >= self.fewest_values
        if folds or grid is not None:
            key = self.norm, dtype, maps.device
            folded = remembered(layer, key, lambda: fold_layer(conv, norm, maps.shape[2:], dtype, grid))
            return Operation(maps if grid is not None else maps.to(dtype), folded, norm=norm)
        may_be_stem = norm is not None and not self.joins and self.bands is None
        if may_be_stem and (in_triton or maps.ndim == 4) and is_stem(maps, conv):
            return Operation(maps.to(dtype), stem=conv, norm=norm)
        return None

    def _complete(self, operation: Operation, flow: Flow) -> list[Step]:
        """Add to `operation` the layers after the norm that fit its maps, and return the others' steps."""
        shape, maps = _output_shape(operation), operation.maps
        pool_fits = self.pool == 1 or (len(shape) == 4 and min(shape[2:]) >= 2)
        if not pool_fits or (self.joins and not _add_shortcut(operation, flow)):
            return self.rest
        operation.slope, operation.pool = self.slope, self.pool
        if self.bands is not None or self.peak is not None:
            if len(shape) == 4 and self.bands is not None:
                check_bands("bands", self.bands.counts, shape[2])
                operation.bands = flow.arguments["frames"], self.bands.counts
            elif len(shape) == 4 and operation.folded is None and flow.arguments["lengths"] is None:
                operation.peak = flow.arguments["frames"]
            else:
                return self.rest[-2:]
            flow.channels_last = None
        elif operation.folded is not None:
            grid = None if _grid(self.conv) is None or self.forks or self.joins else _grid(self.next_conv)
            if grid is not None and grid.saturates(self.slope) and self.pool < 3:
                operation.next_grid = grid
        elif self.slope is not None and uses_triton(maps.device) and _want_gradient(maps, self.norm.weight):
            spans = not self.joins and _reads(self.next_conv, shape, maps.dtype)
            operation.next_conv = as_conv(self.next_conv) if spans else Fork() if self.forks else None
        return []


def _add_shortcut(operation: Operation, flow: Flow) -> bool:
    """Run the innermost shortcut, but for a norm at its end, and give it to `operation` if it fits."""
    steps, other = flow.shortcuts.pop()
    ends_in_norm = len(steps) > 0 and isinstance(steps[-1], Chain) and not steps[-1].rest
    other.run(steps[:-1] if ends_in_norm else steps)
    last: Operation | None = steps[-1]._begin(other) if ends_in_norm else None  # type: ignore[attr-defined]
    if last is not None and any(x is not None for x in (last.folded, last.stem, operation.folded)):
        other.maps, last = last.run(flow.log)[1], None
    maps, like = other.maps, operation.maps if operation.folded is None else operation.folded.conv.weight
    alike = is_ordinary(maps) and (maps.shape, maps.dtype) == (_output_shape(operation), like.dtype)
    if alike and (operation.folded is None or not _want_gradient(maps)):
        operation.shortcut = Operation(maps) if last is None else last
        return True
    if last is not None:
        other.maps = last.run(flow.log)[1]
    flow.shortcuts.append(([], other))  # for the plain sum
    return False


def _plain_layout(flow: Flow) -> bool:
    return _is_channels_last(flow.maps) if flow.channels_last is None else flow.channels_last


def _output_shape(operation: Operation) -> tuple[int, ...]:
    first = operation.stem if operation.folded is None else operation.folded.conv
    return tuple(operation.maps.shape) if first is None else first.output_shape(operation.maps.shape)


def _reads(layer: Any, shape: Any, dtype: torch.dtype) -> bool:
    """Whether `layer` is a convolution that takes maps of this shape, and computes in this dtype."""
    if layer is None:
        return False
    weight = layer.weight
    return (weight.ndim, weight.shape[1] * layer.groups, compute_dtype(weight)) == (
        len(shape),
        shape[1],
        dtype,
    )


def _is_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1 and x.stride(-1) >= x.shape[1] and math.prod(x.shape[1:]) > 1


def as_conv(layer: Any) -> Conv:
    return Conv(layer.weight, layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups)


def _grid(layer: Any) -> Any:
    """Return what the layer's input is rounded to, if it computes in int8."""
    return None if layer is None or memory(layer) is None else memory(layer).grid


def _want_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
