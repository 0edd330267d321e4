"""The benchmark's JSON: where it ran, each section's results and each failure, written as they come."""

import json
import math
import platform
import re
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from bench.plan import Plan
from bench.timing import measure_ceilings, release_memory
from gait_kernels import describe_backend, uses_triton
from gaitformer.outputs import Kind, json_with, write_output

FORMAT_VERSION = 1
RECORD = Kind("a record of the benchmark", json_with("machine"))


class Recorder:
    """Holds the record, and hands it to `save` at each change, since a run may be stopped at any moment."""

    def __init__(self, plan: Plan, precision: str, save: Callable[[dict[str, Any]], None]) -> None:
        self._save, machine = save, describe_machine(plan.setup.device)
        self.content: dict[str, Any] = {"format_version": FORMAT_VERSION, "machine": machine}
        self.content |= {"precision": precision, "preset": plan.size}
        self.add("ceilings", measure_ceilings(plan.setup))
        release_memory()

    def add(self, section: str, results: list[Any] | dict[str, Any]) -> None:
        """Rows are appended to the section's, and entries replace those of their name."""
        own, results = self.content.setdefault(section, type(results)()), _without_nan(results)
        self.content[section] = own + results if isinstance(results, list) else own | results
        self._save(self.content)

    def fail(self, what: str, why: str) -> None:
        print(f"Failed: {what}: {why}", file=sys.stderr, flush=True)
        self.add("failures", {what: why})


def write_json(path: Path, content: dict[str, Any], kind: Kind = RECORD) -> None:
    write_output(path, kind, json.dumps(content, indent=1, allow_nan=False).encode() + b"\n")


def _without_nan(value: Any) -> Any:
    """What was not measured becomes None."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_nan, value))
    return None if isinstance(value, float) and math.isnan(value) else value


def describe_machine(device: torch.device) -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "threads": torch.get_num_threads(),
        "fused_path": describe_backend(device),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": import_module("triton").__version__ if uses_triton(device) else None,
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
