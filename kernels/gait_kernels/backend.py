"""Decides whether an operation runs in Triton or in PyTorch, without importing triton."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")

WITHOUT_WGMMA = "DISABLE_MMA_V3"  # set to 1, it makes Triton multiply on Hopper as it does on an A100
_TRITON_INSTALLED = find_spec("triton") is not None
_TRITON_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Compute capabilities. Before 8.0, `tl.dot` uses no tensor cores, spills, and overflows a T4's shared memory.
_OLDEST, _OLDEST_FOR_PRODUCTS = 70, 80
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


def compute_capability(device: torch.device) -> int | None:
    """Return an NVIDIA card's compute capability, such as 75 for a T4, or None for another device."""
    if device.type != "cuda" or torch.version.hip is not None:
        return None
    properties = torch.cuda.get_device_properties(device)
    return 10 * properties.major + properties.minor


def uses_triton(device: torch.device, products: bool = False) -> bool:
    """Whether tensors on `device` go through the Triton kernels, or through those with matrix `products`."""
    if not _TRITON_INSTALLED or _forced is not None:
        return _TRITON_INSTALLED and bool(_forced)
    if (capability := compute_capability(device)) is not None:
        return capability >= (_OLDEST_FOR_PRODUCTS if products else _OLDEST)
    return device.type == "cuda" or (device.type == "cpu" and interpreting())


def is_eager_cpu(maps: Tensor) -> bool:
    """Whether `maps` holds values on a CPU, and nothing is recording the operations for another runtime."""
    recording = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return not recording and type(maps) is Tensor and maps.is_cpu and maps.numel() > 0


def is_eager_cpu_training(maps: Tensor) -> bool:
    """Whether a hand-written backward pays. torch.compile and torch.func get the reference instead."""
    wants_gradient = maps.requires_grad and torch.is_grad_enabled()
    traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    return not traced and maps.is_cpu and wants_gradient and len(maps) > 0


def describe_backend(device: torch.device) -> str:
    """Say what runs the operations on `device`, and why if it is not compiled Triton."""
    if _forced is False:
        return "PyTorch operations (Triton is switched off)"
    if not _TRITON_INSTALLED:
        return "PyTorch operations (triton is not installed)"
    capability = compute_capability(device)
    if not uses_triton(device):
        needed = "a GPU" if capability is None else f"sm_{_OLDEST} or later, and this GPU is sm_{capability}"
        return f"PyTorch operations (Triton needs {needed})"
    if not uses_triton(device, products=True):
        return (
            "Triton kernels, but PyTorch operations for TPA's trend and attention and the stem's convolution "
            f"(Triton uses no tensor cores on sm_{capability})"
        )
    if interpreting():
        return "Triton kernels in the interpreter (slow; bf16 is widened to fp32)"
    return "Triton kernels"


def without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    """Switch autocast off on the device of `like`. Where it is off already, that costs the host nothing."""
    kind = like.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def dispatch(
    operator: Callable[..., Result],
    reference: Callable[..., Result],
    frames: Tensor,
    *others: Any,
    products: bool = False,
) -> Result:
    """Run the Triton operator or its reference. Both keep their inputs' dtype, under autocast too.

    `products` says that the operator's kernels multiply matrices.
    """
    if not uses_triton(frames.device, products):
        with without_autocast(frames):
            return reference(frames, *others)
    if frames.dtype not in _TRITON_DTYPES:
        raise TypeError(f"the Triton kernels take float32, float16 or bfloat16, not {frames.dtype}")
    return operator(frames, *others)
