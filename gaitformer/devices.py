"""Chooses the device, the precision, and algorithms that repeat exactly."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils import deterministic

from gait_kernels import uses_triton
from gaitformer.errors import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def pick_device(name: str = "auto") -> torch.device:
    """`auto` is the current GPU if there is one, else the CPU."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto":
        return torch.device("cuda" if gpus else "cpu")
    known = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name not in known:
        raise InputError(f"no device {name!r} here; there is {', '.join(known)}")
    return torch.device(name)


def pick_precision(name: str, device: torch.device) -> str:
    """Resolve `auto` to a key of DTYPES."""
    if name != "auto":
        return name
    if device.type != "cuda":
        return "fp32"
    with torch.cuda.device(device):
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def autocast(device: torch.device, dtype: torch.dtype, cache: bool = True) -> torch.autocast:
    halved = dtype.itemsize == 2
    return torch.autocast(device.type, dtype if halved else None, enabled=halved, cache_enabled=cache)


@contextmanager
def _setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Change one of PyTorch's flags for a while. One that has the value already is not written."""
    if (before := getattr(owner, name)) == value:
        yield
        return
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def _cudnn_algorithms(repeating: bool) -> Iterator[None]:
    cudnn = torch.backends.cudnn
    with _setting(cudnn, "deterministic", repeating), _setting(cudnn, "benchmark", not repeating):
        yield


@contextmanager
def full_precision() -> Iterator[None]:
    """Compute fp32 as fp32, never as TF32 or bf16, by algorithms that repeat exactly.

    In less, rounding would depend on the batch size enough to change a ranking.
    """
    backends: Any = torch.backends
    cuda, cudnn, mkldnn = backends.cuda, backends.cudnn, backends.mkldnn
    with ExitStack() as stack:
        stack.enter_context(_cudnn_algorithms(repeating=True))
        # The general flags come first: one that only inherits its value is then left to inherit.
        for owner in (backends, cudnn, cuda.matmul, cudnn.conv, mkldnn.matmul, mkldnn.conv):
            stack.enter_context(_setting(owner, "fp32_precision", "ieee"))
        yield


@contextmanager
def repeatable(wanted: bool, device: torch.device, fused: bool) -> Iterator[None]:
    """On a GPU, choose between algorithms that repeat exactly and the fastest ones. A CPU's always repeat."""
    if device.type != "cuda":
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(_cudnn_algorithms(repeating=wanted))
        # The kernels have no atomics. PyTorch's attention and table lookup do, unless they are told not to.
        strict = wanted and not (fused and uses_triton(device, products=True))
        if strict and not torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            # Filling would cost a write for every allocation.
            stack.enter_context(_setting(deterministic, "fill_uninitialized_memory", False))
            torch.use_deterministic_algorithms(True)
            stack.callback(torch.use_deterministic_algorithms, False)
        yield


def describe_device(device: torch.device) -> str:
    on_gpu = device.type == "cuda"
    return (
        f"{device} ({torch.cuda.get_device_name(device) if on_gpu else f'{torch.get_num_threads()} threads'})"
    )
