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

from gait_kernels import Conv, backend, settings
from gait_kernels.arcface import kernel as arcface
from gait_kernels.backbone.batch_norm import kernel as batch_norm
from gait_kernels.backbone.horizontal_pool import kernel as horizontal_pool
from gait_kernels.backbone.maps import to_maps
from gait_kernels.backbone.max_pool import kernel as max_pool
from gait_kernels.backbone.narrow_convolution import kernel as narrow_convolution
from gait_kernels.backbone.norm_activation import kernel as norm_activation
from gait_kernels.backbone.stem import kernel as stem
from gait_kernels.backbone.stem import op as stem_op
from gait_kernels.backbone.time_pool import kernel as time_pool
from gait_kernels.temporal.cross_attention import kernel as cross_attention
from gait_kernels.temporal.decomposition import kernel as decomposition
from gait_kernels.temporal.decomposition.windows import trend_windows
from gait_kernels.temporal.position_add import kernel as position_add
from gait_kernels.temporal.tokens import kernel as tokens
from gait_kernels.temporal.two_streams import kernel as two_streams
from gaitformer.config.model import ModelConfig
from gaitformer.fusion.transform import fuse
from gaitformer.models.model import GaitModel
from gaitformer.runtime.devices import autocast

TARGETS = {
    "sm_70": GPUTarget("cuda", 70, 32),
    "sm_75": GPUTarget("cuda", 75, 32),
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
# (H, W, C) and the pool that follows. The two layers of 128 channels are alike.
PAPER_LAYERS = [
    ((64, 44, 32), 2),
    ((16, 11, 256), 1),
    ((64, 44, 32), 1),
    ((32, 22, 64), 1),
    ((32, 22, 64), 2),
    ((16, 11, 128), 1),
]
PAPER_BANDS = (16, 8, 4, 2, 1)


def on_clips(dtype, size, heads, padded, count=1, blocks=6):
    clips, parts, steps, channels = size
    frames = torch.empty(size, dtype=dtype)
    queries, table = frames.new_empty(clips, parts, heads, channels), frames.new_empty(30, channels)
    numbers = torch.arange(steps).repeat(clips, 1)
    lengths = torch.full((clips,), steps) if padded else None
    windows = trend_windows(numbers, 30, lengths)
    position_add.forward(frames, table, numbers, lengths)
    position_add.backward(frames, numbers, lengths, 30)
    decomposition.forward(frames, windows)
    decomposition.backward(frames, frames, windows)
    cross_attention.forward(frames, queries, lengths)
    cross_attention.backward(queries, frames, queries, lengths)
    if steps <= 32:
        queries = frames.new_empty(2, heads, clips, parts, count, channels)
        _, means, trend = two_streams.prepare(frames, table, numbers, windows, lengths, count)
        _, p = two_streams.attend(frames, means, windows, lengths, queries)
        _, factors = two_streams.attend_backward(queries, frames, windows, p)
        two_streams.frames_gradient(trend, windows, lengths, (factors,) * blocks, *[(queries,) * blocks] * 2)


def on_maps(dtype, layers, last, bands, steps=2):
    for size, pool in layers:
        pixels, vector = torch.empty(steps, *size, dtype=dtype), torch.empty(size[2])
        totals, picked, places = batch_norm.moments(pixels, vector, pool)
        coefficients = batch_norm.coefficients(totals, vector, vector, 1e-5, False)
        picked = picked if pool > 1 else pixels
        out = norm_activation.forward(picked, coefficients, 0.01)
        partials = norm_activation.backward_sums(picked, coefficients, 0.01, out, None, out)[2]
        norm_activation.backward(out, pixels, coefficients, partials[0], 0.01, pool, places)
    pixels = torch.empty(steps, *last, dtype=dtype)
    for coefficients in [torch.empty(6, last[2])] + [None] * (bands != PAPER_BANDS):
        out = horizontal_pool.forward(pixels, coefficients, steps, bands)
        horizontal_pool.backward(out, pixels, coefficients, False, bands)


def on_stem(dtype, size, window, channels, stride=1, steps=2, readers=1):
    first = Conv(torch.empty(channels, size[-1], *window), None, stride, window[0] // 2)
    frames, matrix, layer = stem_op.operands(to_maps(torch.empty(steps, *size, dtype=dtype)), first)
    patches, coefficients = stem.products(frames, *layer), torch.empty(6, channels)
    out = stem.forward(frames, matrix, coefficients, 0.01, layer)
    partials = stem.backward_sums(
        frames, matrix, coefficients, 0.01, layer, out, out if readers > 1 else None, out
    )
    stem.gradients(
        partials, matrix, coefficients, (patches, patches.new_empty(len(patches), channels)), False
    )


def over_time(dtype, size, steps, norms):
    pixels, coefficients = torch.empty(steps, *size, dtype=dtype), (torch.empty(6, size[-1]),) * norms
    out, kept = time_pool.forward(pixels, pixels, coefficients, steps, 0.0)
    time_pool.backward(out, (pixels, pixels), coefficients, coefficients, kept, steps)


def on_tokens(dtype, count, channels, classes):
    update, residual = torch.empty(2, count, channels, dtype=dtype), torch.empty(2, count, channels)
    bias, lateral = torch.empty(2, channels), update.new_empty(channels, channels)
    _, normed, inverse_stds = tokens.add_norm(update, bias, residual)
    tokens.add_norm_backward(normed, inverse_stds, residual, normed)
    tokens.merge(update, bias, residual, update[0], lateral, bias[0])
    tokens.merge_backward(normed, inverse_stds, residual, normed, update[0], lateral)
    for grad in (None, update.repeat(1, 1, 2)):
        tokens.bias_gelu(update.repeat(1, 1, 2), bias.repeat(1, 2), grad)
    inputs = residual[:1], torch.empty(1, classes, channels)
    products = torch.float32 if dtype == torch.float32 else torch.float16, 16 * triton.cdiv(classes, 16)
    loss, *saved = arcface.forward(*inputs, torch.zeros(count, dtype=torch.int64), 32.0, 0.3, 0.1, *products)
    arcface.backward(loss, *inputs, *saved, 32.0)


def pool_alone(pixels, pool):
    max_pool.backward(*max_pool.forward(pixels, pool), pool, *pixels.shape[1:3])


def paper(dtype, layers=1):
    on_clips(dtype, (2, 31, 30, 256), 8, False)
    on_maps(dtype, PAPER_LAYERS[:layers], (16, 11, 256), PAPER_BANDS)
    on_stem(dtype, (64, 44, 1), (5, 5), 32)
    on_stem(dtype, (64, 44, 2), (5, 5), 32)
    over_time(dtype, (16, 11, 512), 30, 2)
    on_tokens(dtype, 2, 256, 40)
    pixels = torch.empty(2, 64, 44, 32, dtype=dtype)
    pool_alone(pixels, 3)
    norm_activation.forward(pixels, torch.empty(6, 32), 0.01, 2)  # as in inference


def residual(dtype):
    """The stems of GaitBase, of a ResNet and of a 3D network; the 3x3 pool; and both kinds of shortcut."""
    on_stem(dtype, (64, 44, 1), (3, 3), 64, readers=2)
    on_stem(dtype, (224, 224, 3), (7, 7), 64, stride=2)
    on_stem(dtype, (4, 64, 44, 1), (3, 3, 3), 32)
    on_maps(dtype, [((64, 44, 64), 3)], (16, 11, 256), PAPER_BANDS)
    pixels, coefficients = torch.empty(2, 16, 11, 256, dtype=dtype), torch.empty(6, 256)
    norm_activation.forward(pixels, coefficients, 0.0, 3)
    for own_norm in (None, coefficients):
        norm_activation.forward(pixels, coefficients, 0.0, 1, pixels, own_norm)
    for norms, activated in ((1, pixels), (2, None)):
        norm_activation.shortcut_sums(
            [pixels] * norms, [coefficients] * norms, 0.0, activated, pixels, pixels
        )
    norm_activation.backward_sums(pixels, coefficients, 0.0, pixels, pixels)
    over_time(dtype, (16, 11, 512), 30, 1)


def narrow():
    pixels = torch.empty(2, 64, 44, 32, dtype=torch.bfloat16)
    narrow_convolution.convolve(pixels, pixels.new_empty(32, 3, 3, 32), mirrored=True)
    narrow_convolution.weight_gradient(
        pixels, narrow_convolution.convolve(pixels, pixels.new_empty(64, 3, 3, 32))
    )


def awkward():
    on_clips(torch.float16, (3, 2, 29, 300), 24, True, count=3, blocks=2)
    on_maps(torch.float16, [((15, 5, 300), 2), ((15, 5, 7), 3)], (15, 5, 7), (5, 1))
    on_stem(torch.float16, (15, 5, 3), (4, 3), 70, stride=3)
    on_tokens(torch.float16, 3, 300, 7)


def ones():
    on_clips(torch.float16, (1, 1, 1, 1), 1, True, blocks=1)
    on_maps(torch.float16, [((1, 1, 1), 1), ((1, 1, 1), 3)], (1, 1, 1), (1,), steps=1)
    on_stem(torch.float16, (1, 1, 1, 1), (1, 1, 1), 1, steps=1)
    over_time(torch.float16, (1, 1, 1), 1, 1)
    on_tokens(torch.float16, 1, 1, 1)


def whole_model(dtype):
    """Whatever the fused model launches as it trains, and as it embeds a short and a long clip."""
    model = fuse(GaitModel(ModelConfig(values={"temporal": {"blocks": 1}})))
    with autocast(torch.device("cpu"), dtype):
        model(torch.zeros(1, 2, 64, 44)).sum().backward()
        with torch.no_grad():
            model.eval()(torch.zeros(1, 2, 64, 44))
        model.tpa(torch.zeros(1, 31, 40, 256, requires_grad=True)).sum().backward()
    on_tokens(dtype, 2, 256, 40)


# These cards run only some of the kernels, so the model chooses. Both precisions are defaults there.
OLD_CARD_CASES = {"fp16": lambda: whole_model(torch.float16), "fp32": lambda: whole_model(torch.float32)}
CASES = {
    "paper bf16": lambda: paper(torch.bfloat16),
    "paper fp32": lambda: paper(torch.float32),
    "paper bf16, all frames": lambda: on_clips(torch.bfloat16, (2, 31, 100, 256), 8, True),
}
SM_90_CASES = {
    "paper fp32, all frames": lambda: on_clips(torch.float32, (2, 31, 100, 256), 8, True),
    "awkward": awkward,
    "paper bf16, every layer": lambda: paper(torch.bfloat16, 6),
    "paper fp32, every layer": lambda: paper(torch.float32, 6),
    "paper fp16": lambda: paper(torch.float16),
    "ones": ones,
    "residual bf16": lambda: residual(torch.bfloat16),
    "residual fp32": lambda: residual(torch.float32),
}


def loop_instructions(cubin):
    """The length of the longest loop that multiplies on the tensor cores, or 0."""
    listing = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", cubin], text=True)
    lines = re.findall(r"^(\.L_x_\d+):|/\*\w{4,}\*/(.*);", listing, re.MULTILINE)
    starts, code, loops = {}, [], []
    for label, instruction in lines:
        starts[label] = len(code)
        code += [instruction] if instruction else []
        if (jump := re.search(r"BRA.*(\.L_x_\d+)", instruction)) and jump[1] in starts:
            loops.append(code[starts[jump[1]] :])
    return max((len(loop) for loop in loops if "MMA" in "".join(loop)), default=0)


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
        if kernel.name.startswith("_stem") and kernel.metadata.target.arch == 90:
            facts |= {"loop": loop_instructions(cubin.name), "warps": kernel.metadata.num_warps}
    ptx = kernel.asm["ptx"]
    return facts | {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "wide_loads": bool(re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.cg", ptx)),
        "scalar_loads": bool(re.search(r"ld\.global(\.\w+)*(?<!\.v[24])\.b(16|32) ", ptx)),
        "tensor_cores": bool(re.search(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", ptx)),
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
    }


def main(target):
    if TARGETS[target].backend == "hip":
        torch.version.hip = "as in a build for AMD"
    else:  # so the CPU's tensors take this card's path, and its tuned settings
        backend.compute_capability = settings.compute_capability = lambda _: TARGETS[target].arch
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: TARGETS[target],
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    compiled, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda *args, **kwargs: compiled.append(run(*args, **kwargs | {"warmup": True}))

    described = {}

    def report(case):
        compiled.clear()
        case()
        for kernel in compiled:
            if kernel.hash not in described:
                described[kernel.hash] = describe(kernel)
        return [described[kernel.hash] for kernel in compiled]

    chosen = {"sm_70": OLD_CARD_CASES, "sm_75": OLD_CARD_CASES, "sm_90": CASES | SM_90_CASES}.get(
        target, CASES
    )
    cases = {name: report(case) for name, case in chosen.items()}
    variants = None
    if target == "sm_90":
        compiled.clear()
        for steps in range(1, 301):
            on_clips(torch.bfloat16, (1 + steps % 3, 1 + steps % 17, steps, 256), 8, True)
            on_maps(torch.bfloat16, PAPER_LAYERS[:1], (16, 11, 256), PAPER_BANDS, steps)
        for steps in (1, 2, 16, 17):
            on_stem(torch.bfloat16, (steps, 64, 44, 1), (3, 3, 3), 32, steps=steps)
            over_time(torch.bfloat16, (steps, 11, 512), steps, 2)
            pool_alone(torch.empty(steps, 64, 44, 32, dtype=torch.bfloat16), 3)
            on_tokens(torch.bfloat16, steps, 256, steps)
        variants = sorted({kernel.hash: kernel.name for kernel in compiled}.values())
        torch.set_float32_matmul_precision("high")
        cases["paper tf32"] = report(lambda: on_clips(torch.float32, (2, 31, 30, 256), 8, False))
    print(json.dumps({"cases": cases, "variants": variants, "narrow": target == "sm_90" and report(narrow)}))


if __name__ == "__main__":
    main(sys.argv[1])
