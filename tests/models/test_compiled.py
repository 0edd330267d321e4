"""Gradients under torch.compile, in 16 bits. GAITFORMER_COMPILE_ALL=1 compiles every family of models."""

import os
from copy import deepcopy

import pytest
import torch

from gait_kernels.maximum import maximum
from gaitformer import build_model, fuse
from gaitformer.runtime.devices import autocast, pick_device
from tests.helpers import relative_error
from tests.variants import VARIANTS, variant_config

FAMILIES = "recipe gaitset gaitpart gaitgl gaitbase deepgaitv2 deepgaitv2-3d gln cstl 3dlocal metagait geinet"
EVERY_CASE = [(name, torch.bfloat16, False) for name in FAMILIES.split()]
EVERY_CASE += [(name, torch.float16, False) for name in ("recipe", "gaitbase", "3dlocal")]
EVERY_CASE += [(name, torch.bfloat16, True) for name in ("recipe", "gaitbase")]
QUICK_CASE = "max-pooling", torch.bfloat16, False
# The backward of each of these looks for the inputs that equal its result.
COMPARING = {"AmaxBackward0", "AminBackward0", "MaxBackward1", "MinBackward1", "MedianBackward0"}


def gradient(function, model, frames, dtype):
    with autocast(frames.device, dtype):
        embeddings = function(frames)
    direction = torch.randn(embeddings.shape, generator=torch.Generator().manual_seed(0)).to(embeddings)
    found = torch.autograd.grad(embeddings, list(model.backbone.parameters()), direction, allow_unused=True)
    return torch.cat([x.flatten() for x in found if x is not None]).double()


@pytest.mark.parametrize(
    ("name", "dtype", "fused"),
    [QUICK_CASE, *(EVERY_CASE if os.environ.get("GAITFORMER_COMPILE_ALL") else [])],
    ids=str,
)
def test_compiled_gradients_are_as_near_to_fp64_as_eager_ones(name, dtype, fused, record_property):
    torch.compiler.reset()
    model = build_model(variant_config(name, model__blocks=1)).to(pick_device())
    frames, wide = (torch.rand(16, 4, 64, 44, device=model.device) < 0.3).float(), deepcopy(model).double()
    exact = gradient(wide, wide, frames.double(), torch.float64)
    eager = relative_error(gradient(model, model, frames, dtype), exact)
    compiled = torch.compile(fuse(model) if fused else model, fullgraph=True)
    error = relative_error(gradient(compiled, model, frames, dtype), exact)
    record_property("errors", (error, eager))
    assert error <= 2 * eager


def backward_steps(output):
    nodes, seen = [output.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    return {node.name() for node in seen}


@pytest.mark.parametrize("name", VARIANTS)
def test_no_compiled_model_finds_a_maximum_s_gradient_by_comparing_values(name, monkeypatch):
    model = build_model(variant_config(name))
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    steps = backward_steps(model(torch.rand(2, 6, 64, 44)))
    assert "ConvolutionBackward0" in steps and not steps & COMPARING


@pytest.mark.parametrize(("compiled", "expected"), [(False, [0, 0.5, 0.5]), (True, [0, 1, 0])])
def test_equal_maxima_share_the_gradient_or_if_compiled_the_first_gets_it(compiled, expected):
    x = torch.tensor([[[1.0], [3], [3]]], requires_grad=True)
    peak = (torch.compile(maximum, backend="aot_eager", fullgraph=True) if compiled else maximum)(x, -2)
    peak.sum().backward()
    assert peak.tolist() == [[3]] and x.grad.flatten().tolist() == expected


def test_a_compiled_maximum_gives_a_gradient_for_each_sample():
    each = torch.vmap(torch.func.grad(lambda x: maximum(2 * x, 0)))
    compiled = torch.compile(each, backend="aot_eager", fullgraph=True)
    assert compiled(torch.tensor([[1.0, 3], [4, 2]])).tolist() == [[0, 2], [2, 0]]
