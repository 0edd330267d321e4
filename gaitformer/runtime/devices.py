"""Chooses the device, the precision, and algorithms that repeat exactly."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils import deterministic

from gait_kernels import uses_triton
from gaitformer.errors import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # options of glibc's mallopt


def pick_device(name: str = "auto") -> torch.device:
    """Return the named device. `auto` is the current GPU if there is one, and else the CPU."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto":
        return torch.device("cuda" if gpus else "cpu")
    known = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name not in known:
        raise InputError(f"no device {name!r} here; there is {', '.join(known)}")
    return torch.device(name)


def pick_precision(name: str, device: torch.device) -> str:
    """Resolve `auto` or `fastest` to a key of DTYPES: by features, not by a timing, so that runs repeat."""
    if name not in ("auto", "fastest"):
        return name
    if device.type != "cuda":
        return "bf16" if name == "fastest" and cpu_has_bf16() else "fp32"
    with torch.cuda.device(device):
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def cpu_has_bf16() -> bool:
    """Whether the processor multiplies bf16 natively. Emulated, bf16 is several times as slow as fp32."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()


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
def environment(name: str, value: str) -> Iterator[None]:
    """Set an environment variable for a while, unless the user has set it."""
    with ExitStack() as stack:
        if name not in os.environ:
            os.environ[name] = value
            stack.callback(os.environ.pop, name, None)
        yield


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
            stack.enter_context(environment("CUBLAS_WORKSPACE_CONFIG", ":4096:8"))
            # Filling would cost a write for every allocation.
            stack.enter_context(_setting(deterministic, "fill_uninitialized_memory", False))
            torch.use_deterministic_algorithms(True)
            stack.callback(torch.use_deterministic_algorithms, False)
        yield


@contextmanager
def reusing_memory(device: torch.device) -> Iterator[None]:
    """On a CPU, make glibc keep the memory that a training step frees, for the next step.

    By default it hands the memory back, and the system then clears every page anew: a quarter of a small
    model's step. Tensors over 32 MiB are still handed back at once, and all else when this ends.
    """
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, 2**25)
    libc.mallopt(_TRIM_THRESHOLD, 2**30)
    try:
        yield
    finally:
        libc.mallopt(_TRIM_THRESHOLD, 2**26)  # both are now where glibc itself raises them to
        libc.malloc_trim(0)


def describe_device(device: torch.device) -> str:
    on_gpu = device.type == "cuda"
    return (
        f"{device} ({torch.cuda.get_device_name(device) if on_gpu else f'{torch.get_num_threads()} threads'})"
    )
