"""The merged operation against the three separate references in fp64, in Triton and in PyTorch."""

from contextlib import nullcontext

import pytest
import torch

from gait_kernels import open_streams, without_triton
from gait_kernels.temporal.two_streams import reference
from tests.helpers import relative_error
from tests.kernels.cases import (
    OPERATIONS,
    Shape,
    assert_matches_reference,
    cast,
    leaves,
    make_arguments,
    make_grads,
    outputs_and_gradients,
    shapes_and_dtypes,
)

SHAPES = {
    "paper": Shape(clips=1, channels=256),
    "ones": Shape(clips=1, parts=1, steps=1, channels=1, rows=1, period=1),
    "padded": Shape(clips=3, parts=1, steps=32, lengths=(32, 1, 17)),
    "tokens": Shape(parts=1, rows=3, tokens=4, lengths=(30, 3)),
    "many channels": Shape(clips=1, parts=1, channels=300, rows=2),
    "odd period": Shape(clips=1, period=7, max_gap=1),
    "sparse frames": Shape(clips=1, max_gap=100),
    "one frame repeated": Shape(clips=1, max_gap=0),
    "large offset": Shape(channels=64, offset=30.0),
    "too long to merge": Shape(parts=1, steps=33, rows=2, tokens=2, lengths=(33, 9)),
}


@shapes_and_dtypes(SHAPES)
def test_matches_reference(triton_device, dtype, shape):
    assert_matches_reference(
        "two_streams", make_arguments("two_streams", SHAPES[shape], dtype, triton_device)
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_the_algebra_is_exact(shape):
    arguments = make_arguments("two_streams", SHAPES[shape], torch.float64)
    grads = make_grads("two_streams", arguments)
    got, expected = (outputs_and_gradients(f, arguments, grads) for f in OPERATIONS["two_streams"])
    torch.testing.assert_close(got, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("path", [nullcontext, without_triton])
def test_an_offset_does_not_leak_into_the_seasonal_stream(triton_device, path):
    """Without the mean taken out, rounded weights that should sum to 0 put it off by 5% here."""
    frames, table, *others = make_arguments("two_streams", Shape(offset=200.0), torch.float16, triton_device)
    arguments = [frames, 0 * table, *others]
    fused, plain = OPERATIONS["two_streams"]
    with path():
        seasonal = fused(*arguments)[2]
    assert relative_error(seasonal, plain(*cast(arguments, torch.float64))[2]) < 2e-3


@pytest.mark.parametrize("used", [[0], [1], [4], [0, 3]], ids=str)
def test_outputs_may_go_unused_and_the_backward_may_run_twice(triton_device, used):
    arguments = leaves(make_arguments("two_streams", Shape(clips=1, parts=1), device=triton_device))
    fused, plain = (
        sum(f(*arguments)[index].sin().sum() for index in used) for f in OPERATIONS["two_streams"]
    )
    expected = torch.autograd.grad(plain, arguments[:2])
    for _ in range(2):
        got = torch.autograd.grad(fused, arguments[:2], retain_graph=True)
        assert max(map(relative_error, got, expected)) < 1e-5


def test_queries_get_their_gradient_from_frames_that_need_none(triton_device):
    frames, table, numbers, queries, *_ = make_arguments("two_streams", Shape(clips=1), device=triton_device)
    queries.requires_grad_()
    got, expected = (
        torch.autograd.grad(streams.attend(queries).sin().sum(), queries)[0]
        for streams in (
            open_streams(frames, table, numbers, heads=8, tokens=1, blocks=1),
            reference.open_streams(frames, table, numbers, None, 1),
        )
    )
    assert relative_error(got, expected) < 1e-5


def test_the_frames_gradient_is_written_once(interpreter):
    if not interpreter:
        pytest.skip("the interpreter is not in use")
    arguments = make_arguments("two_streams", Shape(clips=1, parts=1))
    outputs_and_gradients(OPERATIONS["two_streams"][0], arguments, make_grads("two_streams", arguments))
    assert [name for name, _ in interpreter.launches] == [
        "_prepare_streams",
        *["_attend_streams"] * 2,
        *["_attend_streams_backward"] * 2,
        "_streams_gradient",
        "_sum_parts",
        "_sum_phases",
    ]


def test_wrong_queries_and_one_block_too_many_are_refused():
    frames, table, numbers, queries, *_ = make_arguments("two_streams", Shape())
    streams = open_streams(frames, table, numbers, heads=8, tokens=1, blocks=1)
    with pytest.raises(ValueError, match=r"queries must be torch.float32 \[2, 8, 2, 2, 1, 24\]"):
        streams.attend(queries[:, :4])
    streams.attend(queries)
    with pytest.raises(ValueError, match="opened for 1 blocks"):
        streams.attend(queries)
