"""The three operations behind one interface, their inputs, and the tolerance."""

from dataclasses import dataclass

import pytest
import torch

import gait_kernels
from gait_kernels.cross_attention.reference import cross_attend
from gait_kernels.decomposition.reference import decompose
from gait_kernels.position_add.reference import add_position

OPERATIONS = {
    "position_add": (gait_kernels.add_position, add_position),
    "decomposition": (gait_kernels.decompose, decompose),
    "cross_attention": (gait_kernels.cross_attend, cross_attend),
}
every_operation = pytest.mark.parametrize("name", OPERATIONS)

# A few roundings of the result in fp32, and one in 16 bits.
FLOORS = {torch.float32: 1e-6, torch.float16: 2**-11, torch.bfloat16: 2**-8}


@dataclass(frozen=True)
class Shape:
    clips: int = 2
    parts: int = 2
    steps: int = 30
    channels: int = 24
    rows: int = 8
    period: int = 30
    lengths: tuple | None = None
    max_gap: int = 5
    offset: float = 0.0


def make_arguments(name, shape, dtype=torch.float32, device="cpu"):
    """Frame numbers repeat and skip. Padding holds NaN, and frame numbers that are out of order."""
    frames = torch.randn(shape.clips, shape.parts, shape.steps, shape.channels) + shape.offset
    numbers = torch.randint(shape.max_gap + 1, (shape.clips, shape.steps)).cumsum(1)
    lengths = None if shape.lengths is None else torch.tensor(shape.lengths)
    for clip, length in enumerate(shape.lengths or ()):
        frames[clip, :, length:] = torch.nan
        numbers[clip, length:] = torch.randint(-(10**9), 10**9, (shape.steps - length,))
    table = torch.randn(shape.period, shape.channels)
    queries = 2 * torch.randn(shape.clips, shape.parts, shape.rows, shape.channels) / shape.channels**0.5
    arguments = {
        "position_add": (frames, table, numbers, lengths),
        "decomposition": (frames, numbers, shape.period, lengths),
        "cross_attention": (frames, queries, lengths),
    }[name]
    return [
        argument.to(device) if torch.is_tensor(argument) else argument for argument in cast(arguments, dtype)
    ]


def is_float(argument):
    return torch.is_tensor(argument) and argument.is_floating_point()


def cast(arguments, dtype):
    return [argument.to(dtype) if is_float(argument) else argument for argument in arguments]


def leaves(arguments):
    return [argument.detach().requires_grad_() if is_float(argument) else argument for argument in arguments]


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def make_grads(name, arguments):
    """Random gradients for the outputs. Where an output is padded, its gradient there is NaN."""
    frames, lengths = arguments[0], arguments[-1]
    if name == "cross_attention":
        return [torch.randn_like(arguments[1])]
    grads = [torch.randn_like(frames) for _ in range(2 if name == "decomposition" else 1)]
    if name == "position_add" and lengths is not None:
        grads[0][frames.isnan()] = torch.nan
    return grads


def outputs_and_gradients(function, arguments, grads):
    arguments = leaves(arguments)
    outputs = as_tuple(function(*arguments))
    gradients = torch.autograd.grad(outputs, list(filter(is_float, arguments)), grads)
    return [output.detach() for output in outputs] + list(gradients)


def assert_matches_reference(name, arguments, grads=None, function=None):
    """Against fp64, each result may err twice as much as PyTorch does in that dtype, plus a floor."""
    fused, reference = OPERATIONS[name]
    grads = grads or make_grads(name, arguments)
    got = outputs_and_gradients(function or fused, arguments, grads)
    own = outputs_and_gradients(reference, arguments, grads)
    exact = outputs_and_gradients(reference, cast(arguments, torch.float64), cast(grads, torch.float64))
    for index, (result, baseline, truth) in enumerate(zip(got, own, exact, strict=True)):
        assert (result.dtype, result.shape) == (baseline.dtype, baseline.shape)
        error, allowed = (result - truth).norm(), 2 * (baseline - truth).norm()
        allowed += FLOORS[arguments[0].dtype] * truth.norm()
        assert error <= allowed, f"{name}, result {index}: error {error:.3g}, allowed {allowed:.3g}"
