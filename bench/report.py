"""The benchmark's record of where it ran, and its table."""

import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from bench.cases import CASES
from gait_kernels import describe_backend, uses_triton

_COLUMNS = ("Case", "Clips", "Path", "Median ms", "Quartiles", "Speed-up", "Clips/s", "Peak MiB", "GMAC/clip")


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


def format_table(cases: dict[str, Any]) -> str:
    """A Markdown table, padded to read well in a terminal too."""
    rows = [list(_COLUMNS)]
    for name, case in cases.items():
        for index, (path, result) in enumerate(case["paths"].items()):
            rows.append(
                [
                    "" if index else CASES[name].title,
                    "" if index else str(case["clips"]),
                    path,
                    _milliseconds(result["median_ms"]),
                    "-".join(map(_milliseconds, result["quartiles_ms"])),
                    f"{result['speedup']:.2f}x",
                    f"{result['clips_per_second']:,.1f}",
                    f"{result['peak_mib']:,.0f}",
                    f"{result['gmac_per_clip']:.3f}",
                ]
            )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _milliseconds(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
