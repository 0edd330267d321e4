import numpy as np
import pytest
import torch

from gaitformer.config.schema import AugmentConfig
from gaitformer.data.sampling import model_input
from gaitformer.training.augment import apply_augmentation, draw_augmentation


def augmented(frame, **chances):
    """40 sequences, each the same frame twice."""
    drawn = draw_augmentation(40, AugmentConfig(added=chances), np.random.default_rng(0), slice(None))
    return apply_augmentation(frame.expand(40, 2, 64, 64), drawn)


@pytest.fixture
def noise():
    return torch.randint(256, (64, 64), dtype=torch.uint8)


def test_without_augmentation_frames_are_only_cut_and_scaled(noise):
    assert torch.equal(augmented(noise)[0, 0], model_input(noise))


@pytest.mark.parametrize("name", ["perspective", "flip", "rotate", "erase"])
def test_one_draw_per_sequence(noise, name):
    frames = augmented(noise, **{name: 0.5})
    assert torch.equal(frames[:, 0], frames[:, 1])
    assert 10 <= ((frames[:, 0] - model_input(noise)).abs().amax(dim=(1, 2)) > 1e-3).sum() <= 30


def test_flip_mirrors(noise):
    torch.testing.assert_close(augmented(noise, flip=1)[0, 0], model_input(noise).flip(1))


def test_erasing_takes_5_to_20_percent():
    erased = 1 - augmented(torch.full((64, 64), 255, dtype=torch.uint8), erase=1).mean(dim=(1, 2, 3))
    assert 0.045 < erased.min() < 0.08 and 0.17 < erased.max() < 0.21


def test_rotation_stays_within_10_degrees():
    bar = torch.zeros(64, 64, dtype=torch.uint8)
    bar[:, 31:33] = 255
    rows = augmented(bar, rotate=1)[:, 0, [12, 52]]
    centres = (rows * torch.arange(44)).sum(dim=2) / rows.sum(dim=2)
    assert 8 < (centres.diff() / 40).atan().rad2deg().abs().max() < 10.1


def test_perspective_narrows_by_at_most_20_of_64_columns():
    bar = torch.zeros(64, 64, dtype=torch.uint8)
    bar[:, 24:40] = 255
    widths = augmented(bar, perspective=1)[:, 0, 2:-2].sum(dim=2) / 16
    assert 44 / 64 < widths.min() < 0.8 and widths.max() < 1.01
