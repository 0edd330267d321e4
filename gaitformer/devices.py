"""Chooses the device and the precision, and says which path runs."""

import torch

from gait_kernels import describe_backend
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


def describe_path(fused: bool, device: torch.device, precision: str) -> str:
    path = f"fused, {describe_backend(device)}" if fused else "reference, plain PyTorch"
    name = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"
    )
    return f"Path: {path}. Device: {device} ({name}), {precision}."
