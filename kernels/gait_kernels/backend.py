"""Decides whether an operation runs in Triton or in PyTorch, without importing triton."""

import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")

_TRITON_INSTALLED = find_spec("triton") is not None
_TRITON_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def uses_triton(device: torch.device) -> bool:
    """Whether tensors on `device` go through the Triton kernels."""
    return _TRITON_INSTALLED and (device.type == "cuda" or (device.type == "cpu" and interpreting()))


def describe_backend(device: torch.device) -> str:
    """Say what runs the operations on `device`, and why if it is not compiled Triton."""
    if not uses_triton(device):
        reason = "Triton needs a GPU" if _TRITON_INSTALLED else "triton is not installed"
        return f"PyTorch operations ({reason})"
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
