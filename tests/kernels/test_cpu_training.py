"""The hand-written backwards for a CPU against the reference: outputs and every gradient."""

from dataclasses import replace

import pytest
import torch

from gait_kernels import norm_activate, pool_bands
from gait_kernels.backbone.batch_norm.reference import BatchNorm
from tests.helpers import relative_error
from tests.kernels.cases import (
    OPERATIONS,
    assert_matches_reference,
    every_map_operation,
    make_arguments,
    make_grads,
    outputs_and_gradients,
)
from tests.kernels.test_map_values import SHAPES


def with_positive_weights(name, shape, dtype):
    maps, weight, *others = make_arguments(name, replace(SHAPES[shape], clips=2), dtype)
    return [maps, weight.abs(), *others]


@every_map_operation
@pytest.mark.parametrize("shape", SHAPES)
def test_they_are_exact(name, shape):
    for arguments in (
        with_positive_weights(name, shape, torch.float64),
        make_arguments(name, SHAPES[shape], torch.float64),
    ):
        grads = make_grads(name, arguments)
        got, expected = (outputs_and_gradients(f, arguments, grads) for f in OPERATIONS[name])
        torch.testing.assert_close(got, expected, rtol=1e-9, atol=1e-9)


@every_map_operation
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", ["paper", "ties", "odd sizes", "large offset"])
def test_they_round_no_worse(name, shape, dtype):
    assert_matches_reference(name, with_positive_weights(name, shape, dtype))


def test_they_are_taken():
    maps = torch.randn(2, 3, 4, 4, requires_grad=True)
    pooled, parts = norm_activate(maps, BatchNorm(3), pool=2, slope=1), pool_bands(maps, 1, [2])
    assert pooled.grad_fn.name() == "_PoolThenNormalizeBackward"
    assert parts._base.grad_fn.name() == "_BandsBackward"


def test_the_norm_s_gradients_in_bf16_are_as_near_as_pytorch_s():
    maps, grad = (torch.randn(64, 16, 11, 8).add_(2).bfloat16().permute(0, 3, 1, 2) for _ in range(2))

    def gradients(norm, dtype):
        x = maps.to(dtype).requires_grad_()
        return torch.autograd.grad(norm(x), [x, norm.weight, norm.bias], grad.to(dtype))

    exact = gradients(torch.nn.BatchNorm2d(8).double(), torch.float64)
    own, theirs = (gradients(kind(8), torch.bfloat16) for kind in (BatchNorm, torch.nn.BatchNorm2d))
    for x, y, truth in zip(own, theirs, exact, strict=True):
        assert relative_error(x, truth) < 2 * relative_error(y, truth) + 2**-8
