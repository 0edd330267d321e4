"""Real masks. They cannot be shipped, so GAITFORMER_SAMPLES names the folder that holds them."""

import os
import platform
import tarfile
from itertools import permutations
from pathlib import Path

import cv2
import numpy as np
import pytest

from gaitformer import read_sequence
from gaitformer.masks.axes import in_time_order
from gaitformer.masks.cleaning import clean
from gaitformer.masks.clips import from_files
from gaitformer.masks.files import is_image, list_files
from tests.data.spoiling import overlap


def unpacked(name, factory):
    if "GAITFORMER_SAMPLES" not in os.environ:
        pytest.skip(f"set GAITFORMER_SAMPLES to a folder with {name}")
    with tarfile.open(Path(os.environ["GAITFORMER_SAMPLES"], name)) as archive:
        archive.extractall(folder := factory.mktemp("real"), filter="data")
    return folder


@pytest.fixture(scope="module")
def casia_a(tmp_path_factory):
    return unpacked("casia-a-raw.tar.xz", tmp_path_factory)


def test_casia_a_is_aligned_as_the_field_aligns_it(casia_a):
    expected = np.load(Path(os.environ["GAITFORMER_SAMPLES"], "casia-a-aligned.npz"))
    features = cv2.getCPUFeaturesLine().replace("AVX2?", "")
    exact = platform.machine() in ("x86_64", "AMD64") and "AVX2" in features
    assert len(expected) == 9
    for name, frames in expected.items():
        differences = np.abs(read_sequence(casia_a / name, clean=False).frames.astype(int) - frames)
        assert differences.max() <= (0 if exact else 1) and (differences > 0).mean() <= 0.005


def test_clean_up_spares_casia_a_s_bodies(casia_a):
    """The body is taken to be every white pixel in the walker's box, widened by a quarter of its height."""
    white = body = removed = removed_of_body = 0
    for folder in casia_a.glob("*/*"):
        clip = from_files(str(folder), list_files(folder, is_image))
        for mask, (cleaned, _) in zip(clip.frames(), clean(clip, np.asarray), strict=True):
            left, top, width, height = cv2.boundingRect(cleaned)
            more, gone = height // 4, mask > cleaned
            near = np.s_[max(0, top - more) : top + height + more, max(0, left - more) : left + width + more]
            white, body = white + np.count_nonzero(mask), body + np.count_nonzero(mask[near])
            removed, removed_of_body = removed + gone.sum(), removed_of_body + gone[near].sum()
    print(
        f"removed {removed / white:.3%} of the white pixels, and {removed_of_body / body:.3%} of the body's"
    )
    assert removed_of_body < 0.005 * body and 0 < removed < 0.01 * white


def test_kth_s_jpeg_masks_come_in_order_and_cropped_to_the_body(tmp_path_factory):
    folders = list(unpacked("kth-jpeg-masks.tar.xz", tmp_path_factory).iterdir())
    assert len(folders) == 2
    for folder in folders:
        sequence = read_sequence(folder)
        frames, steps = sequence.frames.astype(int), np.diff(sequence.frame_numbers)
        assert steps.min() == np.median(steps) == 1 and steps.max() > 50
        assert (frames[:, [0, -1]].max(axis=2) > 127).all()  # the body reaches the top and the bottom row
        changes = [np.abs(frames[step:] - frames[:-step]).mean() for step in (1, 3)]
        assert changes[0] < 0.8 * changes[1]
        # One of them lacks its trousers, and keeps its shoes even so.
        assert overlap(sequence.frames, read_sequence(folder, clean=False).frames) >= 0.95


def test_casia_a_s_axes_are_read_rightly_or_asked_for(casia_a):
    for folder in casia_a.glob("*/*"):
        masks = np.stack(list(from_files(str(folder), list_files(folder, is_image)).frames()))
        for order in permutations(range(3)):
            if order in ((0, 1, 2), (1, 2, 0)):
                np.testing.assert_array_equal(in_time_order(masks.transpose(order)), masks)
            else:
                with pytest.raises(ValueError, match="--axes"):
                    in_time_order(masks.transpose(order))
