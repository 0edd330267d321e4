"""Every launch compiles for each GPU target, and compiles well. None of this needs a GPU."""

import json
import re
from functools import cache

import pytest
import torch

from tests.processes import run_python

pytest.importorskip("triton")

KERNELS = sorted(
    """
    _add_position _sum_parts _sum_phases _decompose _decompose_backward
    _attend _attend_backward_one_tile _attend_backward_queries _attend_backward_frames
    _prepare_streams _attend_streams _attend_streams_backward _streams_gradient
    _sum_moments _finish_moments _activate _activate_backward_sums _activate_backward
    _pool_bands _pool_bands_backward _max_pool _max_pool_backward _stem_moments _stem _stem_backward
    _add_norm _add_norm_backward _lateral_input _bias_gelu _unit_rows _arcface
    """.split()  # noqa: SIM905
)
# Consumer NVIDIA cards allow a block 99 KB, and gfx942 64 KB.
SHARED_LIMITS = {"sm_80": 99 * 1024, "sm_90": 99 * 1024, "sm_100": 99 * 1024, "gfx942": 64 * 1024}


@cache
def report(target):
    return json.loads(run_python("-m", "tests.kernels.compile_report", target).stdout.splitlines()[-1])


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
    left_out = "attend|streams|decompose|stem|max_pool"  # those with products, and the pool after a stem
    assert names == {name for name in KERNELS if not re.search(left_out, name)}
    assert [kernel for kernel in kernels if kernel["shared"] > shared] == []


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch, but no GPU")
@pytest.mark.parametrize("clips", [1, 256])
@pytest.mark.parametrize("path", ["reference", "algebra", "fused"])
def test_torch_compile_builds_the_model_for_a_gpu(path, clips):
    output = run_python("-m", "tests.kernels.fake_cuda", path, clips, CUDA_VISIBLE_DEVICES="").stdout
    built = json.loads(output.splitlines()[-1])
    ours = ["add_norm", "bias_gelu", "horizontal_pool", "merge_streams", "norm_activation"]
    ours += ["streams_attend", "streams_prepare"]
    assert built["kernels"] > 0 and built["operators"] == (ours if path == "fused" else [])


@pytest.mark.parametrize("network", ["paper", "residual"])
def test_no_spills_in_the_paper_s_model_or_in_residual_networks(network):
    assert [kernel for kernel in launches("sm_90", network) if kernel["stack"]] == []


def test_128_bit_loads_at_the_paper_s_shapes():
    assert [kernel for kernel in launches("sm_90", "paper") if not kernel["wide_loads"]] == []


@pytest.mark.parametrize(
    ("dtype", "expected"), [("bf16", True), ("fp16", True), ("tf32", True), ("fp32", False)]
)
def test_attention_uses_tensor_cores_unless_full_fp32_is_asked_for(dtype, expected):
    attention = [
        kernel
        for kernel in launches("sm_90", f"paper {dtype}")
        if re.search("attend|gradient", kernel["name"])
    ]
    assert {kernel["tensor_cores"] for kernel in attention} == {expected}


def test_each_kernel_compiles_once_for_all_lengths_and_batch_sizes():
    two_uses = ["_pool_bands_backward", "_add_norm", "_add_norm_backward", "_bias_gelu", "_unit_rows"]
    assert report("sm_90")["variants"] == sorted([*KERNELS, *two_uses])
