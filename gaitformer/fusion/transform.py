"""`fuse` and `fold`."""

from copy import deepcopy
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from gaitformer.fusion import tpa
from gaitformer.fusion.chain import RULES, Chain, begin, forking, into_bands, into_peak, is_usual_norm, value
from gaitformer.fusion.layers import forward_of, has_global_hooks, has_hooks
from gaitformer.fusion.pending import Pending, chain_of, deferring, follow, is_whole, may_defer, settle
from gaitformer.models.backbones.deepgaitv2 import Block3D, BlockP3D, DeepEncoder
from gaitformer.models.backbones.gaitbase import Block, ResidualEncoder
from gaitformer.models.layers import Bands, Conv3d, Peak, SubsamplingConv
from gaitformer.models.model import GaitModel
from gaitformer.models.temporal.tpa import TPA as PlainTPA

Module = TypeVar("Module", bound=nn.Module)

_SEQUENCE, _IDENTITY = nn.Sequential.forward, nn.Identity.forward
_POOLINGS: dict[type, Any] = {Bands: Bands.forward, Peak: Peak.forward}
_RESIDUAL_ENCODERS = ResidualEncoder.forward, DeepEncoder.forward
# These only pass their maps from layer to layer.
_SEALED = {*RULES, _SEQUENCE, _IDENTITY}
_SEALED |= {kind.forward for kind in (Block, Block3D, BlockP3D, Conv3d, SubsamplingConv)}
_CACHED_ELEMENTS = 2**22  # chunks of this size stay in a CPU's cache
_LARGEST_KEPT_BYTES = 2**25 - 2**16


def fuse(module: Module, verbose: bool = False) -> Module:
    """Make any module run on the fused operations wherever it has a pattern that they cover.

    The patterns are TPA, horizontal pooling, and a 2D or 3D batch norm with the shortcut, ReLU or LeakyReLU,
    max pool and convolution after it, and with the convolution before it if that is the network's first. They
    are matched against the layers that are there at each call, so edits, hooks and frozen layers work as on
    the plain module, before or after fusing. The state dict does not change.

    Args:
        module: It is changed in place. On a GPU it is fastest with channels-last feature maps.
        verbose: Print what can be fused. `explain` says exactly what a given input runs.

    Returns:
        `module`.

    Example:
        model = gaitformer.fuse(timm.create_model("resnet18").to(memory_format=torch.channels_last))
    """
    for layer in module.modules():
        _adopt(layer)
    if verbose:
        print("\n".join(f"{name or 'the module'}: {fate}" for name, fate in survey(module).items()))
    return module


def _adopt(module: nn.Module) -> None:
    if "forward" not in module.__dict__ and not isinstance(module, torch.jit.ScriptModule):
        forward = module.__dict__["forward"] = partial(_forward, module)
        forward.__dict__["__wrapped__"] = partial(type(module).forward, module)  # for inspect.signature
        module.__dict__["_replicate_for_data_parallel"] = partial(_replicate, module)
        tpa.check_sources(module)


def _replicate(module: nn.Module) -> nn.Module:
    """nn.DataParallel's shallow copy would keep the `forward` of the original."""
    replica = type(module)._replicate_for_data_parallel(module)
    del replica.forward
    return fuse(replica)


def is_fused(module: nn.Module) -> bool:
    return getattr(module.__dict__.get("forward"), "func", None) is _forward


def survey(module: nn.Module) -> dict[str, str]:
    """What `fuse` can do with each batch norm, pooling and TPA in `module`, by name."""
    found = {}
    for name, layer in module.named_modules():
        if isinstance(layer, PlainTPA):
            reason = tpa.obstacle(layer)
            found[name] = f"left alone, since {reason}" if reason else "fused TPA"
        elif isinstance(layer, Bands):
            found[name] = (
                "fused horizontal pooling" if _is(Bands, layer) else "left alone, since it was edited"
            )
        elif isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm):
            usual = is_usual_norm(layer) and not has_hooks(layer)
            fused = "fused with a ReLU or LeakyReLU that follows it, and the pool and convolution after that"
            found[name] = fused if usual else "left alone, since it has hooks or is no usual batch norm"
    return found


def frozen_copy(module: Module) -> Module:
    """A copy in evaluation mode. It shares a gait model's classifier, which is large and is not used."""
    shared = {id(x): x for x in module.loss_parameters()} if isinstance(module, GaitModel) else {}
    copy, unused = deepcopy(module, dict(shared)).eval(), set(shared)
    for parameter in copy.parameters():
        parameter.requires_grad_(parameter.requires_grad and id(parameter) in unused)
    return copy


def plain_copy(module: Module) -> Module:
    """A `frozen_copy` that is not fused."""
    copy = frozen_copy(module)
    for layer in filter(is_fused, copy.modules()):
        del layer.forward, layer._replicate_for_data_parallel
    return copy


def fold(module: Module) -> Module:
    """A fused copy of `module` for inference. Call `fold` again after any change to the module.

    Each batch norm is folded into the convolution before it, and TPA's weights are rearranged, once and not
    at every call. On a CPU, a gait model also works in chunks that fit the cache.

    Example:
        embeddings = gaitformer.fold(model)(frames)  # [N, T, 64, 44] -> [N, P, D]
    """
    # Once glibc has freed a block of this size, it keeps up to twice that for the next chunk. Until then
    # it hands each chunk's memory back to the system, which must clear every page again.
    torch.empty(_LARGEST_KEPT_BYTES, dtype=torch.uint8, device="cpu")
    copy = fuse(frozen_copy(module))
    for layer in copy.modules():
        layer.__dict__["_derived"] = {}
        if isinstance(layer, GaitModel) and layer.device.type == "cpu" and layer.reach == 0:
            layer.chunk_elements = _CACHED_ELEMENTS
    return copy


def _forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Every fused module's `forward`. Its own hooks run around this, as usual."""
    own = type(module).forward
    if torch.compiler.is_compiling():  # the compiler follows chains only within nn.Sequential
        chained = len(args) == 1 and not kwargs and own is _SEQUENCE
        return value(_through(module, args[0])) if chained else _call(module, args, kwargs)
    leaves_pending = may_defer() and not has_hooks(module)
    if len(args) == 1 and not kwargs and (own in RULES or own in (_SEQUENCE, _IDENTITY)):
        return _call_layers(module, args[0], leaves_pending)
    if own in _POOLINGS.values() or own is tpa.FORWARD or not module._modules:
        return _call(module, args, kwargs)
    layers = list(module.modules())[1:]
    for layer in layers:
        _adopt(layer)  # one that was added after fusing
    # In inference mode, an input that changed in place before its layer ran could not be noticed.
    watched = any(map(has_hooks, layers)) or has_global_hooks() or torch.is_inference_mode_enabled()
    defers = not (watched or torch._C._are_functorch_transforms_active() or torch.jit.is_tracing())
    sealed = defers and own in _RESIDUAL_ENCODERS and all(forward_of(x) in _SEALED for x in layers)
    if sealed or not (defers and leaves_pending and _hands_on()):
        args, kwargs = settle(args), settle(kwargs)
    with deferring(defers):
        before = forking.set(sealed or forking.get())
        try:
            output = own(module, *args, **kwargs)
        finally:
            forking.reset(before)
        return output if leaves_pending else settle(output)


def _hands_on() -> bool:
    """Whether a chain may go on into the next module. Without gradients, that would only hold memory."""
    return not torch.compiler.is_compiling() and torch.is_grad_enabled() and may_defer()


def _call(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A module that is fused whole, or not at all."""
    eager = not torch.compiler.is_compiling()
    is_pooling = _is(Bands, module) or _is(Peak, module)
    if is_pooling and args and args[0].ndim == 5 and all(x is None for x in (*args[1:], *kwargs.values())):
        maps, steps = args[0], args[0].shape[1]
        waiting = eager and chain_of(maps) and not is_whole(maps)  # a whole one is 3D maps
        chain = chain_of(maps) if waiting else begin(maps.flatten(0, 1))
        if chain and _is(Bands, module):
            return into_bands(chain, steps, module.counts)
        if chain and (peak := into_peak(chain, steps)) is not None:
            return peak
    if eager:
        args, kwargs = settle(args), settle(kwargs)
    own = type(module).forward
    return (tpa.forward if own is tpa.FORWARD else own)(module, *args, **kwargs)


def _is(kind: type[nn.Module], module: nn.Module) -> bool:
    """Whether `module` is one of our poolings, with the source that its fused form was written for."""
    return type(module).forward is _POOLINGS[kind] and not tpa.edited_sources.get(kind)


def _call_layers(module: Any, x: Any, leaves_pending: bool) -> Any:
    """A known layer, or a sequence of layers, called from a `forward` that is not ours."""
    own = type(module).forward
    if own is _IDENTITY:
        return x
    if torch._C._are_functorch_transforms_active() or not (leaves_pending or own is _SEQUENCE):
        return own(module, settle(x))
    if own is _SEQUENCE and leaves_pending and _hands_on():
        result = _through(module, x)
    elif own is _SEQUENCE:
        with deferring(False):
            result = _through(module, settle(x))
    else:
        chain = chain_of(x)
        chain = chain if chain and is_whole(x) else begin(x := settle(x))
        if (result := chain and RULES[own](chain, module)) is None:
            return own(module, settle(x))
    if not (leaves_pending and isinstance(result, Chain)):
        return value(result)
    return follow(x, result, getattr(module, "inplace", False))


def _through(layers: Any, x: Any) -> Any:
    """Run an nn.Sequential on a tensor, a Pending or a Chain. Watched layers are called as usual."""
    for layer, own in _flattened(layers):  # in one loop, so that no outer call keeps an input alive
        if own is not _IDENTITY:
            x = _next_layer(layer, own, x)
    return x


def _flattened(layers: Any) -> list[tuple[Any, Any]]:
    """The layers of nested sequences, each with its `forward`, or with None if it must simply be called."""
    found: list[tuple[Any, Any]] = []
    for layer in layers:
        own = None if has_hooks(layer) or has_global_hooks() else forward_of(layer)
        found += _flattened(layer) if own is _SEQUENCE else [(layer, own)]
    return found


def _next_layer(layer: Any, own: Any, x: Any) -> Any:
    chain = begin(x) if own in RULES and type(x) is not Pending else None
    if chain is not None and (longer := RULES[own](chain, layer)) is not None:
        return longer
    if torch.compiler.is_compiling():
        return layer(value(x))
    _adopt(layer)
    if own is None:
        return layer(settle(value(x)))
    return layer(follow(None, x) if isinstance(x, Chain) and layer._modules and _hands_on() else value(x))


class TPA(PlainTPA):
    """Temporal Periodic Alignment, for a model of your own: features [N, P, T, C] -> [N, P, K, C].

    Args:
        channels: Width of the features (C).
        fused: Run on the fused operations, as after `fuse`. The state dict is the same.
        **sizes: heads (the largest number up to 8 that divides C), blocks (6), ffn_width (2 C), tokens (K,
            1), period (30), components (1), position ("afpe") and decompose (True).

    Example:
        pooled = gaitformer.TPA(64, fused=True)(features)  # in place of features.amax(dim=2, keepdim=True)
    """

    def __init__(self, channels: int, fused: bool = False, **sizes: Any) -> None:
        super().__init__(channels, **sizes)
        if fused:
            fuse(self)
