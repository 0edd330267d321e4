"""A walk as label maps, as scores, with its axes in any order, or in one file, gives the clean frames."""

import pickle
import sys
from itertools import permutations

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy
from PIL import Image

from gaitformer import read_sequence
from gaitformer.errors import GaitFormerError, InputError
from gaitformer.masks import arrays, clips, numbering
from gaitformer.masks.files import DamagedFile, NotAWalk, is_data, list_files
from gaitformer.masks.reading import SPARE, Method, read_array, read_files, sort_names
from gaitformer.simulation.walkers import film
from tests.data.saving import npy, npz, pages, photograph, video
from tests.data.spoiling import overlap, plainly_aligned
from tests.datasets import as_images, encode, raw_walk, walk, write_files

RAW = raw_walk(1, 0, "090", 12, size=(160, 208))
BODY = RAW > 0
CLEAN = plainly_aligned(RAW)
NOISE = np.random.default_rng(0).uniform(-1, 1, RAW.shape)
PARTS = (BODY * (np.arange(160)[:, None] // 10 - 3)).astype(np.uint8)  # 1 to 8
LOGITS = np.where(BODY, 5, -5) + 4 * NOISE
POSES = np.random.default_rng(0).uniform(0, 200, (12, 17, 3)).astype(np.float32)


def read(folder, name, content):
    return read_sequence(write_files(folder, {name: content}) / name)


def in_colours(labels):
    image = Image.fromarray(labels)
    image.putpalette([0, 0, 0, *np.random.default_rng(1).integers(40, 256, 255 * 3).tolist()])
    return image


LABELS = {
    "body parts": PARTS,
    "body parts, spread out": PARTS * 30,
    "a small part in a low label": np.where(PARTS == 1, 40, RAW).astype(np.uint8),
    "body parts on a background of 255": np.where(BODY, PARTS, 255).astype(np.uint8),
    "a trunk of 127": np.where(BODY & (PARTS < 6), 127, RAW).astype(np.uint8),
    "a background subtractor's shadow": RAW | (np.roll(RAW, (8, 14), axis=(1, 2)) >> 1),
}


@pytest.mark.parametrize("form", LABELS)
def test_label_maps(tmp_path, form):
    np.testing.assert_array_equal(read(tmp_path, "a.npy", npy(LABELS[form])).frames, CLEAN)
    np.testing.assert_array_equal(
        read_sequence(write_files(tmp_path / "b", as_images(".", LABELS[form]))).frames, CLEAN
    )


@pytest.mark.parametrize("labels", [BODY * np.uint8(1), BODY * np.uint8(15), PARTS], ids=["1", "15", "parts"])
@pytest.mark.parametrize(("inside", "outside", "least"), [(0, 1, 0.95), (1, 1, 0.9), (0, 2, 0.75)])
def test_a_void_outline_is_shared_between_body_and_background(labels, inside, outside, least):
    within, around = (np.ones((2 * width + 1,) * 2, np.uint8) for width in (inside, outside))
    void = np.stack([cv2.dilate(mask, around) - cv2.erode(mask, within) for mask in RAW])
    assert overlap(read_array(labels | void, "walk").frames, CLEAN) >= least


def test_labels_of_a_whole_scene_are_refused():
    scene = np.digitize(np.indices(RAW.shape)[1] + np.arange(208) // 20, [30, 55, 85, 150]).astype(np.uint8)
    with pytest.raises(InputError, match="labels a whole scene"):
        read_array(np.where(BODY, 11, scene), "walk")


@pytest.mark.parametrize("mode", ["P", "RGB"])
def test_label_maps_in_colours(tmp_path, mode):
    files = as_images(".", [in_colours(labels).convert(mode) for labels in PARTS])
    np.testing.assert_array_equal(read_sequence(write_files(tmp_path, files)).frames, CLEAN)


ARRAYS = {
    "logits": LOGITS.astype(np.float16),
    "lopsided logits": np.where(BODY, 1.5, -20) + NOISE,
    "logits as integers": (LOGITS * 10).astype(np.int8),
    "-1 and 1": np.where(BODY, 1, -1),
    "probabilities": 1 / (1 + np.exp(-np.where(BODY, 20, -5) - NOISE)),
    "unsure probabilities": np.where(BODY, 0.9, 0.1) + NOISE / 10,
    "log-probabilities": np.log(np.where(BODY, 0.999, 0.002) + NOISE / 1000),
    "0 and 1 with noise below 0": np.where(BODY, 1, NOISE / 50),
    "labels as floats": PARTS.astype(np.float32),
    "labels from -1": PARTS.astype(np.int16) - 1,
    "wide labels": PARTS.astype(np.int32) * 1000,
    "a channel axis": RAW[:, None],
    "a batch axis too": RAW[None, :, None],
    "two channels of logits": np.stack([3 - LOGITS, 3 + LOGITS], axis=1),
    "two channels, last": np.stack([~BODY, BODY], axis=-1),
    "two channels, first": np.stack([1.0 - BODY, BODY]),
    "RGB": np.stack([RAW, RAW, RAW], axis=-1),
    "green": np.stack([0 * RAW, RAW, 0 * RAW], axis=1),
    "MATLAB's video": RAW.transpose(1, 2, 0)[:, :, None].repeat(3, axis=2),
    "a score for each part": np.eye(9, dtype=np.float16)[PARTS].transpose(0, 3, 1, 2) * 6 - 3,
}


@pytest.mark.parametrize("form", ARRAYS)
def test_arrays_of_labels_scores_and_channels(tmp_path, form):
    np.testing.assert_array_equal(read_array(ARRAYS[form], "walk").frames, CLEAN)
    np.testing.assert_array_equal(read(tmp_path, "a.pkl", pickle.dumps(ARRAYS[form])).frames, CLEAN)


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
@pytest.mark.parametrize(
    "masks",
    [RAW, walk(2, 0, "054", 30), np.pad(walk(3, 0, "000", 40), ((0, 0), (9, 20), (30, 20)))],
    ids=["across", "aligned", "from the front"],
)
def test_two_orders_of_the_axes_are_read_and_any_other_is_asked_for(masks, order):
    check_order(masks, order, read_array(masks, "").frames)


def check_order(masks, order, expected):
    array, axes = masks.transpose(order), "".join("THW"[axis] for axis in order)
    np.testing.assert_array_equal(read_array(array, "walk", Method(axes=axes)).frames, expected)
    if axes in ("THW", "HWT"):
        np.testing.assert_array_equal(read_array(array, "walk").frames, expected)
    else:
        with pytest.raises(InputError, match="--axes"):
            read_array(array, "walk")


@pytest.mark.parametrize("axes", ["TCHW", "THWC", "HWCT", "CWHT"])
def test_axes_can_name_a_channel(tmp_path, axes):
    masks = np.stack([RAW] * 3, axis=1).transpose(["TCHW".index(axis) for axis in axes])
    np.save(tmp_path / "a.npy", masks)
    np.testing.assert_array_equal(read_sequence(tmp_path / "a.npy", axes=axes).frames, CLEAN)
    for wrong in ("TH", "TTHW", "xyz"):
        with pytest.raises(InputError, match="axes"):
            read_sequence(tmp_path / "a.npy", axes=wrong)


@given(
    numpy.arrays(numpy.scalar_dtypes(), numpy.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=9))
)
def test_an_array_too_small_to_show_a_person_is_refused_by_name(array):
    with pytest.raises(InputError, match=r"^walk"):
        read_array(array, "walk")


@given(
    st.sampled_from([bool, np.uint8, np.int16, np.uint16, np.int64, np.float16, ">f8"]), st.integers(1, 127)
)
def test_masks_of_any_type_and_level_give_the_same_frames(dtype, level):
    np.testing.assert_array_equal(read_array((BODY * level).astype(dtype), "walk").frames, CLEAN)


@pytest.mark.parametrize("view", ["000", "090"])
@pytest.mark.parametrize(("count", "margin"), [(64, 10), (64, 0), (44, 10), (44, 0)])
def test_aligned_frames_are_found_where_several_orders_have_their_shape(view, count, margin):
    frames = np.pad(walk(2, 0, view, count), ((0, 0), (0, 0), (margin, margin)))
    for order in permutations(range(3)):
        check_order(frames, order, np.pad(frames, ((0, 0), (0, 0), (10 - margin, 10 - margin))))


def with_planted_feet(count, size):
    """A slow walk whose feet stand still and swing in turn. Those of `film` slide."""
    masks = np.zeros((count, *size), np.uint8)
    for time, mask in enumerate(masks):
        x = 15 + time * (size[1] - 30) // count
        cv2.circle(mask, (x, 24), 4, (255,), -1)
        cv2.line(mask, (x, 34), (x, 50), (255,), 11)
        for offset in (0, 20):
            strides, since = divmod(x + offset, 40)
            foot = 40 * strides - offset + 10 + max(0, 2 * since - 40)
            cv2.polylines(mask, [np.array([(x, 50), (foot, 66), (foot, 78)])], False, (255,), 4)
    return masks


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
def test_time_is_told_from_width_in_a_slow_walk(order):
    by_feet, by_proportions = with_planted_feet(131, (97, 163)), film(walk(1, 0, "090", 131), (120, 160))
    for masks in (by_feet, by_proportions):
        check_order(masks, order, read_array(masks, "", Method(axes="THW")).frames)


def test_an_order_that_the_frames_leave_open_is_asked_for():
    masks = film(np.repeat(walk(1, 0, "090", 1), 131, axis=0), (120, 170))  # it glides, so both look alike
    with pytest.raises(InputError, match=r"could be read in several orders.*--axes THW"):
        read_array(masks, "walk")


ONE_FILE = {
    "masks.npz": lambda: npz(masks=RAW),
    "with poses.NPZ": lambda: npz(poses=POSES, fps=25, names=np.array([{}]), parts=PARTS, sils=BODY),
    "an array a frame.npz": lambda: npz(**{f"arr_{number}": mask for number, mask in enumerate(RAW)}),
    "animated.gif": lambda: pages("GIF", RAW, duration=40),
    "animated.png": lambda: pages("PNG", RAW, duration=33),
    "animated.webp": lambda: pages("WEBP", RAW, lossless=True),
    "lossy.webp": lambda: pages("WEBP", RAW, quality=70),
    "pages.tif": lambda: pages("TIFF", RAW, compression="tiff_deflate"),
    "masks.mp4": lambda: video("mp4", "mpeg4", RAW),
    "h264.mov": lambda: video("mov", "libx264", RAW),
    "uncompressed.avi": lambda: video("avi", "rawvideo", RAW, pixels="bgr24"),
    "black on white.mkv": lambda: video("matroska", "ffv1", 255 - RAW),
}


@pytest.mark.parametrize("name", ONE_FILE)
def test_a_walk_in_one_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr(clips, "_HELD_BYTES", RAW[0].nbytes)  # so that most frames are decoded again
    sequence = read(tmp_path, name, ONE_FILE[name]())
    assert overlap(sequence.frames, CLEAN) >= (0.98 if name.endswith(("lossy.webp", "mp4", "mov")) else 1)
    assert sequence.frame_numbers.tolist() == list(range(12))
    np.testing.assert_array_equal(read_sequence(tmp_path).frames, sequence.frames)


def test_gaps_in_a_video_or_an_animation_stay(tmp_path):
    times = [0, 1, 2, 3, 6, 7, 8, 9, 10, 11, 13, 14]
    assert read(tmp_path, "a.mp4", video("mp4", "mpeg4", RAW, times=times)).frame_numbers.tolist() == times
    blanked = RAW * ~np.isin(np.arange(12), [4, 5, 6])[:, None, None]  # a GIF shows these as one
    assert read(tmp_path, "a.gif", pages("GIF", blanked, duration=40)).frame_numbers.tolist() == [
        0,
        1,
        2,
        3,
        *range(7, 12),
    ]


@pytest.mark.parametrize(
    ("suffix", "save"),
    [
        ("webp", lambda mask: encode(mask, "WEBP", lossless=True)),
        ("gif", lambda mask: encode(mask, "GIF")),
        ("ppm", lambda mask: encode(np.dstack([mask] * 3), "PPM")),
        ("tif", lambda mask: encode(np.where(mask, 0.4, -7).astype(np.float32), "TIFF")),
        ("npy", lambda mask: npy(mask[None] > 0)),
    ],
)
def test_a_file_for_each_frame(tmp_path, suffix, save):
    files = {f"{number}.{suffix}": save(mask) for number, mask in enumerate(RAW)}
    np.testing.assert_array_equal(read_sequence(write_files(tmp_path, files)).frames, CLEAN)


FOOTAGE = np.stack([np.asarray(photograph("L"))] * 30)


@pytest.mark.parametrize(
    ("name", "content", "kind", "message"),
    [
        ("a.mp4", lambda: video("mp4", "mpeg4", FOOTAGE), NotAWalk, "a.mp4: is footage"),
        ("a.mkv", lambda: video("matroska", "ffv1", FOOTAGE[:2]), NotAWalk, "is footage"),
        ("a.gif", lambda: pages("GIF", [FOOTAGE[0], 255 - FOOTAGE[0]]), NotAWalk, "like a photograph"),
        ("a.npy", lambda: npy(np.stack([np.asarray(photograph("RGB"))] * 6)), NotAWalk, "colour picture"),
        ("a.npz", lambda: npz(embeddings=LOGITS, subjects=["a"] * 12), NotAWalk, "a.npz: holds embeddings"),
        ("a.npz", lambda: npz(poses=POSES), NotAWalk, r"a.npz/poses.npy: has shape \[12, 17, 3\]"),
        ("a.npy", lambda: npy(NOISE), NotAWalk, "shows no upright person"),
        ("a.gif", lambda: pages("GIF", np.uint8(NOISE > 0) * 255), NotAWalk, "is noise"),
        ("a.npz", lambda: npz(a=RAW, b=RAW[::-1]), InputError, "a.npz: a.npy, b.npy each hold silhouettes"),
        ("a.npz", lambda: npz(masks=RAW)[:-40], DamagedFile, "a.npz: truncated"),
        ("a.mp4", lambda: video("mp4", "mpeg4", RAW)[:-400], DamagedFile, "a.mp4: truncated"),
        ("a.avi", lambda: video("avi", "rawvideo", RAW)[:300_000], DamagedFile, "a.avi: truncated"),
        ("a.mkv", lambda: video("matroska", "rawvideo", RAW)[:300_000], DamagedFile, "a.mkv: truncated"),
        ("a.mp4", lambda: b"", DamagedFile, "a.mp4: empty"),
        ("a.gif", lambda: pages("GIF", RAW)[:-300], DamagedFile, "a.gif: truncated"),
        ("1.png", lambda: encode(RAW[0]), InputError, "1.png is a single picture"),
        ("a.xyz", lambda: b"", InputError, ".xyz is not a supported format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_walk_is_named(tmp_path, name, content, kind, message):
    with pytest.raises(kind, match=message):
        read(tmp_path, name, content())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tiff_that_lacks_its_last_pages_is_never_read_as_a_shorter_walk(tmp_path):
    content = ONE_FILE["pages.tif"]()
    for length in range(len(content) // 2, len(content) * 7 // 8, 23):
        with pytest.raises(DamagedFile):
            read(tmp_path, "a.tif", content[:length])


def test_a_playlist_named_as_a_video_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"other.avi": video("avi", "mpeg4", RAW)}))
    with pytest.raises(DamagedFile, match="not a video"):
        read(tmp_path, "a.mp4", b"ffconcat version 1.0\nfile other.avi\n")


def test_without_pyav_the_extra_is_named(tmp_path, monkeypatch):
    write_files(tmp_path, as_images(".", RAW) | {"a.mp4": video("mp4", "mpeg4", RAW)})
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(GaitFormerError, match=r'needs av: .*"\.\[video\]"'):
        read_sequence(tmp_path / "a.mp4")
    np.testing.assert_array_equal(read_sequence(tmp_path).frames, CLEAN)


@pytest.mark.parametrize("name", ["masks.npz", "animated.gif", "masks.mp4", "black on white.mkv"])
def test_limits_hold_within_one_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr(numbering, "MAX_FRAMES", 11)
    monkeypatch.setattr(arrays, "MAX_UNPACKED_BYTES", RAW.nbytes)
    with pytest.raises(InputError, match="the limit of"):
        read(tmp_path, name, ONE_FILE[name]())


BESIDE = {
    "0_pose.pkl": pickle.dumps(POSES),
    "0_empty_pose.pkl": pickle.dumps(np.zeros((12, 17, 4), np.float32)),
    "0_heatmap.pkl": pickle.dumps(np.stack([0 * LOGITS, LOGITS[::-1]], axis=1).astype(np.float16)),
    "0_parsing.pkl": pickle.dumps(PARTS[::-1]),
    "0_ratios.pkl": pickle.dumps([0.5] * 12),
    "0_rgb.npy": npy(np.stack([np.asarray(photograph("RGB"))] * 6)),
    "preview.gif": pages("GIF", RAW[::-1]),
    "source.mp4": b"not looked at",
}


@pytest.mark.parametrize("silhouettes", [RAW, RAW / 255], ids=["uint8", "floats"])
def test_the_silhouettes_are_chosen_among_a_walk_s_files(tmp_path, silhouettes):
    write_files(
        tmp_path, BESIDE | {"1.pkl": pickle.dumps(silhouettes), "2.pkl": b"\x80"} | as_images(".", RAW[:5])
    )
    reading = read_files("walk", list_files(tmp_path, is_data))
    np.testing.assert_array_equal(reading.frames, CLEAN)
    assert {drop.path: drop.what for drop in reading.drops} == dict.fromkeys([*BESIDE, "*"], SPARE) | {
        "2.pkl": "file"
    }


def test_frames_win_over_poses_and_previews(tmp_path):
    files = {name: BESIDE[name] for name in ("0_pose.pkl", "preview.gif", "source.mp4")}
    np.testing.assert_array_equal(
        read_sequence(write_files(tmp_path, files | as_images(".", RAW))).frames, CLEAN
    )


def test_a_tie_is_named(tmp_path):
    write_files(tmp_path, BESIDE | {"1_sil.pkl": pickle.dumps(RAW), "2_aligned.pkl": pickle.dumps(CLEAN)})
    with pytest.raises(InputError, match=r": 1_sil.pkl, 2_aligned.pkl each hold silhouettes"):
        read_sequence(tmp_path)


def test_only_their_content_tells_frames_from_walks():
    frames = {f"{n}.tif": encode(RAW[n], "TIFF") for n in range(6)} | {
        f"{n}.npy": npy(RAW[n]) for n in range(2)
    }
    walks = {f"{n}.gif": pages("GIF", RAW) for n in range(6)} | {
        "a.png": pages("PNG", RAW),
        "a.mp4": b"",
        "a.pkl": b"",
    }
    assert sort_names([*walks, *frames], (frames | walks).__getitem__) == (sorted(frames), sorted(walks))


@pytest.mark.parametrize("ink", ["colours", "alpha"])
def test_alpha_is_the_mask_only_if_the_colours_hold_none(tmp_path, ink):
    margin = np.broadcast_to(np.where(np.arange(RAW.shape[2]) < 4, 0, 255).astype(np.uint8), RAW.shape)
    channels = [RAW, RAW, RAW, margin] if ink == "colours" else [0 * RAW, 0 * RAW, 0 * RAW, RAW]
    files = {f"w/{n}.png": encode(Image.fromarray(x)) for n, x in enumerate(np.stack(channels, axis=-1))}
    np.testing.assert_array_equal(read_sequence(write_files(tmp_path, files) / "w").frames, CLEAN)


@pytest.mark.parametrize("level", [1, 255, 256, 257, 512, 4095, 65535])
def test_a_16_bit_mask_of_any_level(tmp_path, level):
    files = {f"w/{n}.png": encode(Image.fromarray(np.uint16(x * level))) for n, x in enumerate(BODY)}
    np.testing.assert_array_equal(read_sequence(write_files(tmp_path, files) / "w").frames, CLEAN)


@pytest.mark.parametrize("view", ["000", "090"])
@pytest.mark.parametrize("margins", [((0, 0), (0, 0)), ((9, 7), (4, 4))], ids=["aligned", "cropped"])
def test_crops_of_zeros_and_ones_need_no_axes(view, margins):
    masks = np.pad(walk(2, 0, view, 50) > 127, ((0, 0), *margins))
    expected = read_array(masks, "walk", Method(axes="THW")).frames
    np.testing.assert_array_equal(read_array(masks, "walk").frames, expected)
