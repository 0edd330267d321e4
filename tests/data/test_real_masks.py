"""Real masks. They cannot be shipped, so GAITFORMER_SAMPLES names the folder that holds them."""

import os
import platform
from pathlib import Path

import cv2
import numpy as np
import pytest

from gaitformer.data.datasets import open_dataset


def read_sample(name):
    if "GAITFORMER_SAMPLES" not in os.environ:
        pytest.skip(f"set GAITFORMER_SAMPLES to a folder with {name}")
    path = Path(os.environ["GAITFORMER_SAMPLES"], name)
    with open_dataset(path) as dataset:
        return path.parent, {s.label.path: s for s in dataset.read(list(range(len(dataset.labels))))}


def test_casia_a_is_aligned_as_the_field_aligns_it():
    folder, sequences = read_sample("casia-a-raw.tar.xz")
    expected = np.load(folder / "casia-a-aligned.npz")
    exact = platform.machine() in ("x86_64", "AMD64") and "AVX2" in cv2.getCPUFeaturesLine().replace(
        "AVX2?", ""
    )
    assert len(expected) == 9
    for name, frames in expected.items():
        differences = np.abs(sequences[name].frames.astype(int) - frames)
        assert differences.max() <= (0 if exact else 1) and (differences > 0).mean() <= 0.005


def test_kth_s_jpeg_masks_come_in_order_and_cropped_to_the_body():
    _, sequences = read_sample("kth-jpeg-masks.tar.xz")
    assert len(sequences) == 2
    for sequence in sequences.values():
        frames, steps = sequence.frames.astype(int), np.diff(sequence.frame_numbers)
        assert steps.min() == np.median(steps) == 1 and steps.max() > 50
        assert (frames[:, [0, -1]].max(axis=2) > 127).all()  # the body reaches the top and the bottom row
        changes = [np.abs(frames[step:] - frames[:-step]).mean() for step in (1, 3)]
        assert changes[0] < 0.8 * changes[1]
