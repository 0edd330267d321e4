"""The operations as PyTorch operators: registration, compilation, dispatch and checks."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import gait_kernels.flops  # noqa: F401
from gait_kernels import (
    Conv,
    add_norm,
    add_position,
    arcface_loss,
    cross_attend,
    decompose,
    describe_backend,
    norm_activate,
    norm_add_activate,
    pool_bands,
    stem_activate,
    uses_triton,
    without_triton,
)
from gait_kernels.launch import dot_precision
from gait_kernels.temporal.decomposition.windows import trend_windows
from tests.kernels.cases import (
    OPERATIONS,
    SEPARATE,
    Shape,
    as_tuple,
    assert_matches_reference,
    every_operation,
    every_separate_operation,
    leaves,
    make_arguments,
    make_grads,
    needs_products,
    outputs_and_gradients,
)

SMALL = Shape(parts=1, steps=5, channels=8, period=3)
PADDED = Shape(parts=1, steps=5, channels=8, period=3, lengths=(5, 2))


@needs_products
@every_separate_operation
@pytest.mark.parametrize("shape", [SMALL, PADDED], ids=["whole", "padded"])
def test_opcheck(triton_device, name, shape):
    frames, *others = make_arguments(name, shape, device=triton_device)
    if name == "decomposition":
        others = [trend_windows(*others)]
    results = torch.library.opcheck(
        getattr(torch.ops.gait_kernels, name), leaves([frames.nan_to_num(), *others])
    )
    assert set(results.values()) == {"SUCCESS"}


@needs_products
@pytest.mark.parametrize("name", [name for name in OPERATIONS if name not in SEPARATE])
def test_schemas_and_fakes_of_every_call(triton_device, name):
    """`opcheck` on what the operation really calls. Its gradients under tracing are in the next test."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "gait_kernels":
                calls.append((func, tree_map_only(torch.Tensor, torch.detach, args)))
            return func(*args, **kwargs or {})

    arguments = make_arguments(name, SMALL, device=triton_device)
    grads = make_grads(name, arguments)
    with Recorder():
        outputs_and_gradients(OPERATIONS[name][0], arguments, grads)
    assert len(calls) >= 2
    for operator, inputs in dict(calls).items():
        results = torch.library.opcheck(
            operator,
            inputs,
            test_utils=["test_faketensor"] + ["test_schema"] * ("streams_prepare." not in str(operator)),
        )
        assert set(results.values()) == {"SUCCESS"}


@every_operation
def test_compiles_without_a_graph_break(triton_device, name):
    torch.compiler.reset()
    compiled = torch.compile(OPERATIONS[name][0], fullgraph=True)
    assert_matches_reference(name, make_arguments(name, PADDED, device=triton_device), function=compiled)


def test_a_fork_compiles_too(triton_device):
    torch.compiler.reset()
    arguments = make_arguments("norm_add", replace(SMALL, two_readers=True), device=triton_device)
    compiled = torch.compile(OPERATIONS["norm_add"][0], fullgraph=True)
    assert_matches_reference("norm_add", arguments, function=compiled)


@every_separate_operation
def test_both_paths_count_the_same_flops(triton_device, name):
    arguments = make_arguments(name, SMALL, device=triton_device)
    totals = []
    for function in OPERATIONS[name]:
        with FlopCounterMode(display=False) as counter:
            outputs_and_gradients(function, arguments, make_grads(name, arguments))
        totals.append(counter.get_total_flops())
    assert totals[0] == totals[1] == {"position_add": 0, "decomposition": 1600, "cross_attention": 7680}[name]


@needs_products
@every_operation
def test_forward_and_backward_launch_inside_nvtx_ranges(triton_device, monkeypatch, name):
    pytest.importorskip("nvtx")
    ranges = []

    @contextmanager
    def annotate(message, domain):
        ranges.append(f"{domain}:{message}")
        yield

    monkeypatch.setattr("nvtx.annotate", annotate)
    arguments = make_arguments(name, SMALL, device=triton_device)
    outputs_and_gradients(OPERATIONS[name][0], arguments, make_grads(name, arguments))
    expected = {
        "two_streams": "streams_prepare streams_attend streams_attend_backward streams_prepare_backward "
        "position_add_backward",
        "norm_activation": "batch_moments batch_coefficients norm_activation norm_activation_backward",
        "norm_add": "batch_moments batch_coefficients norm_add norm_add_backward",
        "time_pool": "batch_moments batch_coefficients time_pool time_pool_backward",
        "stem": "stem_moments batch_coefficients stem max_pool max_pool_backward stem_backward",
        "tokens": "add_norm merge_streams bias_gelu bias_gelu_backward "
        "merge_streams_backward add_norm_backward",
        "horizontal_pool": "batch_moments batch_coefficients horizontal_pool horizontal_pool_backward",
    }.get(name, f"{name} {name}_backward")
    assert list(dict.fromkeys(ranges)) == [f"gait_kernels:{message}" for message in expected.split()]
    assert describe_backend(triton_device).startswith("Triton kernels")


@every_operation
def test_a_cpu_without_the_interpreter_runs_pytorch_and_keeps_its_dtype_under_autocast(name):
    fused, reference = OPERATIONS[name]
    arguments = make_arguments(name, PADDED)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = as_tuple(fused(*arguments))
    torch.testing.assert_close(outputs, as_tuple(fused(*arguments)), rtol=0, atol=0)
    exactly = {} if name == "two_streams" else {"rtol": 0, "atol": 0}  # its algebra is not the reference's
    torch.testing.assert_close(outputs, as_tuple(reference(*arguments)), **exactly)
    assert describe_backend(torch.device("cpu")).startswith("PyTorch operations")


@pytest.mark.parametrize(
    ("capability", "on_maps", "products", "words"),
    [
        (60, False, False, "PyTorch operations (Triton needs sm_70 or later, and this GPU is sm_60)"),
        (70, True, False, "PyTorch operations for TPA's trend and attention"),
        (75, True, False, "no tensor cores on sm_75"),
        (80, True, True, "Triton kernels"),
    ],
)
def test_each_card_s_path_is_named(monkeypatch, capability, on_maps, products, words):
    pytest.importorskip("triton")
    card, properties = torch.device("cuda"), SimpleNamespace(major=capability // 10, minor=capability % 10)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.version, "hip", None)
    assert (uses_triton(card), uses_triton(card, products=True)) == (on_maps, products)
    assert words in describe_backend(card)


@needs_products
@pytest.mark.parametrize("name", sorted(set(OPERATIONS) - {"arcface"}))  # whose reference has none either
def test_a_forward_mode_derivative_is_refused_rather_than_zero(triton_device, name):
    first, *others = make_arguments(name, replace(SMALL, norm=None), device=triton_device)

    def tangents(function):
        return torch.func.jvp(lambda x: function(x, *others), (first,), (first.sin(),))[1]

    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        tangents(OPERATIONS[name][0])
    with without_triton(), torch.no_grad():
        torch.testing.assert_close(*map(tangents, OPERATIONS[name]), rtol=1e-4, atol=1e-4)


@needs_products
@every_operation
def test_fp64_is_refused_by_the_kernels_rather_than_rounded(triton_device, name):
    with pytest.raises(TypeError, match="float64"):
        OPERATIONS[name][0](*make_arguments(name, SMALL, torch.float64, triton_device))


@pytest.mark.parametrize("name", ["position_add", "cross_attention"])
def test_a_length_past_the_end_stays_in_bounds(triton_device, name):
    arguments = make_arguments(name, SMALL, device=triton_device)
    assert_matches_reference(name, [*arguments[:-1], torch.tensor([2**40, 6], device=triton_device)])


def test_tf32_follows_pytorch_s_setting():
    assert dot_precision(torch.float32) == "ieee"
    torch.set_float32_matmul_precision("high")
    try:
        assert dot_precision(torch.float32) == ("ieee" if torch.version.hip else "tf32")
    finally:
        torch.set_float32_matmul_precision("highest")


NORM = torch.nn.BatchNorm2d(3)
FRAMES, NUMBERS = torch.zeros(2, 3, 4, 5), torch.zeros(2, 4, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: add_position(FRAMES[0], torch.zeros(3, 5), NUMBERS), r"\[N, P, T, C\]"),
        (lambda: add_position(FRAMES, torch.zeros(3, 6), NUMBERS), "table"),
        (lambda: add_position(FRAMES, torch.zeros(3, 5, device="meta"), NUMBERS), "table is on meta"),
        (lambda: add_position(FRAMES, torch.zeros(3, 5), NUMBERS[:1]), "frame_numbers"),
        (lambda: decompose(FRAMES, NUMBERS.float(), 3), "frame_numbers"),
        (lambda: decompose(FRAMES, NUMBERS, 0), "period"),
        (lambda: decompose(FRAMES[:, :, :0], NUMBERS[:, :0], 3), "T, C >= 1"),
        (lambda: cross_attend(FRAMES, FRAMES[:1]), "queries"),
        (lambda: cross_attend(FRAMES, FRAMES.half()), "queries"),
        (lambda: cross_attend(FRAMES, FRAMES, torch.tensor([4])), "lengths"),
        (lambda: norm_activate(FRAMES[0], NORM), r"\[F, C, H, W\]"),
        (lambda: norm_activate(FRAMES[:, :2], NORM), r"needs a weight of shape \[2\]"),
        (lambda: norm_activate(FRAMES, torch.nn.BatchNorm2d(3, track_running_stats=False)), "running_mean"),
        (lambda: norm_activate(FRAMES[:, :, :1], NORM, pool=True), "at least 2 rows"),
        (lambda: norm_activate(FRAMES, NORM, conv=torch.zeros(4, 3, 2, 2)), "k odd"),
        (lambda: norm_activate(FRAMES, NORM, slope=-1), "slope"),
        (lambda: norm_activate(FRAMES[..., None], NORM, pool=2), "pool must be 2 or 3, on maps"),
        (lambda: norm_activate(FRAMES, NORM, conv=torch.zeros(4, 2, 3, 3)), "does not fit maps"),
        (lambda: norm_activate(FRAMES, NORM, conv=Conv(torch.zeros(4, 3, 5, 5))), "larger than the maps"),
        (lambda: norm_activate(FRAMES, NORM, conv=Conv(torch.zeros(4, 3, 1, 1), stride=0)), "stride >= 1"),
        (lambda: norm_add_activate(FRAMES, NORM, FRAMES[:1]), "shortcut must be"),
        (
            lambda: stem_activate(FRAMES.clone().requires_grad_(), Conv(FRAMES[:, :, :1]), NORM),
            "without a gradient",
        ),
        (lambda: stem_activate(FRAMES, Conv(FRAMES), NORM), r"needs a weight of shape \[2\]"),
        (lambda: add_norm(FRAMES[0], FRAMES[0, 0], FRAMES[0]), "bias must be"),
        (lambda: arcface_loss(FRAMES[0], FRAMES[0], NUMBERS[0], 1, 0, 0), "a classifier"),
        (lambda: pool_bands(FRAMES, 3, [1]), "steps"),
        (lambda: pool_bands(FRAMES, 1, [3]), "must each divide the 4 rows"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
