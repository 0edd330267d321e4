"""The benchmark's JSON: where it ran, and each section's results, written as they come."""

import json
import math
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from gait_kernels import describe_backend, uses_triton
from gaitformer.outputs import Kind, json_with, write_output

FORMAT_VERSION = 1
RECORD = Kind("a record of the benchmark", json_with("machine"))


def write_record(path: Path, record: dict[str, Any]) -> None:
    """Whole or not at all, since a run may be stopped at any moment."""
    content = {"format_version": FORMAT_VERSION} | without_nan(record)
    write_output(path, RECORD, json.dumps(content, indent=1, allow_nan=False).encode() + b"\n")


def without_nan(value: Any) -> Any:
    """What was not measured becomes None."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(without_nan, value))
    return None if isinstance(value, float) and math.isnan(value) else value


def describe_machine(device: torch.device) -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "threads": torch.get_num_threads(),
        "fused_path": describe_backend(device),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": version("triton") if uses_triton(device) and torch.version.hip is None else None,
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
