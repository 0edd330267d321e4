"""Reads an OpenGait checkpoint without running anything in it, and copies its tensors into our model."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gaitformer.errors import InputError, is_out_of_memory
from gaitformer.models.model import GaitModel
from gaitformer.opengait.names import places_in

_NAMED = 5  # tensors in a message, for each kind of fault


def read_checkpoint(path: Path) -> tuple[dict[str, Any], int]:
    """The state dict on the CPU, and the training step. A bare state dict counts as step 0."""
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        if file.peek(64).startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is only a Git LFS pointer: run `git lfs pull` to get the checkpoint")
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged pickle can raise nearly anything
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"{path} is truncated, is not a PyTorch checkpoint, or holds more than tensors and plain "
                "values. Other objects are never loaded, because they could run code"
            ) from None
    state = content.get("model", content) if isinstance(content, dict) else None
    if not (isinstance(state, dict) and any(isinstance(x, Tensor) for x in state.values())):
        raise InputError(f"{path} has no state dict under 'model', as OpenGait's checkpoints have")
    step = content.get("iteration")
    return {str(name): x for name, x in state.items()}, step if type(step) is int and step > 0 else 0


def load_weights(model: GaitModel, state: dict[str, Any], checkpoint: Path, config: Path) -> None:
    """Copy `state` into the model. Raise InputError unless it has exactly the model's tensors."""
    places = places_in(model)
    shared = {name: x for name, x in state.items() if name in places and _is_dense(x)}
    faults = {
        "Missing": [name for name in places if name not in state],
        "Extra": [name for name in state if name not in places],
        "Not a dense tensor of real numbers": [
            name for name in state if name in places and name not in shared
        ],
        "Misshapen": [
            f"{name} is {list(x.shape)}, not {list(places[name].shape)}"
            for name, x in shared.items()
            if x.shape != places[name].shape
        ],
    }
    if any(faults.values()):
        lines = [f"\n  {fault}: {_listed(names)}" for fault, names in faults.items() if names]
        raise InputError(f"{checkpoint} does not fit the model in {config}.{''.join(lines)}")
    for name, (_, view, _) in places.items():
        view.copy_(state[name].detach().reshape(view.shape))
    if broken := [name for name, place in places.items() if not place.view.isfinite().all()]:
        raise InputError(f"{checkpoint} has weights that are not finite: {_listed(broken)}")


def _is_dense(x: Any) -> bool:
    is_real = isinstance(x, Tensor) and (x.is_floating_point() or x.dtype == torch.int64)
    return is_real and x.is_cpu and x.layout == torch.strided and not x.is_nested


def _listed(names: list[str]) -> str:
    more = f"; and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return "; ".join(names[:_NAMED]) + more
