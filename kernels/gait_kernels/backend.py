"""Decides whether an operation runs in Triton or in PyTorch, without importing triton."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")

_TRITON_INSTALLED = find_spec("triton") is not None
_TRITON_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_forced: bool | None = None


@contextmanager
def force_backend(triton: bool) -> Iterator[None]:
    """Take one path on every device. Triton on a CPU is only for counting launches without running them."""
    global _forced
    before, _forced = _forced, triton
    try:
        yield
    finally:
        _forced = before


def without_triton() -> AbstractContextManager[None]:
    """Within this, the operations run as PyTorch operations, on a GPU too."""
    return force_backend(triton=False)


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def uses_triton(device: torch.device) -> bool:
    """Whether tensors on `device` go through the Triton kernels."""
    runs_there = device.type == "cuda" or (device.type == "cpu" and interpreting())
    return _TRITON_INSTALLED and (runs_there if _forced is None else _forced)


def describe_backend(device: torch.device) -> str:
    """Say what runs the operations on `device`, and why if it is not compiled Triton."""
    if not uses_triton(device):
        reason = "Triton needs a GPU" if _TRITON_INSTALLED else "triton is not installed"
        return f"PyTorch operations ({'Triton is switched off' if _forced is False else reason})"
    if interpreting():
        return "Triton kernels in the interpreter (slow; bf16 is widened to fp32)"
    return "Triton kernels"


def dispatch(
    operator: Callable[..., Result], reference: Callable[..., Result], frames: Tensor, *others: Any
) -> Result:
    """Run the Triton operator or its reference. Both keep their inputs' dtype, under autocast too."""
    if not uses_triton(frames.device):
        with torch.autocast(frames.device.type, enabled=False):
            return reference(frames, *others)
    if frames.dtype not in _TRITON_DTYPES:
        raise TypeError(f"the Triton kernels take float32, float16 or bfloat16, not {frames.dtype}")
    return operator(frames, *others)
