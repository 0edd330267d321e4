"""Every launch compiles for each GPU target, and compiles well. None of this needs a GPU."""

import json
import re
from functools import cache

import pytest
import torch

from gait_kernels.settings import DEFAULTS
from tests.processes import run_python

pytest.importorskip("triton")

KERNELS = sorted(
    """
    _add_position _sum_parts _sum_phases _decompose _decompose_backward
    _attend _attend_backward_one_tile _attend_backward_queries _attend_backward_frames
    _prepare_streams _attend_streams _attend_streams_backward _streams_gradient
    _sum_moments _finish_moments _activate _activate_backward_sums _activate_backward
    _pool_bands _pool_bands_backward _max_pool _max_pool_backward _pool_time _pool_time_backward
    _stem_products _stem _stem_backward _stem_gradients
    _add_norm _add_norm_backward _lateral_input _bias_gelu _unit_rows _arcface
    """.split()  # noqa: SIM905
)
# Consumer NVIDIA cards allow a block 99 KB, and gfx942 64 KB.
SHARED_LIMITS = {"sm_80": 99 * 1024, "sm_90": 99 * 1024, "sm_100": 99 * 1024, "gfx942": 64 * 1024}


@cache
def report(target):
    """Line numbers for a debugger change no instruction, and take a tenth of the time."""
    output = run_python("-m", "tests.kernels.compile_report", target, TRITON_DISABLE_LINE_INFO="1").stdout
    return json.loads(output.splitlines()[-1])


def launches(target, prefix=""):
    cases = report(target)["cases"]
    found = [kernel | {"case": case} for case in cases if case.startswith(prefix) for kernel in cases[case]]
    assert found
    return found


@pytest.mark.parametrize("target", SHARED_LIMITS)
def test_every_kernel_compiles_fits_shared_memory_and_has_no_atomics(target):
    kernels = launches(target)
    assert sorted({kernel["name"] for kernel in kernels}) == KERNELS
    assert [
        kernel for kernel in kernels if kernel["shared"] > SHARED_LIMITS[target] or kernel["atomics"]
    ] == []


@pytest.mark.parametrize(("target", "shared"), [("sm_70", 96 * 1024), ("sm_75", 64 * 1024)])
def test_what_a_v100_or_a_t4_launches_fits_its_shared_memory(target, shared):
    kernels = launches(target)
    names = {kernel["name"] for kernel in kernels}
    left_out = "attend|streams|decompose|stem|max_pool|time"  # those with products, and other models' pools
    assert names == {name for name in KERNELS if not re.search(left_out, name)}
    assert [kernel for kernel in kernels if kernel["shared"] > shared] == []


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch, but no GPU")
@pytest.mark.parametrize("clips", [1, 256])
@pytest.mark.parametrize("path", ["reference", "algebra", "fused"])
def test_torch_compile_builds_the_model_for_a_gpu(path, clips):
    output = run_python("-m", "tests.kernels.fake_cuda", path, clips, CUDA_VISIBLE_DEVICES="").stdout
    built = json.loads(output.splitlines()[-1])
    ours = [
        "add_norm",
        "bias_gelu",
        "horizontal_pool",
        "merge_streams",
        "narrow_convolution",
        "norm_activation",
    ]
    ours += ["stem", "streams_attend", "streams_prepare"]
    assert built["kernels"] > 0 and built["operators"] == (ours if path == "fused" else [])


@pytest.mark.parametrize("network", ["paper", "residual"])
def test_no_spills_in_the_paper_s_model_or_in_residual_networks(network):
    assert [kernel for kernel in launches("sm_90", network) if kernel["stack"]] == []


def test_the_narrow_convolutions_fit_hopper_which_alone_runs_them():
    kernels = report("sm_90")["narrow"]
    assert {kernel["name"] for kernel in kernels} == {"_narrow_convolution", "_narrow_weight"}
    assert all(x["tensor_cores"] and x["wide_loads"] and x["shared"] <= 227 * 1024 for x in kernels)
    assert not any(x["stack"] or x["atomics"] for x in kernels)


def test_128_bit_loads_at_the_paper_s_shapes():
    """But for the kernel that reads only frames: their segments lie 64 bits apart, and that is its load."""
    narrow = [kernel for kernel in launches("sm_90", "paper") if not kernel["wide_loads"]]
    assert [kernel for kernel in narrow if kernel["name"] != "_stem_products" or kernel["scalar_loads"]] == []


@pytest.mark.parametrize(("name", "passes"), [("_stem_products", None), ("_stem", 1), ("_stem_backward", 2)])
def test_the_stem_fills_an_h100_and_issues_its_instructions_faster_than_its_bytes_move(name, passes):
    """With one input channel and with two. A turn of the loop makes `passes` over a tile of 16-bit values."""
    kernels = [kernel for kernel in report("sm_90")["cases"]["paper bf16"] if kernel["name"] == name]
    issued_per_byte = 132 * 4 * 1.755e9 / 3.0e12  # in warps: 4 schedulers on each of 132 SMs, against 3 TB/s
    assert len(kernels) == 2
    for kernel in kernels:
        programs = min(2**16 // (32 * kernel["warps"] * kernel["registers"]), 227 * 1024 // kernel["shared"])
        assert programs * kernel["warps"] >= 16
        if passes:
            assert (
                0 < kernel["loop"] * kernel["warps"] < issued_per_byte * passes * 2 * DEFAULTS[name[1:]].tile
            )


@pytest.mark.parametrize(
    ("dtype", "expected"), [("bf16", True), ("fp16", True), ("tf32", True), ("fp32", False)]
)
def test_attention_uses_tensor_cores_unless_full_fp32_is_asked_for(dtype, expected):
    attention = [
        kernel
        for kernel in launches("sm_90", f"paper {dtype}")
        if re.search("attend|streams_gradient", kernel["name"])
    ]
    assert {kernel["tensor_cores"] for kernel in attention} == {expected}


def test_each_kernel_compiles_once_for_all_lengths_and_batch_sizes():
    two_uses = ["_pool_bands_backward", "_add_norm", "_add_norm_backward", "_bias_gelu", "_unit_rows"]
    assert report("sm_90")["variants"] == sorted([*KERNELS, *two_uses])
