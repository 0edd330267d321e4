"""The patterns of `fuse` on feature maps.

As a model runs, its layers are not computed one by one but noted in a Chain:

    [convolution] -> batch norm -> [ReLU or LeakyReLU] -> [2x2 max pool] -> [next convolution | bands]

When a layer comes that does not fit, the chain runs as one operation of gait_kernels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.utils import _pair

import gait_kernels
from gait_kernels.batch_norm.reference import BatchNorm, batch_norm
from gait_kernels.folded import fold_layer
from gait_kernels.horizontal_pool.reference import pool_bands
from gait_kernels.norm_activation.reference import norm_activate
from gaitformer.fusion.layers import forward_of, remembered
from gaitformer.models.layers import check_bands, compute_dtype

watchers: list[Callable[["Chain"], None]] = []  # each is told of every chain that runs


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


@dataclass(frozen=True)
class Chain:
    """`source` [F, C, H, W], and the layers that are still to be applied to it."""

    source: Tensor
    channels_last: bool  # the layout that the plain layers would give; a user's `view` may rely on it
    conv: Any = None  # only where no gradient is wanted, so that the norm can fold into it
    norm: Norm | None = None
    slope: float | None = None  # of the activation; 0 is ReLU
    pool: bool = False
    next_conv: Tensor | None = None
    bands: tuple[int, Sequence[int]] | None = None  # the frames of a clip, and the numbers of bands

    @property
    def shape(self) -> torch.Size:
        frames, channels, *size = self.source.shape
        if conv := self.conv:
            axes = zip(size, conv.padding, conv.dilation, conv.weight.shape[2:], conv.stride, strict=True)
            channels, size = (
                len(conv.weight),
                [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, p, d, k, s in axes],
            )
        return torch.Size([frames, channels, *(n // (2 if self.pool else 1) for n in size)])

    @property
    def dtype(self) -> torch.dtype:
        return compute_dtype(self.conv.weight) if self.conv else self.source.dtype

    @property
    def description(self) -> str:
        steps = {
            "folded convolution": self.conv,
            "batch norm": self.norm,
            "LeakyReLU" if self.slope else "ReLU": self.slope is not None,
            "max pool": self.pool,
            "next convolution": self.next_conv is not None,
            "bands": self.bands,
        }
        return " + ".join(name for name, present in steps.items() if present)

    def value(self) -> Tensor:
        """What the plain layers give."""
        if self.norm and self.slope is None and not self.conv:  # PyTorch runs it
            return self.run()
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return self.run().contiguous(memory_format=layout)

    def run(self) -> Tensor:
        """The same, in whatever layout is quickest."""
        if not (self.norm or self.bands):
            return nn.Conv2d.forward(self.conv, self.source) if self.conv else self.source
        for watcher in watchers:
            watcher(self)
        if self.conv:
            return self._folded()
        maps = self.source
        if (self.slope is not None or self.bands) and gait_kernels.uses_triton(maps.device):
            maps = maps.contiguous(memory_format=torch.channels_last)
        return self.apply(maps, gait_kernels.norm_activate, gait_kernels.pool_bands)

    def apply(self, maps: Tensor, activate: Any = norm_activate, pool: Any = pool_bands) -> Tensor:
        """The layers from the norm on, by the given operations: by default, their references."""
        norm = self.norm and self.norm.once()
        if self.bands:
            return pool(maps, *self.bands, norm, slope=self.slope or 0.0)
        if self.slope is None:
            return batch_norm(maps, norm)
        return activate(maps, norm, self.pool, self.next_conv, slope=self.slope)

    def _folded(self) -> Tensor:
        maps, conv, norm = self.source.to(self.dtype), self.conv, self.norm
        assert norm is not None
        key = norm.module, maps.dtype, maps.device, *maps.shape[2:]
        layer = remembered(conv, key, lambda: fold_layer(conv, norm, maps.shape[2:], maps.dtype))
        if self.slope is None:
            return layer.convolve(maps)
        if self.bands:
            return layer.pool_bands(maps, self.slope, *self.bands)
        return layer.activate(maps, self.slope, self.pool)


def value(x: Any) -> Any:
    return x.value() if isinstance(x, Chain) else x


def begin(x: Any) -> Chain | None:
    """A chain with no layers yet, if `x` is feature maps that the kernels take."""
    if isinstance(x, Chain):
        return x
    if not (isinstance(x, Tensor) and x.ndim == 4 and x.is_floating_point() and 0 not in x.shape[1:]):
        return None
    if x.dtype == torch.float64 and gait_kernels.uses_triton(x.device):
        return None
    return Chain(x, _is_channels_last(x))


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.stride(1) == 1 and tensor.shape[2] * tensor.shape[3] > 1


def _wants_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _finished(chain: Chain) -> Chain:
    return Chain(chain.run(), chain.channels_last)


# Each rule gives the chain with one more layer, or None if that layer must run on its own.


def _convolve(chain: Chain, conv: Any) -> Chain | None:
    weight = conv.weight
    usual = conv.padding_mode == "zeros" and type(conv)._conv_forward is nn.Conv2d._conv_forward
    if not usual or isinstance(conv.padding, str) or weight.shape[1] * conv.groups != chain.shape[1]:
        return None
    layout = chain.channels_last or _is_channels_last(weight)
    if not _wants_gradient(chain.source, weight, conv.bias, chain.norm.weight if chain.norm else None):
        return Chain(chain.run(), layout, conv)
    size = weight.shape[2]
    keeps_size = (conv.stride, conv.dilation, conv.padding) == ((1, 1), (1, 1), (size // 2, size // 2))
    simple = conv.bias is None and conv.groups == 1 and size == weight.shape[3] and size % 2 == 1
    follows = chain.slope is not None and not chain.conv and compute_dtype(weight) == chain.dtype
    # Within the chain's operation, the convolution's input is not saved for the backward, but computed again.
    return (
        Chain(replace(chain, next_conv=weight).run(), layout) if keeps_size and simple and follows else None
    )


def is_usual_norm(module: Any) -> bool:
    """A batch norm with a weight, a bias and running statistics, alone or over all processes."""
    if RULES.get(forward_of(module)) is not _normalize or getattr(module, "process_group", None):
        return False
    tensors = module.weight, module.bias, module.running_mean
    return module.track_running_stats and all(x is not None for x in tensors)


def _normalize(chain: Chain, module: Any) -> Chain | None:
    if not is_usual_norm(module) or len(module.weight) != chain.shape[1]:
        return None
    folds = not (chain.norm or module.training or _wants_gradient(module.weight, module.bias))
    return replace(chain if folds else _finished(chain), norm=Norm(module))


def activate(chain: Chain, slope: float) -> Chain | None:
    return replace(chain, slope=slope) if chain.norm and chain.slope is None and slope >= 0 else None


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
    halves = window == [(2, 2), (2, 2), (0, 0), (1, 1)] and not (ceil_mode or return_indices)
    fits = chain.slope is not None and not chain.pool and min(chain.shape[2:]) >= 2
    return replace(chain, pool=True) if halves and fits else None


def into_bands(chain: Chain, steps: int, counts: Sequence[int]) -> Tensor:
    """Horizontal pooling, which ends a chain: [N, P, T, C]."""
    check_bands("bands", counts, chain.shape[2])
    joins = chain.slope is not None and not chain.pool
    return replace(chain if joins else _finished(chain), bands=(steps, counts)).run()


RULES: dict[Any, Callable[[Chain, Any], Chain | None]] = {
    nn.Conv2d.forward: _convolve,
    nn.BatchNorm2d.forward: _normalize,
    nn.SyncBatchNorm.forward: _normalize,
    BatchNorm.forward: _normalize,
    nn.ReLU.forward: lambda chain, _: activate(chain, 0.0),
    nn.LeakyReLU.forward: lambda chain, layer: activate(chain, layer.negative_slope),
    nn.MaxPool2d.forward: lambda chain, x: max_pool(
        chain, x.kernel_size, x.stride, x.padding, x.dilation, x.ceil_mode, x.return_indices
    ),
}


def _relu(chain: Chain, inplace: bool = False) -> Chain | None:
    return activate(chain, 0.0)


def _leaky_relu(chain: Chain, negative_slope: float = 0.01, inplace: bool = False) -> Chain | None:
    return activate(chain, negative_slope)


# The same for the functions that a `forward` may call in place of layers.
FUNCTION_RULES: dict[Any, Callable[..., Chain | None]] = {F.max_pool2d: max_pool}
FUNCTION_RULES |= dict.fromkeys([F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_], _relu)
FUNCTION_RULES |= dict.fromkeys([F.leaky_relu, F.leaky_relu_], _leaky_relu)
