"""Says what a fused module runs."""

from typing import Any

import torch
from torch import nn

from gait_kernels import describe_backend
from gait_kernels.cpu.winograd import Winograd
from gaitformer.config.model import FRAME_HEIGHT, FRAME_WIDTH
from gaitformer.fusion.checking import find_rule, refusal
from gaitformer.fusion.layers import CONTAINERS, is_fused, memory, restoring
from gaitformer.fusion.matching import layer_kind
from gaitformer.fusion.operation import Operation
from gaitformer.fusion.rules import BANDS, METHODS, PEAK, SHAPES, TPA
from gaitformer.models.model import GaitModel
from gaitformer.runtime.devices import describe_device

_NORM = "fused with a ReLU or LeakyReLU that follows it, and the pool and convolution after that"
_FUSED = {TPA: "fused TPA", BANDS: "fused horizontal pooling"}


def survey(module: nn.Module, name: str = "", ruled: bool = False) -> dict[str, str]:
    """Return what `fuse` can do with each batch norm, pooling, TPA and hand-written block, by name.

    `ruled` says that the code that calls `module` has a rule.
    """
    if isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm):
        cause = (
            "it has hooks or is no usual batch norm" if ruled else "the code that calls it runs as written"
        )
        return {name: _NORM if ruled and layer_kind(module) else f"left alone, since {cause}"}
    found, method = {}, next((x for x in METHODS if x in vars(module) and find_rule(module, x)[0]), None)
    if method is not None:
        rule, lists_layers, _ = find_rule(module, method)
        checked = [None, *memory(module).verdicts.values()]  # a user's `forward` needs a call's arguments
        reason = refusal(module, method) if lists_layers or rule in SHAPES else checked[-1]
        if reason is None and not lists_layers:
            return {} if rule == PEAK else {name: _FUSED.get(rule, "fused by its rule")}
        found, ruled = {name: f"left alone, since {reason}"} if reason else {}, reason is None
    elif not isinstance(module, CONTAINERS):
        ruled = False
        if any(layer_kind(x) == "norm" for x in module.children()):
            found[name] = f"runs as written, since {type(module).__name__} has no rule"
    for own, child in module.named_children():
        if not (isinstance(module, GaitModel) and own == "head"):  # its norms are of vectors
            found |= survey(child, f"{name}.{own}".lstrip("."), ruled)
    return found


def operations_run(module: nn.Module, *inputs: Any) -> list[Operation]:
    """Call the module, note each operation on feature maps that it runs, and undo the call's effects."""
    log, memories = list[Operation](), [memory(x) for x in module.modules() if is_fused(x)]
    for own in memories:
        own.log = log
    try:
        with restoring(module), torch.random.fork_rng({x.device for x in module.parameters() if x.is_cuda}):
            module(*inputs)
    finally:
        for own in memories:
            own.log = None
    return log


def explain(module: nn.Module, *inputs: Any) -> str:
    """Run a fused module once, and say what happened to its batch norms, poolings, TPAs and blocks.

    The module is left as it was.

    Example:
        print(gaitformer.explain(model, frames))  # backbone.stages.0.0.1: batch norm + LeakyReLU + ...
    """
    if not is_fused(module):
        return "This module is not fused."
    operations = operations_run(module, *inputs)
    ran = {
        part.norm.module: x.description for x in operations for part in (x, x.shortcut) if part and part.norm
    }
    lines = [f"Runs on {describe_backend(next(module.parameters(), torch.empty(0)).device)}."]
    for name, fate in survey(module).items():
        if "+" in (description := ran.get(module.get_submodule(name), "")):
            fate = description
        elif fate == _NORM:
            fate = "left alone, since no layer beside it fits a pattern"
        lines.append(f"{name or 'the module'}: {fate}")
    return "\n".join(lines)


def has_fused_operations(model: GaitModel) -> bool:
    return is_fused(model) and any(fate.startswith("fused") for fate in survey(model).values())


def left_alone(model: GaitModel) -> list[str]:
    """Return a line for each block or layer that runs unfused because it was changed or has no rule."""
    fates = survey(model).items() if is_fused(model) else ()
    own = [(name, x) for name, x in fates if not (x.startswith("fused") or x.endswith("runs as written"))]
    return [f"{name or 'The model'}: {fate}." for name, fate in own]


def count_winograd(folded: GaitModel) -> int:
    """Return how many convolutions of a model that `fold` has made run by Winograd's algorithm."""
    with torch.no_grad():
        operations = operations_run(folded, torch.zeros(1, 9, FRAME_HEIGHT, FRAME_WIDTH))
    return len({id(x.folded) for x in operations if x.folded and isinstance(x.folded.on_cpu, Winograd)})


def describe_path(model: GaitModel, precision: str, detail: str = "") -> str:
    """Return the line that every command prints before it computes."""
    path = "reference, plain PyTorch"
    if has_fused_operations(model):
        path = f"fused, {describe_backend(model.device)}"
    elif is_fused(model):
        path = f"plain PyTorch, since no fused operation applies to {model.description}"
    return f"Path: {path}{detail and '; '}{detail}. Device: {describe_device(model.device)}, {precision}."
