"""Says what a fused module runs."""

from typing import Any

import torch
from torch import nn

from gait_kernels import describe_backend
from gait_kernels.winograd import Winograd
from gaitformer.config.model import FRAME_HEIGHT, FRAME_WIDTH
from gaitformer.devices import describe_device
from gaitformer.fusion.chain import Chain, watchers
from gaitformer.fusion.layers import restoring
from gaitformer.fusion.transform import is_fused, survey
from gaitformer.models.model import GaitModel


def chains_run(module: nn.Module, *inputs: Any) -> list[Chain]:
    """Call the module, note each chain of layers that it runs, and undo the call's effects."""
    chains: list[Chain] = []
    watchers.append(chains.append)
    try:
        with restoring(module), torch.random.fork_rng({x.device for x in module.parameters() if x.is_cuda}):
            module(*inputs)
    finally:
        watchers.pop()
    return chains


def explain(module: nn.Module, *inputs: Any) -> str:
    """Run a fused module once, and say what happened to each of its batch norms, poolings and TPAs.

    The module is left as it was.

    Example:
        print(gaitformer.explain(model, frames))  # backbone.stages.0.0.1: batch norm + LeakyReLU + ...
    """
    if not is_fused(module):
        return "This module is not fused."
    chains = chains_run(module, *inputs)
    ran = {part.norm.module: x for x in chains for part in (x, x.shortcut) if part and part.norm}
    lines = [f"Runs on {describe_backend(next(module.parameters(), torch.empty(0)).device)}."]
    for name, fate in survey(module).items():
        layer = module.get_submodule(name)
        if fate.startswith("fused with"):
            joined = layer in ran and "+" in ran[layer].description
            fate = ran[layer].description if joined else "left alone, since no layer beside it fits a pattern"
        lines.append(f"{name or 'the module'}: {fate}")
    return "\n".join(lines)


def has_fused_operations(model: GaitModel) -> bool:
    return is_fused(model) and any(not name.startswith("head") for name in survey(model))


def left_alone(model: GaitModel) -> list[str]:
    """A line for each layer of a fused model that runs unfused because it was changed."""
    fates = survey(model).items() if is_fused(model) else ()
    return [f"{name} is {fate}." for name, fate in fates if fate.startswith("left")]


def count_winograd(folded: GaitModel) -> int:
    """How many convolutions of a model that `fold` has made run by Winograd's algorithm."""
    with torch.no_grad():
        chains = chains_run(folded, torch.zeros(1, 9, FRAME_HEIGHT, FRAME_WIDTH))
    return len({chain.conv for chain in chains if chain.conv and isinstance(chain.layer().on_cpu, Winograd)})


def describe_path(model: GaitModel, precision: str, detail: str = "") -> str:
    """The line that every command prints before it computes."""
    path = "reference, plain PyTorch"
    if has_fused_operations(model):
        path = f"fused, {describe_backend(model.device)}"
    elif is_fused(model):
        path = f"plain PyTorch, since no fused operation applies to {model.description}"
    return f"Path: {path}{detail and '; '}{detail}. Device: {describe_device(model.device)}, {precision}."
