"""Finds the chains of layers in a block's steps, across the blocks and `nn.Sequential`s within it."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.modules.utils import _pair

from gait_kernels.backbone.batch_norm.reference import BatchNorm
from gait_kernels.cpu.folded import fewest_values_to_fold
from gaitformer.fusion import checking
from gaitformer.fusion.chain import Chain, as_conv
from gaitformer.fusion.layers import is_untouched, memory
from gaitformer.fusion.rules import BANDS, PEAK
from gaitformer.fusion.steps import Call, Join, Split, Step, ToClips, as_steps
from gaitformer.models.layers import SubsamplingConv
from gaitformer.registry import fusion_rules

_KINDS: dict[Any, str] = {
    nn.Conv2d.forward: "conv",
    nn.Conv3d.forward: "conv",
    nn.BatchNorm2d.forward: "norm",  # and nn.BatchNorm3d's, which is the same function
    nn.SyncBatchNorm.forward: "norm",
    BatchNorm.forward: "norm",
    nn.ReLU.forward: "activation",
    nn.LeakyReLU.forward: "activation",
    nn.MaxPool2d.forward: "pool",
    nn.Identity.forward: "identity",
    SubsamplingConv.forward: "reader",
}
_CONVOLVE = nn.Conv2d._conv_forward, nn.Conv3d._conv_forward


def inline(steps: list[Step], watched: list[nn.Module]) -> list[Step]:
    """Replace each call of a block by the steps of its rule. `watched` gains the modules that this reads."""
    found: list[Step] = []
    for step in steps:
        if isinstance(step, Split):
            found.append(Split(inline(step.shortcut, watched)))
        elif isinstance(step, Call) and isinstance(step.layer, nn.Module):
            inner = _steps_of(step.layer, step.takes, watched)
            found += [step] if inner is None else inline(inner, watched)
        else:
            found.append(step)
    return found


def _steps_of(layer: nn.Module, given: tuple[str, ...], watched: list[nn.Module]) -> list[Step] | None:
    rule, lists_layers, takes = checking.find_rule(layer)
    if rule is not None or type(layer).forward in _KINDS:
        watched += checking.skeleton(layer)
    if layer_kind(layer) == "identity":
        return []
    if lists_layers and given == takes and is_untouched(layer) and checking.refusal(layer) is None:
        return as_steps(fusion_rules[rule](layer))
    return None


def layer_kind(layer: Any) -> str | None:
    """Return "conv", "norm", "activation", "pool" or "identity" for a layer that a chain can stand for."""
    kind = _KINDS.get(type(layer).forward) if isinstance(layer, nn.Module) else None
    return kind if kind is not None and is_untouched(layer) and _has_usual_settings(layer, kind) else None


def _has_usual_settings(layer: Any, kind: str) -> bool:
    if kind in ("conv", "norm") and type(layer).__name__.startswith("Parametrized"):
        return False  # reading its weight may have effects, as spectral norm's has
    if kind == "conv":
        in_int8 = memory(layer) is not None and memory(layer).grid is not None
        own = type(layer)._conv_forward in _CONVOLVE and (in_int8 or "_conv_forward" not in layer.__dict__)
        return own and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    if kind == "norm":
        return is_usual_norm(layer)
    if kind == "pool":
        window = [tuple(_pair(x)) for x in (layer.kernel_size, layer.stride, layer.padding, layer.dilation)]
        usual = any(window == [(side, side), (2, 2), (side - 2, side - 2), (1, 1)] for side in (2, 3))
        return usual and not (layer.ceil_mode or layer.return_indices)
    return getattr(layer, "negative_slope", 0) >= 0


def is_usual_norm(norm: Any) -> bool:
    """Whether a batch norm has a weight, a bias and running statistics, alone or over all processes."""
    tensors = norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.num_batches_tracked
    usual = norm.track_running_stats and getattr(norm, "process_group", None) is None
    return usual and all(x is not None for x in tensors)


def _kind(step: Step) -> str | None:
    if not isinstance(step, Call):
        return {Split: "split", Join: "join", ToClips: "clips"}.get(type(step))
    if isinstance(step.layer, nn.Module) and is_untouched(step.layer):
        pooling = {BANDS: "bands", PEAK: "peak"}.get(checking.find_rule(step.layer)[0] or "")
        if pooling is not None and checking.refusal(step.layer) is None:
            return pooling
    return "reader" if step.only_reads else layer_kind(step.layer)


def match(steps: list[Any]) -> list[Step]:
    """Return the same steps, with each run of layers that the kernels cover as one Chain."""
    kinds, steps = [_kind(step) for step in steps] + [None, None], list(steps)
    for index, step in enumerate(steps):
        if isinstance(step, Split):
            shortcut_reads = not step.shortcut or _kind(step.shortcut[0]) in ("conv", "reader")
            steps[index] = Split(
                match(step.shortcut), shortcut_reads and kinds[index + 1] in ("conv", "reader")
            )
    matched, first = [], 0
    while first < len(steps):
        step, length = (
            _chain(steps[first:], kinds[first:]) if kinds[first] in ("conv", "norm") else (steps[first], 1)
        )
        matched.append(step)
        first += length
    return matched


def _chain(steps: list[Any], kinds: list[str | None]) -> tuple[Chain, int]:
    """Return the longest chain that `steps` begin with, and how many of them it stands for."""
    found: dict[str, Any] = {}
    for kind in ("conv", "norm", "join", "activation", "pool"):
        may_follow = {"join": "norm" in found, "pool": "activation" in found and "join" not in found}
        if kinds[len(found)] == kind and may_follow.get(kind, True):
            found[kind] = getattr(steps[len(found)], "layer", None)
    start, end = ("conv" in found) + ("norm" in found), len(found)
    chain = Chain(found.get("conv"), found.get("norm"), steps[start:end], joins="join" in found)
    if start == 2 and not torch.compiler.is_dynamo_compiling():  # only eager code on a CPU asks for it
        chain.fewest_values = fewest_values_to_fold(as_conv(chain.conv), "pool" in found)
    if "activation" in found:
        is_leaky = isinstance(found["activation"], nn.LeakyReLU)
        chain.slope = found["activation"].negative_slope if is_leaky else 0.0
        chain.saves_input = is_leaky and not found["activation"].inplace
    if "pool" in found:
        chain.pool = _pair(found["pool"].kernel_size)[0]

    if kinds[end : end + 2] == ["clips", "bands"] and kinds[end - 1] == "activation" and not chain.joins:
        return replace(chain, rest=steps[start : end + 2], bands=steps[end + 1].layer), end + 2
    if kinds[end : end + 2] == ["clips", "peak"] and chain.joins:
        return replace(chain, rest=steps[start : end + 2], peak=steps[end + 1].layer), end + 2
    chain.forks = kinds[end] == "split" and steps[end].shared
    if kinds[end + chain.forks] == "conv":
        chain.next_conv = steps[end + chain.forks].layer
    return chain, end
