"""Micro-batching."""

from copy import deepcopy

import pytest
import torch

from gaitformer.training.losses import Objective
from gaitformer.training.starting import initial_model
from gaitformer.training.step import Batch, Stepper
from tests.helpers import relative_error, tiny_config


def batch(clips=6, steps=2, device="cpu", dtype=torch.float64):
    frames, numbers = (
        torch.rand(clips, steps, 64, 44, dtype=dtype),
        torch.randint(9, (clips, steps)).cumsum(1),
    )
    return Batch(frames.to(device), numbers.to(device), torch.arange(clips, device=device) // 2)


def step(model, given, micro_batch):
    stepper = Stepper(deepcopy(model), tiny_config(micro_batch=micro_batch), given.frames.dtype)
    return stepper.gradients(given)["loss"], gradient_of(stepper.model), stepper.model


def gradient_of(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("micro_batch", [1, 4, 5])
def test_with_frozen_statistics_chunks_give_the_whole_batch_s_gradients(fused, micro_batch):
    model, given = initial_model(tiny_config(), fused).double(), batch(8)
    model.backbone.eval()
    got, expected = step(model, given, micro_batch), step(model, given, 0)
    assert max(map(relative_error, got[:2], expected[:2])) < 1e-11


def test_and_so_in_triton(triton_device):
    model = initial_model(tiny_config(model__blocks=1), True).to(triton_device)
    model.backbone.eval()
    given = batch(4, 1, triton_device, torch.float32)
    assert relative_error(step(model, given, 2)[1], step(model, given, 0)[1]) < 1e-4


def test_otherwise_each_chunk_is_normalised_alone_mixes_subjects_and_counts_once():
    model, given = initial_model(tiny_config(), False).double(), batch()
    _, got, stepped = step(model, given, 3)
    odd, even = (model(given.frames[n::2], given.frame_numbers[n::2]) for n in (1, 0))
    embeddings = torch.stack([even, odd], dim=1).flatten(0, 1)
    Objective(tiny_config().loss, model)(model, embeddings, given.labels)["loss"].backward()
    assert relative_error(got, gradient_of(model)) < 1e-11
    torch.testing.assert_close(stepped.state_dict(), model.state_dict())
