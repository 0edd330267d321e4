import pytest
import torch

from gaitformer.runtime.devices import pick_precision, repeatable
from tests.processes import run_python

CUDA = torch.device("cuda")


@pytest.mark.parametrize(("has_bf16", "expected"), [(True, "bf16"), (False, "fp16")])
def test_auto_is_bf16_where_the_card_has_it(monkeypatch, has_bf16, expected):
    monkeypatch.setattr(torch.cuda, "device", lambda _: torch.no_grad())
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16 or including_emulation
    )
    assert [pick_precision("auto", device) for device in (CUDA, torch.device("cpu"))] == [expected, "fp32"]


def algorithm_flags():
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory,
        torch.backends.cudnn.deterministic,
        torch.backends.cudnn.benchmark,
    )


@pytest.mark.parametrize("wanted", [True, False])
def test_a_gpu_is_asked_for_algorithms_that_repeat_and_only_meanwhile(monkeypatch, wanted):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    before = algorithm_flags()
    with pytest.raises(KeyError), repeatable(wanted, CUDA, fused=False):
        assert algorithm_flags() == (wanted, False, not wanted, wanted, not wanted)
        raise KeyError
    assert algorithm_flags() == before


@pytest.mark.parametrize(("capability", "strict"), [(75, True), (90, False)])
def test_pytorch_s_attention_is_told_to_repeat_where_it_stands_in_for_the_kernels(
    monkeypatch, capability, strict
):
    pytest.importorskip("triton")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    monkeypatch.setattr("gait_kernels.backend.compute_capability", lambda _: capability)
    with repeatable(True, CUDA, fused=True):
        assert torch.are_deterministic_algorithms_enabled() == strict


# In a process of its own, since PyTorch cannot put all of these flags back.
LOWER_PRECISIONS = """
import torch
from gait_kernels.launch import dot_precision
from gaitformer.runtime.devices import full_precision

b, x = torch.backends, torch.randn(64, 64, 8, 8)
flags = lambda: [o.fp32_precision for o in (b.cuda.matmul, b.cudnn.conv, b.mkldnn.matmul, b.mkldnn.conv)]
work = lambda: torch.conv2d(x, x).squeeze() @ x[:, :, 0].flatten(1)
exact = work()
for change in (
    "pass",
    "b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'none'; assert flags()[::2] == ['none', 'none']",
    "b.cudnn.conv.fp32_precision = 'ieee'",
    "b.cudnn.allow_tf32 = b.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "b.mkldnn.conv.fp32_precision = 'bf16'",
):
    exec(change)
    before = flags()
    with full_precision():
        assert flags() == ["ieee"] * 4 and dot_precision(torch.float32) == "ieee", change
        assert torch.equal(work(), exact), change
    assert flags() == before, change
"""


def test_full_precision_overrides_every_way_to_lower_it_and_puts_each_back():
    run_python("-c", LOWER_PRECISIONS)
