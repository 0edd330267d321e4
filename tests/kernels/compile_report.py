"""Compiles what the wrappers would launch for one GPU target, with no device, and prints JSON.

    python -m tests.kernels.compile_report sm_90

It needs a process of its own, because a process that interprets Triton cannot compile it.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from gait_kernels.cross_attention import kernel as cross_attention
from gait_kernels.decomposition import kernel as decomposition
from gait_kernels.decomposition.windows import trend_windows
from gait_kernels.position_add import kernel as position_add

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
# dtype, (N, P, T, C), queries, whether there are lengths
CASES = {
    "paper bf16": (torch.bfloat16, (2, 31, 30, 256), 8, False),
    "paper fp16": (torch.float16, (2, 31, 30, 256), 8, False),
    "paper fp32": (torch.float32, (2, 31, 30, 256), 8, False),
    "paper bf16, all frames": (torch.bfloat16, (2, 31, 100, 256), 8, True),
    "paper fp32, all frames": (torch.float32, (2, 31, 100, 256), 8, True),
    "awkward": (torch.float16, (3, 2, 70, 300), 24, True),
    "ones": (torch.float16, (1, 1, 1, 1), 1, True),
}


def launch_everything(dtype, size, rows, padded):
    clips, parts, steps, channels = size
    frames = torch.empty(size, dtype=dtype)
    queries = frames.new_empty(clips, parts, rows, channels)
    numbers = torch.arange(steps).repeat(clips, 1)
    lengths = torch.full((clips,), steps) if padded else None
    windows = trend_windows(numbers, 30, lengths)
    position_add.forward(frames, frames.new_empty(30, channels), numbers, lengths)
    position_add.backward(frames, numbers, lengths, 30)
    decomposition.forward(frames, windows)
    decomposition.backward(frames, frames, windows)
    cross_attention.forward(frames, queries, lengths)
    cross_attention.backward(queries, frames, queries, lengths)


def describe(kernel):
    facts = {"name": kernel.name, "shared": kernel.metadata.shared}
    if "ptx" not in kernel.asm:
        return facts | {"atomics": "_atomic_" in kernel.asm["amdgcn"]}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    ptx = kernel.asm["ptx"]
    return facts | {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "wide_loads": bool(re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.cg", ptx)),
        "tensor_cores": bool(re.search(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", ptx)),
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
    }


def main(target):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: TARGETS[target],
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    compiled, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda *args, **kwargs: compiled.append(run(*args, **kwargs | {"warmup": True}))

    def report(*case):
        compiled.clear()
        launch_everything(*case)
        return [describe(kernel) for kernel in compiled]

    cases = {name: report(*case) for name, case in CASES.items()}
    variants = None
    if target == "sm_90":
        compiled.clear()
        for steps in range(1, 301):
            launch_everything(torch.bfloat16, (1 + steps % 3, 1 + steps % 17, steps, 256), 8, True)
        variants = sorted({kernel.hash: kernel.name for kernel in compiled}.values())
        torch.set_float32_matmul_precision("high")
        cases["paper tf32"] = report(*CASES["paper fp32"])
    print(json.dumps({"cases": cases, "variants": variants}))


if __name__ == "__main__":
    main(sys.argv[1])
