import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gaitformer.config.schema import BatchConfig
from gaitformer.data.sampling import Sampling, model_input, tsn_indices
from gaitformer.errors import InputError
from gaitformer.masks.sequence import Label, Sequence
from gaitformer.training.samplers import BatchSampler


@given(length=st.integers(1, 500), count=st.integers(1, 40))
def test_tsn_takes_one_frame_of_each_segment(length, count):
    centres = [math.floor((i + Fraction(1, 2)) * length / count) for i in range(count)]
    assert tsn_indices(length, count).tolist() == centres
    drawn, i = tsn_indices(length, count, np.random.default_rng(0)), np.arange(count)
    assert (i * length // count <= drawn).all() and (drawn * count < (i + 1) * length).all()
    assert (np.diff(drawn) >= 0).all()


def test_training_reaches_every_frame():
    rng = np.random.default_rng(0)
    assert {index for _ in range(50) for index in tsn_indices(70, 30, rng)} == set(range(70))


def marked_sequence(subject, walk):
    """Pixels 0, 1 and 2 of each frame hold its subject, its walk and its frame number."""
    numbers = 2 * np.arange(20)
    frames = np.zeros((20, 64, 64), np.uint8)
    frames[:, 0, 0], frames[:, 0, 1], frames[:, 0, 2] = subject, walk, numbers
    return Sequence(Label(f"{subject:03d}", f"nm-0{walk}", "090"), frames, numbers)


def test_a_batch_keeps_labels_and_frame_numbers_with_their_frames():
    sequences = [marked_sequence(subject, walk) for subject in range(3) for walk in range(2 + subject)]
    clips, labels = BatchSampler(sequences, BatchConfig(3, 4, 5)).draw(np.random.default_rng(0))
    subjects, walks, numbers = clips.frames[:, :, 0, :3].long().unbind(-1)
    assert torch.equal(subjects[:, 0], labels) and labels.bincount().tolist() == [4, 4, 4]
    assert torch.equal(numbers, clips.frame_numbers) and clips.lengths is None
    assert [len(walks[labels == label].unique()) for label in range(3)] == [2, 3, 4]


@pytest.mark.parametrize(("span", "reach", "starts"), [(5, 4, 16), (10, 9, 12), (99, 19, 4), (0, 13, 9)])
def test_a_span_keeps_a_clip_s_frames_together_anywhere_in_the_walk(span, reach, starts):
    sampler = BatchSampler([marked_sequence(n, 0) for n in range(2)], BatchConfig(2, 200, 5), 2, span)
    indices = sampler.draw(np.random.default_rng(0))[0].frame_numbers // 2
    assert (indices[:, -1] - indices[:, 0]).max() == reach and len(indices[:, 0].unique()) == starts
    assert (indices.min(), indices.max()) == (0, 19) and (indices.diff() >= 0).all()


@given(length=st.integers(1, 100_000))
def test_samples_of_any_recording_lie_within_half_a_period(length):
    indices = Sampling(30, period=30).indices(length)
    assert 0 <= np.diff(indices).min() <= np.diff(indices).max() < 15
    assert 0 <= indices[0] < 7 and 0 < length - indices[-1] <= 8
    assert (
        indices.tolist() == tsn_indices(length, 30).tolist()
        if length <= 210
        else len(indices) < length / 7 + 30
    )


@pytest.mark.parametrize("cycle", range(20, 36))
def test_a_long_recording_is_seen_in_all_its_poses(cycle):
    assert len(set(Sampling(30, period=30).indices(60 * cycle) % cycle)) >= 0.75 * cycle


def test_too_few_subjects_are_refused():
    with pytest.raises(InputError, match="is 8, but the data has 1"):
        BatchSampler([marked_sequence(1, 1)], BatchConfig())


def test_the_model_sees_columns_10_to_53():
    columns = torch.arange(64, dtype=torch.uint8).expand(64, 64)
    torch.testing.assert_close(model_input(columns)[0], torch.arange(10, 54) / 255)
