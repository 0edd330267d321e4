"""Faults that other kernel libraries have shipped.

Recompiles and atomics are in test_compiler.py, and overflowing offsets in test_large_tensors.py.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from gait_kernels.launch import launch
from tests.kernels.cases import (
    OPERATIONS,
    Shape,
    assert_matches_reference,
    every_operation,
    make_arguments,
    make_grads,
    outputs_and_gradients,
)
from tests.processes import run_python

LAYOUTS = {
    "sliced": lambda x: torch.cat([x, x], dim=-1)[..., 1 : 1 + x.shape[-1]],
    "transposed": lambda x: x.mT.contiguous().mT,
    "stride 0": lambda x: x[:1, ..., :1].expand_as(x),
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
}


@every_operation
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_gradients(triton_device, name, layout):
    arguments = make_arguments(name, Shape(), device=triton_device)
    assert_matches_reference(name, arguments, list(map(LAYOUTS[layout], make_grads(name, arguments))))


@every_operation
@pytest.mark.parametrize("layout", ["transposed", "misaligned"])
def test_strided_inputs(triton_device, name, layout):
    arguments = make_arguments(name, Shape(), device=triton_device)
    assert_matches_reference(
        name, [LAYOUTS[layout](a) if torch.is_tensor(a) and a.ndim > 1 else a for a in arguments]
    )


@every_operation
@pytest.mark.parametrize(
    "shape", [Shape(), Shape(steps=40, lengths=(40, 7), conv=False)], ids=["whole", "padded"]
)
def test_backward_repeats_exactly_and_overwrites_nothing(triton_device, name, shape):
    arguments = make_arguments(name, shape, device=triton_device)
    grads = make_grads(name, arguments)
    tensors = [*filter(torch.is_tensor, arguments), *grads]
    before = [tensor.clone() for tensor in tensors]
    first, second = (outputs_and_gradients(OPERATIONS[name][0], arguments, grads) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True)


def test_a_launch_switches_to_its_tensor_s_gpu(monkeypatch):
    current = ["cuda:0"]

    @contextmanager
    def device(target):
        current.append(target)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    tensor = SimpleNamespace(is_cuda=True, device="cuda:1", get_device=lambda: 1)
    assert launch("test", lambda _: current[-1], tensor) == "cuda:1"
    assert current == ["cuda:0"]


@every_operation
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu(triton_device, name):
    with torch.cuda.device(0):
        assert_matches_reference(name, make_arguments(name, Shape(), device="cuda:1"))


USE_FUSED_TPA = """
import sys, torch, gait_kernels, gaitformer
gaitformer.TPA(16, fused=True, blocks=1)(torch.randn(1, 2, 3, 16)).sum().backward()
print(gait_kernels.describe_backend(torch.device("cpu")), sys.modules.get("triton"))
"""


def test_no_gpu_and_no_import_of_triton():
    output = run_python("-c", USE_FUSED_TPA, CUDA_VISIBLE_DEVICES="").stdout
    assert output.startswith("PyTorch operations") and output.endswith(" None\n")


def test_no_triton_installed():
    hidden = "import sys; sys.modules['triton'] = sys.modules['nvtx'] = None" + USE_FUSED_TPA
    output = run_python("-c", hidden, TRITON_INTERPRET="1").stdout
    assert output == "PyTorch operations (triton is not installed) None\n"


def test_the_checked_interpreter_catches_an_overrun(interpreter):
    if not interpreter:
        pytest.skip("the interpreter is not in use")
    from gait_kernels.temporal.position_add import kernel

    frames, table, numbers, _ = make_arguments("position_add", Shape())
    with pytest.raises(Exception, match="out of bounds"):
        kernel.forward(frames, table, numbers[:1].clone(), None)
