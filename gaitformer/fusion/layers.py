"""What the patterns need to know of a module: its `forward`, its hooks, and its state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module
from torch.utils.module_tracker import ModuleTracker


def forward_of(module: nn.Module) -> Callable[..., Any] | None:
    """The function that defines what `module` computes, or None if the user gave it one of its own."""
    own = module.__dict__.get("forward")
    is_ours = isinstance(own, partial) and own.func.__module__ == "gaitformer.fusion.transform"
    return type(module).forward if own is None or is_ours else None


def has_hooks(module: nn.Module) -> bool:
    """Whether anything watches its calls. They must then happen, on ordinary tensors."""
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def has_global_hooks() -> bool:
    """Those with which PyTorch's FLOP counter follows the modules do not count: it should see what runs."""
    forward = torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks
    backward = torch_module._global_backward_hooks, torch_module._global_backward_pre_hooks
    hooks = [hook for hooks in (*forward, *backward) for hook in hooks.values()]
    return any(not isinstance(getattr(hook, "__self__", None), ModuleTracker) for hook in hooks)


def remembered(module: nn.Module, key: tuple[Any, ...], derive: Callable[[], Any]) -> Any:
    """What `derive` makes of the module's weights. After `fold`, it is derived once."""
    kept = module.__dict__.get("_derived")
    if kept is None or (key not in kept and torch.compiler.is_compiling()):
        return derive()
    if key not in kept:
        with torch.inference_mode(False), torch.no_grad():
            kept[key] = derive()
    return kept[key]


@contextmanager
def restoring(module: nn.Module) -> Iterator[None]:
    """Undo what happens to the running statistics, and to any other buffer, meanwhile."""
    before = [buffer.clone() for buffer in module.buffers()]
    try:
        yield
    finally:
        for buffer, value in zip(module.buffers(), before, strict=True):
            buffer.detach().copy_(value)
