"""The kernels against the fp64 reference, at sizes that hypothesis draws."""

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.kernels.cases import (
    Shape,
    assert_matches_reference,
    every_map_operation,
    every_separate_operation,
    make_arguments,
)


def parts(channels):
    """Enough for 16 values in each result. On one or two, PyTorch's own error is a matter of luck."""
    return -(-16 // channels)


@every_separate_operation
@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    lengths=st.lists(st.integers(1, 70), min_size=1, max_size=2),
    channels=st.integers(1, 80),
    rows=st.integers(1, 20),
    period=st.integers(1, 40),
)
def test_clips_of_any_shape(triton_device, name, lengths, channels, rows, period):
    torch.manual_seed(0)
    shape = Shape(len(lengths), parts(channels), max(lengths), channels, rows, period, tuple(lengths))
    assert_matches_reference(name, make_arguments(name, shape, device=triton_device))


@every_map_operation
@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    bands=st.integers(2, 5),
    rows=st.integers(1, 4),
    width=st.integers(2, 7),
    channels=st.integers(16, 70),  # the norm's gradients have a value for each
    pool=st.booleans(),
)
def test_maps_of_any_shape(triton_device, name, bands, rows, width, channels, pool):
    torch.manual_seed(0)
    shape = Shape(channels=channels, height=bands * rows, width=width, pool=pool, bands=(bands, 1), levels=4)
    assert_matches_reference(name, make_arguments(name, shape, device=triton_device))


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    lengths=st.lists(st.integers(1, 32), min_size=1, max_size=2),
    channels=st.integers(8, 80),  # with fewer, one or two queries decide the whole error
    heads=st.integers(1, 5),
    tokens=st.integers(1, 3),
    period=st.integers(1, 40),
)
def test_both_streams_of_any_shape(triton_device, lengths, channels, heads, tokens, period):
    torch.manual_seed(0)
    shape = Shape(
        len(lengths), parts(channels), max(lengths), channels, heads, period, tuple(lengths), tokens=tokens
    )
    assert_matches_reference("two_streams", make_arguments("two_streams", shape, device=triton_device))


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    inputs=st.integers(1, 4),
    window=st.tuples(st.integers(2, 5), st.integers(1, 6)),
    geometry=st.tuples(*(st.tuples(*[st.integers(least, 3)] * 2) for least in (1, 0, 1))),
    width=st.integers(16, 25),
    channels=st.integers(16, 40),
    dtype=st.sampled_from([torch.float32, torch.float16]),
)
def test_stems_of_any_shape(triton_device, inputs, window, geometry, width, channels, dtype):
    """`geometry` is the stride, the padding and the dilation."""
    torch.manual_seed(0)
    sizes = {"channels": channels, "height": 14, "width": width, "pool": 0, "conv": False}
    shape = Shape(stem=(inputs, *window), stem_geometry=geometry, **sizes)
    assert_matches_reference("stem", make_arguments("stem", shape, dtype, triton_device))
