"""Clean-up gives the clean frames back, keeps what belongs to the body, and leaves aligned frames alone."""

import pickle
from functools import cache

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gaitformer import read_sequence
from gaitformer.errors import InputError
from gaitformer.masks.files import File
from gaitformer.masks.reading import Method, read_array, read_files
from gaitformer.simulation.walkers import film
from tests.data import spoiling
from tests.data.spoiling import SPOILERS, overlap, plainly_aligned
from tests.datasets import as_images, walk, write_files

FRAMES = 16


@cache
def filmed(subject=1, view="090", in_place=False):
    """240x320, with the body in rows 60 to 179. Do not change it."""
    aligned = walk(subject, 0, view, FRAMES)
    if in_place:  # on a treadmill, or towards the camera
        return np.pad(film(aligned, (240, 82)), ((0, 0), (0, 0), (130, 108)))
    return np.pad(film(aligned, (240, 280)), ((0, 0), (0, 0), (20, 20)))


WALKS = st.builds(filmed, st.integers(1, 4), st.sampled_from(["000", "054", "090"]), st.booleans())
RANDOM = st.builds(np.random.default_rng, st.integers(0, 10**6))


def read(masks, **method):
    content = pickle.dumps(masks)
    return read_files("walk", [File("masks.pkl", len(content), 0, lambda: content)], Method(**method))


@given(WALKS)
@settings(max_examples=15)
def test_clean_walks_are_left_as_they_are(masks):
    reading = read(masks)
    assert reading.cleaned == 0 and np.array_equal(reading.frames, plainly_aligned(masks))


@pytest.mark.parametrize("spoil", SPOILERS)
@given(masks=WALKS, rng=RANDOM)
@settings(max_examples=10)
def test_each_kind_of_noise_is_removed_exactly(spoil, masks, rng):
    spoiled = spoil(masks, rng)
    reading = read(spoiled)
    np.testing.assert_array_equal(reading.frames, plainly_aligned(masks))
    # A grey border may be gone before clean-up begins, with all else that is not white.
    assert reading.cleaned >= (spoiled - masks == 255).any(axis=(1, 2)).sum()
    assert reading.cleaned <= (spoiled != masks).any(axis=(1, 2)).sum()


@given(WALKS, RANDOM, st.lists(st.sampled_from(SPOILERS), min_size=2, max_size=4, unique=True), st.booleans())
@settings(max_examples=30)
def test_noise_borders_and_offsets_together(masks, rng, spoilers, inverted):
    moved = np.roll(masks, (rng.integers(-15, 15), rng.integers(-15, 15)), axis=(1, 2))
    spoiled = np.max([spoil(moved, rng) for spoil in spoilers if spoil is not spoiling.border], axis=0)
    if spoiling.border in spoilers:
        spoiled = np.where((bordered := spoiling.border(moved, rng)) != moved, bordered, spoiled)
    frames = read(255 - spoiled if inverted else spoiled).frames
    assert overlap(frames, plainly_aligned(moved)) >= 0.99
    assert overlap(frames, plainly_aligned(masks)) >= 0.85  # an offset moves the grid that alignment samples


def painted(masks, where, level=255):
    masks = masks.copy()
    masks[where] = level
    return masks


def flipped(masks, share):
    return np.where(np.random.default_rng(0).random(masks.shape) < share, 255 - masks, masks)


def with_a_clock_just_overhead(masks):
    masks = masks.copy()
    for number, mask in enumerate(masks):
        cv2.putText(mask, f"2031-01-05 12:07:{number:02d}", (70, 55), 0, 0.5, (255,))
    return 255 * (masks > 127).astype(np.uint8)


def with_specks_just_overhead(masks):
    masks = masks.copy()
    for mask in masks[2::5]:
        mask[52:56, mask[60].argmax() :][:, :4] = 255
    return masks


TOUCHING = {
    "white side edges": (lambda x: painted(x[..., 45:-45], np.s_[:, :, [0, 1, -2, -1]]), np.s_[..., 45:-45]),
    "a bar under the feet": (lambda x: painted(x, np.s_[:, 180:]), ...),
    "a border in some frames": (lambda x: painted(x, np.s_[::3, 180:]), ...),
    "a line across the picture": (lambda x: painted(x, np.s_[:, 120:122]), ...),
    "a pole": (lambda x: painted(x, np.s_[:, :, 100:103]), ...),
    "a clock just overhead": (with_a_clock_just_overhead, ...),
    "specks just overhead": (with_specks_just_overhead, ...),
    "salt and pepper": (lambda x: flipped(x, 0.005), ...),
    "dense salt and pepper": (lambda x: flipped(x, 0.03), ...),
    "a stuck 255 in masks of 0 and 1": (lambda x: painted(x // 255, np.s_[:, 0, 0]), ...),
}


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("kind", TOUCHING)
def test_noise_that_touches_or_nears_the_walker(kind, in_place):
    spoil, part = TOUCHING[kind]
    masks = filmed(in_place=in_place)
    assert overlap(read(spoil(masks)).frames, plainly_aligned(masks[part])) >= 0.95


def with_a_bag(masks):
    masks = masks.copy()
    for mask in masks:
        mask[110:135, np.flatnonzero(mask[105:140].any(axis=0))[-1] + 6 :][:, :14] = 255
    return masks


LOOSE = {
    "head": lambda x: painted(x, np.s_[:, 76:88], 0),
    "feet": lambda x: painted(x, np.s_[:, 160:168], 0),
    "head in some frames": lambda x: painted(x, np.s_[::4, 76:88], 0),
    "trunk": lambda x: painted(x, np.s_[:, 96:110], 0),
    "trunk, far off in some frames": lambda x: painted(x, np.s_[::5, 102:134], 0),
    "bag": with_a_bag,
}


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("view", ["000", "090"])
@pytest.mark.parametrize("part", LOOSE)
def test_loose_parts_of_the_body_stay(part, view, in_place):
    masks = LOOSE[part](filmed(2, view, in_place))
    assert cv2.connectedComponents(masks[0])[0] > 2
    np.testing.assert_array_equal(read(painted(masks, np.s_[:, 0, 0])).frames, plainly_aligned(masks))


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("rows", [slice(124, 170), slice(100, 130)], ids=["trousers", "coat"])
def test_the_rest_stays_where_clothes_have_the_background_s_colour(rows, in_place):
    masks = painted(filmed(2, "054", in_place), np.s_[:, rows], 0)
    assert overlap(read(painted(masks, np.s_[:, 0, 0])).frames, plainly_aligned(masks)) >= 0.95


@pytest.mark.parametrize(
    "spoil", [spoiling.stuck_pixels, spoiling.clock, spoiling.border, spoiling.still_blob]
)
def test_frames_without_the_walker_go_and_leave_a_gap(spoil):
    masks, rng = filmed(), np.random.default_rng(1)
    spoiled, absent = spoil(masks, rng), [0, 1, 7, 15]
    spoiled[absent] -= masks[absent]
    reading, kept = read(spoiled), np.delete(np.arange(FRAMES), absent)
    assert reading.numbers.tolist() == (kept - 2).tolist() and len(reading.drops) == 4
    np.testing.assert_array_equal(reading.frames, plainly_aligned(masks[kept]))


def test_frames_that_a_flash_has_turned_white_go():
    spoiled = painted(painted(filmed(), 0), np.s_[7:9, 30:150, 10:300])
    np.testing.assert_array_equal(
        read(spoiled).frames, np.delete(plainly_aligned(filmed()), [0, 7, 8], axis=0)
    )


def test_a_bystander_does_not_take_over_when_the_walker_has_left():
    masks = np.pad(filmed(), ((0, 0), (100, 0), (0, 0)))
    spoiled = painted(masks, np.s_[12:], 0)
    spoiled[:, :120, :160] = filmed(2)[::-1, ::2, ::2]
    np.testing.assert_array_equal(read(spoiled).frames, plainly_aligned(masks[:12]))


def test_a_walker_who_enters_and_comes_closer_keeps_every_frame():
    masks = np.zeros((FRAMES, 240, 420), np.uint8)
    for number, (mask, body) in enumerate(zip(masks, walk(1, 0, "054", FRAMES), strict=True)):
        height = 50 + 12 * number
        large = cv2.resize(body, (height * 44 // 64, height)) > 127
        mask[:height, 12 * number :][:, : large.shape[1]] = 255 * large
    masks = masks[..., 18:]
    np.testing.assert_array_equal(read(masks).frames, read(masks, clean=False).frames)


def test_two_walkers_of_one_size_are_named():
    with pytest.raises(InputError, match="two figures of about the same size"):
        read(np.concatenate([filmed(), filmed()[::-1]], axis=1))


def test_crops_of_many_sizes_are_cleaned_too(tmp_path):
    crops = [mask[20 + n : 230, : 320 - n] for n, mask in enumerate(filmed())]
    spoiled = [painted(painted(crop, np.s_[3:6, 9:12]), np.s_[:, -2:]) for crop in crops]
    frames = read_sequence(write_files(tmp_path, as_images(".", spoiled))).frames
    np.testing.assert_array_equal(frames, plainly_aligned(crops))


@pytest.mark.parametrize("shape", [(64, 64), (64, 44), (128, 128), (128, 88)])
@pytest.mark.parametrize("noisy", [False, True])
def test_the_size_alone_does_not_make_frames_aligned(shape, noisy):
    around = round(90 * shape[1] / shape[0])
    crops = filmed(in_place=True)[:, 30:210, 171 - around : 171 + around]
    masks = np.stack([cv2.resize(crop, shape[::-1], interpolation=cv2.INTER_NEAREST) for crop in crops])
    spoiled = painted(masks, np.s_[:, [0, -1], shape[1] // 2]) if noisy else masks
    np.testing.assert_array_equal(read(spoiled).frames, plainly_aligned(masks))
    np.testing.assert_array_equal(read(masks, clean=False).frames, plainly_aligned(masks))


def test_a_body_that_spans_the_height_is_still_centred():
    masks = np.pad(walk(1), ((0, 0), (0, 0), (20, 0)))
    np.testing.assert_array_equal(read(masks).frames, plainly_aligned(masks))


@pytest.mark.parametrize("where", [np.s_[:, 0, 0], np.s_[:, 20:24, 58:62], np.s_[::2, 61:, 2:6]])
def test_aligned_frames_are_never_cleaned(where):
    frames = painted(plainly_aligned(filmed()), where)
    np.testing.assert_array_equal(read_array(frames, "walk").frames, frames)


def test_plain_alignment_can_be_asked_for(tmp_path):
    masks = painted(filmed(), np.s_[:, 0, 0])
    np.save(tmp_path / "walk.npy", masks)
    plain = plainly_aligned(masks)
    assert overlap(plain, plainly_aligned(filmed())) < 0.5
    np.testing.assert_array_equal(read_sequence(tmp_path / "walk.npy", clean=False).frames, plain)
    # What plain alignment made of them is how a public dataset comes, and stays so.
    np.testing.assert_array_equal(read(plain, trusted=True).frames, plain)
