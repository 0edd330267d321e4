"""The Triton kernels on clips against the fp64 reference: outputs and every gradient."""

import pytest
import torch

from gait_kernels import cross_attend
from tests.kernels.cases import (
    OPERATIONS,
    Shape,
    assert_matches_reference,
    cast,
    every_clip_operation,
    every_separate_operation,
    make_arguments,
    make_grads,
    outputs_and_gradients,
    shapes_and_dtypes,
)

SHAPES = {
    "paper": Shape(channels=256),
    "ones": Shape(clips=1, parts=1, steps=1, channels=1, rows=1, period=1),
    "one step": Shape(steps=1),
    "padded": Shape(clips=3, lengths=(30, 1, 17)),
    "tile edges": Shape(clips=4, parts=1, steps=65, channels=17, rows=17, lengths=(31, 32, 33, 65)),
    "many channels": Shape(clips=1, parts=1, steps=40, channels=300, rows=20),
    "many queries": Shape(clips=1, steps=9, rows=50),
    "odd period": Shape(steps=50, period=7, max_gap=1),
    "long period": Shape(clips=1, steps=150, period=100, max_gap=1),
    "sparse frames": Shape(max_gap=100),
    "one frame repeated": Shape(steps=70, max_gap=0),
    "large offset": Shape(channels=64, offset=30.0),
    "large offset, long": Shape(clips=1, steps=80, rows=24, offset=30.0),
}


@every_separate_operation
@shapes_and_dtypes(SHAPES)
def test_matches_reference(triton_device, name, dtype, shape):
    assert_matches_reference(name, make_arguments(name, SHAPES[shape], dtype, triton_device))


@every_separate_operation
def test_thousands_of_steps(triton_device, name):
    shape = Shape(parts=1, steps=2100, channels=10, lengths=(2100, 45), max_gap=2)
    assert_matches_reference(name, make_arguments(name, shape, device=triton_device))


@every_clip_operation
def test_int32_numbers_and_lengths(triton_device, name):
    arguments = make_arguments(name, SHAPES["padded"], device=triton_device)
    narrow = [a.int() if torch.is_tensor(a) and a.dtype == torch.int64 else a for a in arguments]
    assert_matches_reference(name, narrow)


@every_clip_operation
def test_no_clips(triton_device, name):
    assert_matches_reference(name, make_arguments(name, Shape(clips=0), device=triton_device))


def test_negative_frame_numbers_wrap_as_in_python(triton_device):
    frames, table, numbers, _ = make_arguments("position_add", Shape(), device=triton_device)
    assert_matches_reference("position_add", [frames, table, numbers - 47, None])


def test_fp32_table_with_fp16_frames(triton_device):
    frames, *others = make_arguments("position_add", Shape(), device=triton_device)
    assert_matches_reference("position_add", [frames.half(), *others])


@pytest.mark.parametrize("steps", [30, 70])
def test_scores_beyond_the_range_of_exp(triton_device, steps):
    frames, queries, _ = make_arguments("cross_attention", Shape(steps=steps), device=triton_device)
    best = (queries @ frames.mT).argmax(dim=-1, keepdim=True)
    torch.testing.assert_close(cross_attend(frames, 1e6 * queries), frames.take_along_dim(best, dim=2))


@pytest.mark.parametrize("steps", [30, 70])
def test_attention_gradient_error_does_not_grow_with_the_offset_squared(triton_device, steps):
    """Taking sum_t p dp from the fp16 output would put d_queries off by 20% here."""
    arguments = make_arguments("cross_attention", Shape(steps=steps, offset=20), torch.float16, triton_device)
    grads = make_grads("cross_attention", arguments)
    fused, reference = OPERATIONS["cross_attention"]
    got = outputs_and_gradients(fused, arguments, grads)[2]
    exact = outputs_and_gradients(reference, cast(arguments, torch.float64), cast(grads, torch.float64))[2]
    assert (got - exact).norm() < 0.01 * exact.norm()


@every_clip_operation
def test_the_tolerance_rejects_a_slightly_wrong_result(triton_device, name):
    fused, _ = OPERATIONS[name]
    with pytest.raises(AssertionError, match="result 0"):
        assert_matches_reference(
            name,
            make_arguments(name, Shape(), device=triton_device),
            function=lambda frames, *others: fused(frames * 1.0001, *others),
        )
