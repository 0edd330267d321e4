"""The token side's kernels and ArcFace's against the fp64 reference: outputs and every gradient."""

import pytest
import torch

from gait_kernels import arcface_loss
from gait_kernels.arcface import reference
from tests.helpers import relative_error
from tests.kernels.cases import (
    Shape,
    assert_matches_reference,
    cast,
    make_arguments,
    outputs_and_gradients,
    shapes_and_dtypes,
)

TOKENS = {
    "paper": Shape(parts=5, channels=256),
    "odd sizes": Shape(clips=7, parts=11, channels=37),
    "wide": Shape(clips=1, channels=600),
    "large offset": Shape(clips=8, offset=30.0),
    "no tokens": Shape(clips=0),
}
LOSSES = {
    "few classes": Shape(clips=6),
    "many classes": Shape(clips=3, classes=4200, channels=9),
    "one class": Shape(classes=1),
    "a whole tile of classes": Shape(clips=5, classes=16),
    "no scale": Shape(scale=0.0),
    "beyond the range of exp": Shape(clips=12, scale=1000.0),
}


@shapes_and_dtypes(TOKENS)
def test_the_token_steps_match_the_reference(triton_device, shape, dtype):
    assert_matches_reference("tokens", make_arguments("tokens", TOKENS[shape], dtype, triton_device))


@pytest.mark.parametrize("shape", LOSSES)
def test_arcface_matches_the_reference(triton_device, shape):
    assert_matches_reference("arcface", make_arguments("arcface", LOSSES[shape], device=triton_device))


@pytest.mark.parametrize("loss_scale", [1.0, 2.0**24])
def test_arcface_s_fp16_products_cost_less_than_one_rounding_to_bf16(triton_device, loss_scale):
    *tensors, scale = make_arguments(
        "arcface", Shape(clips=8, classes=300, channels=256), device=triton_device
    )
    arguments, grads = [*tensors, scale, 0.3, 0.1], [torch.tensor(loss_scale, device=triton_device)]
    got = outputs_and_gradients(arcface_loss, [*arguments, True], grads)
    exact = outputs_and_gradients(
        reference.arcface_loss, *(cast(x, torch.float64) for x in (arguments, grads))
    )
    assert 1e-5 < max(map(relative_error, got, exact)) < 2**-9


@pytest.mark.parametrize("label", [-1, 7, 2**40])
def test_a_label_that_names_no_class_gives_nan_and_stays_in_bounds(triton_device, label):
    features, classifier, labels, scale = make_arguments("arcface", Shape(), device=triton_device)
    labels[1] = label
    assert arcface_loss(features, classifier, labels, scale, 0.3, 0.1).isnan()
