"""The patterns of `fuse` on feature maps, 2D or 3D.

As a model runs, its layers are not computed one by one but noted in a Chain:

    [convolution] -> batch norm -> [ReLU or LeakyReLU] -> [max pool] -> [next convolution | bands]
    [convolution] -> batch norm -> add a shortcut, which may have its own norm -> [ReLU or LeakyReLU]
                  -> [maximum over time]

When a layer comes that does not fit, the chain runs as one operation of gait_kernels. The leading convolution
is part of the chain if the norm can be folded into it for inference, or if it is the network's stem.
"""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.utils import _pair
from torch.nn.utils.parametrize import is_parametrized

import gait_kernels
from gait_kernels import Conv, Fork
from gait_kernels.batch_norm.reference import BatchNorm, batch_norm
from gait_kernels.convolution import Next
from gait_kernels.folded import FoldedLayer, fold_layer
from gait_kernels.int8 import Grid
from gait_kernels.max_pool import reference as pooling
from gaitformer.fusion.layers import forward_of, remembered
from gaitformer.models.layers import check_bands, compute_dtype

watchers: list[Callable[["Chain"], None]] = []  # each is told of every chain that runs
# While this is set, a result's first two readers each get a tensor of their own (see `Fork`). Neither has
# the whole gradient, so it is set only where no code of the user's can see them.
forking = ContextVar("forking", default=False)


class Norm:
    """A batch norm module as it was when it was called."""

    def __init__(self, module: Any) -> None:
        self.module, self.has_run = module, False
        self.weight, self.bias, self.eps = module.weight, module.bias, module.eps
        self.running_mean, self.running_var = module.running_mean, module.running_var
        self.training, self.momentum = module.training, module.momentum
        self.num_batches_tracked = module.num_batches_tracked
        self.synchronized = isinstance(module, nn.SyncBatchNorm) or getattr(module, "synchronized", False)
        self.exact_sums = isinstance(module, BatchNorm) or getattr(module, "exact_sums", False)

    def once(self) -> "Norm":
        """Itself the first time. If its output is needed again, a copy, so that the batch counts once."""
        if not (self.has_run and self.training):
            self.has_run = True
            return self
        again = Norm(self)
        again.running_mean, again.running_var = self.running_mean.clone(), self.running_var.clone()
        again.num_batches_tracked = self.num_batches_tracked.clone()
        return again


@dataclass(eq=False)
class Chain:
    """`source` [F, C, H, W] or [N, C, T, H, W], and the layers that are still to be applied to it.

    A chain's layers never change: a rule makes a longer copy.
    """

    source: Tensor
    channels_last: bool  # the layout that the plain layers would give; a user's `view` may rely on it
    conv: Any = None  # a module, only where no gradient is wanted, so that the norm can fold into it
    stem: Conv | None = None  # otherwise, a first convolution whose output need not be stored
    norm: Norm | None = None
    shortcut: "Chain | None" = None  # it ends at its norm, if it has one
    slope: float | None = None  # of the activation; 0 is ReLU
    may_change: bool = False  # the plain activation saves only its input, so its output may change in place
    pool: int = 1  # the side of the max pool's window
    next_conv: Next = None
    bands: tuple[int, Sequence[int]] | None = None  # the frames of a clip, and the numbers of bands
    peak: int | None = None  # the frames of a clip, for the maximum over them
    result = cast(Tensor | None, None)  # kept for a second reader. It is no field, so copies start without
    spare = cast(Tensor | None, None)  # what that reader gets instead, after a fork

    @property
    def shape(self) -> torch.Size:
        first = _as_conv(self.conv) if self.conv else self.stem
        frames, channels, *size = first.output_shape(self.source.shape) if first else self.source.shape
        return torch.Size([frames, channels, *pooling.pooled_size(size, self.pool)])

    @property
    def dtype(self) -> torch.dtype:
        return compute_dtype(self.conv.weight) if self.conv else self.source.dtype

    @property
    def description(self) -> str:
        steps = {
            "folded convolution": self.conv,
            "stem convolution": self.stem,
            "batch norm": self.norm,
            "shortcut": self.shortcut,
            "LeakyReLU" if self.slope else "ReLU": self.slope is not None,
            "max pool": self.pool > 1,
            "next convolution": isinstance(self.next_conv, Conv),
            "maximum over time": self.peak,
            "bands": self.bands,
        }
        return " + ".join(name for name, present in steps.items() if present)

    @property
    def is_lone_norm(self) -> bool:
        """Whether it is a norm and nothing else, which PyTorch runs."""
        return self.norm is not None and all(
            x is None for x in (self.slope, self.conv, self.stem, self.shortcut)
        )

    def tensors(self) -> list[Tensor]:
        """Those that the result's gradient may reach."""
        weights = [x for layer in (self.stem, self.norm) if layer for x in (layer.weight, layer.bias)]
        own = [self.source, *(x for x in weights if x is not None)]
        return own + self.shortcut.tensors() if self.shortcut else own

    def again(self, tensors: Iterator[Tensor]) -> "Chain":
        """The same layers on other `tensors`, given in that order. The batch is not counted again."""
        copy = replace(self, source=next(tensors))
        if self.stem:
            weight, bias = next(tensors), None if self.stem.bias is None else next(tensors)
            copy.stem = self.stem._replace(weight=weight, bias=bias)
        if self.norm:
            copy.norm = Norm(self.norm)
            copy.norm.module = self.norm.module
            copy.norm.has_run, copy.norm.weight, copy.norm.bias = True, next(tensors), next(tensors)
        copy.shortcut = self.shortcut and self.shortcut.again(tensors)
        return copy

    def value(self) -> Tensor:
        """What the plain layers give."""
        maps = self.run()
        is_saved = self.pool == 1 and (self.shortcut or not gait_kernels.uses_triton(maps.device))
        if self.may_change and is_saved and maps.requires_grad:
            maps = maps.clone()
        if self.is_lone_norm or (maps.ndim == 5 and not (self.conv or gait_kernels.uses_triton(maps.device))):
            return maps  # PyTorch chose the layout
        return maps.contiguous(memory_format=_layout(maps, self.channels_last))

    def run(self) -> Tensor:
        """The same, in whatever layout is quickest."""
        if self.result is None and self._forks():
            self.result, self.spare = replace(self, next_conv=Fork()).compute()
        elif self.result is None:
            self.result = self.compute()[1]
        elif self.spare is not None:
            self.result, self.spare = self.spare, None
        return self.result

    def _forks(self) -> bool:
        if torch.compiler.is_compiling() or not forking.get():
            return False
        return bool(self.norm) and self.slope is not None and not (self.conv or self.bands or self.peak)

    def compute(self, operations: Any = gait_kernels) -> tuple[Tensor, Tensor]:
        """The result before `next_conv`, and after it. `operations` may hold the references instead."""
        if not (self.norm or self.bands or _grid(self.conv)):
            maps = nn.Conv2d.forward(self.conv, self.source) if self.conv else self._norm_input()
            return maps, maps
        for watcher in watchers:
            watcher(self)
        slope = 1.0 if self.slope is None else self.slope
        if self.conv:
            maps = self._folded(slope)
            return maps, maps
        norm = self.norm and self.norm.once()
        if self.bands:
            maps = operations.pool_bands(self._norm_input(), *self.bands, norm, slope)
        elif other := self.shortcut:
            own_norm = other.norm.once() if other.norm and not other.conv else None
            shortcut = other._norm_input() if own_norm else other.run()
            source, block = self._norm_input(), (norm, shortcut, own_norm, slope)
            if self.next_conv:
                return operations.norm_add_fork(source, *block)
            if self.peak:
                maps = operations.norm_add_peak(source, self.peak, *block)
            else:
                maps = operations.norm_add_activate(source, *block)
        elif self.stem:
            return operations.stem_activate(self.source, self.stem, norm, self.pool, self.next_conv, slope)
        elif self.slope is not None:
            return operations.norm_activate_both(self.source, norm, self.pool, self.next_conv, slope)
        else:
            maps = batch_norm(self.source, norm)
        return maps, maps

    def _norm_input(self) -> Tensor:
        return self.stem.apply(self.source) if self.stem else self.source

    def onto(self, grid: Grid) -> Tensor:
        """The result for an int8 convolution to read. Another one hands it over in integers."""
        direct = _grid(self.conv) and not self.shortcut and self.pool < 3 and grid.saturates(self.slope)
        return self.layer().onto(grid, self.source, self.pool == 2) if direct else self.run()

    def layer(self) -> FoldedLayer:
        """`conv`, with the norm folded into it."""
        conv, norm, size, dtype = self.conv, self.norm, self.source.shape[2:], self.dtype
        key = None if norm is None else norm.module, dtype, self.source.device, *size[-2:]
        return remembered(conv, key, lambda: fold_layer(_as_conv(conv), norm, size, dtype, _grid(conv)))

    def _folded(self, slope: float) -> Tensor:
        maps, layer = self.source if _grid(self.conv) else self.source.to(self.dtype), self.layer()
        if self.shortcut:
            return layer.add_activate(maps, self.shortcut.run(), slope)
        if self.slope is None:
            return layer.convolve(maps)
        if self.bands:
            return layer.pool_bands(maps, slope, *self.bands)
        maps = layer.activate(maps, slope, self.pool == 2)
        return pooling.max_pool(maps, 3) if self.pool == 3 else maps


def value(x: Any) -> Any:
    return x.value() if isinstance(x, Chain) else x


def begin(x: Any) -> Chain | None:
    """A chain with no layers yet, if `x` is feature maps that the kernels take."""
    if isinstance(x, Chain):
        return x
    if not (isinstance(x, Tensor) and x.ndim in (4, 5) and x.is_floating_point() and 0 not in x.shape[1:]):
        return None
    if x.dtype == torch.float64 and gait_kernels.uses_triton(x.device):
        return None
    return Chain(x, _is_channels_last(x))


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.stride(1) == 1 and any(size > 1 for size in tensor.shape[2:])


def _layout(maps: Tensor, channels_last: bool) -> torch.memory_format:
    if not channels_last:
        return torch.contiguous_format
    return torch.channels_last if maps.ndim == 4 else torch.channels_last_3d


def _as_conv(layer: Any) -> Conv:
    return Conv(layer.weight, layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups)


def _grid(layer: Any) -> Grid | None:
    """What the layer's input is rounded to, if it is to compute in int8."""
    return None if layer is None else layer.__dict__.get("int8_grid")


def _wants_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _finished(chain: Chain) -> Chain:
    return Chain(chain.run(), chain.channels_last)


# Each rule gives the chain with one more layer, or None if that layer must run on its own.


def _convolve(chain: Chain, layer: Any) -> Chain | None:
    usual = type(layer)._conv_forward in (nn.Conv2d._conv_forward, nn.Conv3d._conv_forward)
    if not usual or layer.padding_mode != "zeros" or isinstance(layer.padding, str):
        return None
    if layer.training and is_parametrized(layer):  # reading its weight may have effects, as spectral norm's
        return None
    conv, shape = _as_conv(layer), chain.shape
    weight, dtype = conv.weight, compute_dtype(conv.weight)
    if weight.ndim != len(shape) or weight.shape[1] * conv.groups != shape[1]:
        return None
    layout = chain.channels_last or _is_channels_last(weight)
    if grid := _grid(layer):
        return Chain(chain.onto(grid), layout, layer)
    if weight.ndim == 4 and not _wants_gradient(*chain.tensors(), weight, conv.bias):
        return Chain(chain.run(), layout, layer)
    if not (chain.norm or chain.conv or chain.stem):
        takes = gait_kernels.is_stem(chain.source, conv) and compute_dtype(chain.source) == dtype
        return Chain(chain.source.to(dtype), layout, stem=conv) if takes else None
    if dtype != chain.dtype:
        return None
    if chain.slope is None or chain.conv or chain.shortcut or chain.result is not None:
        return Chain(conv.apply(chain.run()), layout)
    # Within the chain's operation, the convolution's input is not saved for the backward, but computed again.
    chain.result, convolved = replace(chain, next_conv=conv).compute()
    return Chain(convolved, layout)


def is_usual_norm(module: Any) -> bool:
    """A batch norm with a weight, a bias and running statistics, alone or over all processes."""
    if RULES.get(forward_of(module)) is not _normalize or getattr(module, "process_group", None):
        return False
    tensors = module.weight, module.bias, module.running_mean
    return module.track_running_stats and all(x is not None for x in tensors)


def _normalize(chain: Chain, module: Any) -> Chain | None:
    if not is_usual_norm(module) or len(module.weight) != chain.shape[1]:
        return None
    if not isinstance(module, BatchNorm):  # which takes any number of axes
        module._check_input_dim(chain.source)
    if chain.conv and not chain.norm and (module.training or _wants_gradient(module.weight, module.bias)):
        conv = _as_conv(chain.conv)  # the norm cannot be folded into it
        if not gait_kernels.is_stem(chain.source, conv):
            return replace(_finished(chain), norm=Norm(module))
        chain = Chain(chain.source.to(chain.dtype), chain.channels_last, stem=conv)
    if chain.norm or chain.slope is not None:
        chain = Chain(chain.value(), chain.channels_last)  # a norm alone keeps its input's layout
    return replace(chain, norm=Norm(module))


def add(chain: Chain, other: Chain, channels_last: bool) -> Chain | None:
    """`other` is the shortcut. The sum has the layout of whichever came first in it."""
    ends_at_norm = [bool(x.norm) and x.slope is None and not x.shortcut for x in (chain, other)]
    alike = (chain.shape, chain.dtype, chain.source.device) == (other.shape, other.dtype, other.source.device)
    if not (ends_at_norm[0] and alike):
        return None
    shortcut = replace(other) if ends_at_norm[1] else _finished(other)
    return replace(chain, shortcut=shortcut, channels_last=channels_last)


def activate(chain: Chain, slope: float, may_change: bool = False) -> Chain | None:
    fits = (chain.norm or _grid(chain.conv)) and chain.slope is None and slope >= 0
    return replace(chain, slope=slope, may_change=may_change) if fits else None


def max_pool(
    chain: Chain,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Chain | None:
    window = [tuple(_pair(x)) for x in (kernel_size, stride or kernel_size, padding, dilation)]
    side, fits = window[0][0], chain.slope is not None and chain.pool == 1 and not chain.shortcut
    if side not in (2, 3) or window != [(side, side), (2, 2), (side - 2, side - 2), (1, 1)]:
        return None
    fits = fits and chain.source.ndim == 4 and min(chain.shape[2:]) >= 2
    return replace(chain, pool=side) if fits and not (ceil_mode or return_indices) else None


def into_bands(chain: Chain, steps: int, counts: Sequence[int]) -> Tensor:
    """Horizontal pooling, which ends a chain: [N, P, T, C]."""
    check_bands("bands", counts, chain.shape[2])
    joins = chain.slope is not None and chain.pool == 1 and not chain.shortcut
    return replace(chain if joins else _finished(chain), bands=(steps, counts)).run()


def into_peak(chain: Chain, steps: int) -> Tensor | None:
    """The maximum over time, which can end a residual block's chain: [N, 1, C, H, W]."""
    joins = chain.shortcut and not chain.conv and chain.result is None and chain.source.ndim == 4
    return replace(chain, peak=steps).run()[:, None] if joins else None


RULES: dict[Any, Callable[[Chain, Any], Chain | None]] = {
    nn.Conv2d.forward: _convolve,
    nn.Conv3d.forward: _convolve,
    nn.BatchNorm2d.forward: _normalize,  # and nn.BatchNorm3d's, which is the same function
    nn.SyncBatchNorm.forward: _normalize,
    BatchNorm.forward: _normalize,
    nn.ReLU.forward: lambda chain, _: activate(chain, 0.0),
    nn.LeakyReLU.forward: lambda chain, layer: activate(chain, layer.negative_slope, not layer.inplace),
    nn.MaxPool2d.forward: lambda chain, x: max_pool(
        chain, x.kernel_size, x.stride, x.padding, x.dilation, x.ceil_mode, x.return_indices
    ),
}


def _relu(chain: Chain, inplace: bool = False) -> Chain | None:
    return activate(chain, 0.0)


def _leaky_relu(chain: Chain, negative_slope: float = 0.01, inplace: bool = False) -> Chain | None:
    return activate(chain, negative_slope, not inplace)


# The same for the functions that a `forward` may call in place of layers.
FUNCTION_RULES: dict[Any, Callable[..., Chain | None]] = {F.max_pool2d: max_pool}
FUNCTION_RULES |= dict.fromkeys([F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_], _relu)
FUNCTION_RULES |= dict.fromkeys([F.leaky_relu, F.leaky_relu_], _leaky_relu)
