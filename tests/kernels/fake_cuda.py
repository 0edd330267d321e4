"""Runs torch.compile for an H100 on tensors that have shapes but no values, and prints what it built as JSON.

    python -m tests.kernels.fake_cuda fused 1

The arguments are the path and the number of clips. Inductor writes the code of an embedding in bf16, and
Triton compiles that for sm_90, but nothing runs. It needs a CUDA build of torch, and no GPU. There is no
backward, since autograd asks the driver for its streams.
"""

import json
import re
import sys
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import torch
import torch._inductor.compile_fx
import torch._inductor.runtime.triton_helpers
import triton
from torch._inductor.codecache import PyCodeCache
from torch._inductor.graph import GraphLowering
from torch._subclasses import FakeTensorMode
from triton.backends.compiler import GPUTarget

from gait_kernels import without_triton
from gaitformer.config.model import ModelConfig
from gaitformer.fusion.transform import TPA, fuse
from gaitformer.models.model import GaitModel
from gaitformer.runtime.devices import full_precision

TARGET = GPUTarget("cuda", 90, 32)
H100 = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
)


class Generated(Exception):
    """Stops a call where the generated code would start to run."""


def flash_attention(q, k, v, attn_mask=None):
    """PyTorch would ask the driver which attention to take."""
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v)[0]


def stand_in_for_the_driver(sources):
    def generate(graph):
        sources.append(graph.codegen()[0].value)
        return SimpleNamespace(call=stop, key="", __file__=__file__)

    def stop(_):
        raise Generated

    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: TARGET))
    torch._inductor.runtime.triton_helpers.set_driver_to_gpu = lambda: None
    torch.cuda._lazy_init = lambda: None
    torch.cuda._get_device_properties = lambda _: H100
    torch.cuda.device_count = lambda: 1
    torch._inductor.compile_fx._check_triton_bf16_support = lambda _: None
    torch._dynamo.utils.common_constant_types.add(SimpleNamespace)  # as the real properties are
    torch._C._cuda_getDevice = lambda: 0
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda._exchange_device, torch.cuda._maybe_exchange_device = lambda _: 0, lambda _: 0
    torch.nn.functional.scaled_dot_product_attention = flash_attention
    torch.utils._triton.has_triton = lambda **_: True
    torch._inductor.scheduler.has_triton = lambda **_: True
    GraphLowering.compile_to_module = generate
    torch._inductor.config.force_disable_caches = True
    # These two passes run operators on the card.
    torch._inductor.config.shape_padding = torch._inductor.config.joint_graph_constant_folding = False


def compile_kernels(source):
    """Compile a generated module's Triton kernels in their first configuration, and return their number."""
    # Each runs from its own imports to the end of its function. In older releases, that text is in a string.
    kernels = re.findall(
        r"(import triton\n(?:(?!import triton\n).)*?\ndef (triton_\w+)\(.*?\n)(?=\S)", source, re.DOTALL
    )
    for code, name in kernels:
        imports = "import os\nfrom torch._inductor.runtime.runtime_utils import cache_dir\n"
        tuner = getattr(PyCodeCache.load(imports + code), name)
        assert tuner._precompile_config(tuner.configs[0]).kernel
    return len(kernels)


def main(path, clips):
    sources = []
    fuse(TPA(8, blocks=1))  # its first call runs TPA on the CPU, which the stand-ins cannot
    stand_in_for_the_driver(sources)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.device("cuda:0"):
        model = GaitModel(ModelConfig()).eval()
        model = model if path == "reference" else fuse(model)
        frames = torch.empty(int(clips), 30, 64, 44)
        numbers = torch.empty(int(clips), 30, dtype=torch.int64) if int(clips) > 1 else None
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    backend = without_triton() if path == "algebra" else nullcontext()
    with torch.no_grad(), full_precision(), backend, suppress(Generated):
        torch.compile(model, fullgraph=True, dynamic=False)(frames, numbers)
    operators = sorted(set(re.findall(r"= torch\.ops\.gait_kernels\.(\w+)", "".join(sources))))
    print(json.dumps({"kernels": sum(map(compile_kernels, sources)), "operators": operators}))


if __name__ == "__main__":
    main(*sys.argv[1:])
