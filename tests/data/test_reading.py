"""One sequence: every ordinary way to save it gives the clean result, or a message that names the cause."""

import pickle
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from gaitformer import read_sequence
from gaitformer.errors import InputError
from gaitformer.masks import clips, numbering
from gaitformer.masks.alignment import align
from tests.data.saving import npy, photograph
from tests.datasets import as_images, encode, raw_walk, walk, write_files

RAW = raw_walk(1, size=(240, 320))
CLEAN = np.stack([align(frame) for frame in RAW])


def read(folder, contents, names="{}.png"):
    names = [names.format(n) for n in range(1, len(contents) + 1)] if isinstance(names, str) else names
    return read_sequence(write_files(folder, dict(zip(names, contents, strict=True))))


@pytest.mark.parametrize(("last_row", "last_column", "total"), [(177, 179, 326_400), (149, 170, 324_928)])
def test_the_alignment_of_a_box(last_row, last_column, total):
    canvas = np.zeros((240, 320), np.uint8)
    canvas[50 : last_row + 1, 140 : last_column + 1] = 255
    aligned = align(canvas)
    assert int(aligned.sum()) == pytest.approx(total, abs=0 if last_row == 177 else 64)
    assert last_row != 177 or np.flatnonzero(aligned[0]).tolist() == list(range(22, 42))


@pytest.mark.parametrize("left", [0, 300])
def test_a_body_at_the_picture_s_edge_is_centred_too(left):
    canvas = np.zeros((240, 320), np.uint8)
    canvas[50:114, left : left + 20] = 255
    assert np.flatnonzero(align(canvas)[0]).tolist() == list(range(22, 42))


def coloured(mask, background, body):
    return np.where(mask[..., None] > 0, body, background).astype(np.uint8)


def palette(mask, **options):
    image = Image.fromarray(mask // 255).convert("P")
    image.putpalette([0, 0, 0, 128, 0, 0])
    return encode(image, **options)


def cut_out(mask):
    colours = np.random.default_rng(0).integers(256, size=(*mask.shape, 3), dtype=np.uint8)
    return encode(np.dstack([colours, mask]))


FORMS = {
    "clean": encode,
    "0/1": lambda mask: encode(mask // 255),
    "background of 1": lambda mask: encode(np.maximum(mask, 1)),
    "black on white": lambda mask: encode(255 - mask),
    "RGB": lambda mask: encode(coloured(mask, (0, 0, 0), 255)),
    "viridis": lambda mask: encode(coloured(mask, (68, 1, 84, 255), (253, 231, 37, 255))),
    "palette": palette,
    "palette with transparency": lambda mask: palette(mask, transparency=0),
    "1-bit": lambda mask: encode(mask > 0),
    "16-bit": lambda mask: encode(mask.astype(np.uint16) * 257),
    "16-bit 0/1": lambda mask: encode(mask.astype(np.uint16) // 255),
    "black on transparent": lambda mask: encode(np.dstack([0 * mask, mask])),
    "a cut-out's alpha": cut_out,
    "BMP": lambda mask: encode(mask, "BMP"),
    "TIFF of floats": lambda mask: encode(mask.astype(np.float32) / 255, "TIFF"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_kind_of_image_gives_the_clean_frames(tmp_path, form):
    suffix = {"BMP": "bmp", "TIFF of floats": "tif", "RGB": "PNG"}.get(form, "png")
    sequence = read(tmp_path / "a walk 歩", list(map(FORMS[form], RAW)), f"кадр {{}}.{suffix}")
    np.testing.assert_array_equal(sequence.frames, CLEAN, strict=True)
    assert sequence.frame_numbers.tolist() == list(range(6))


SQUARE = np.pad(255 * (walk(1) > 127).astype(np.uint8), ((0, 0), (0, 0), (10, 10)))
ALIGNED_FORMS = {
    "clean": SQUARE,
    "64x44": SQUARE[..., 10:54],
    "128x128": SQUARE.repeat(2, 1).repeat(2, 2),
    "128x88": SQUARE[..., 10:54].repeat(2, 1).repeat(2, 2),
    "0/1": SQUARE // 255,
    "bool": SQUARE > 0,
    "background of 1": np.maximum(SQUARE, 1),
    "black on white, 64x44": 255 - SQUARE[..., 10:54],
}


@pytest.mark.parametrize("form", ALIGNED_FORMS)
def test_aligned_frames_are_only_brought_to_64x64(tmp_path, form):
    frames = ALIGNED_FORMS[form]
    write_files(tmp_path, {"a.pkl": pickle.dumps(frames), "b.NPY": npy(frames)} | as_images("c", frames))
    for name in ("a.pkl", "b.NPY", "c"):
        np.testing.assert_array_equal(read_sequence(tmp_path / name).frames, SQUARE, strict=True)


def test_grey_edges_are_kept(tmp_path):
    np.testing.assert_array_equal(
        read(tmp_path / "a", list(map(encode, walk(1)))).frames[..., 10:54], walk(1)
    )
    soft = np.pad(walk(1), ((0, 0), (30, 30), (40, 40)))
    np.testing.assert_array_equal(
        read(tmp_path / "b", list(map(encode, soft))).frames, list(map(align, soft))
    )


def test_a_blurred_speck_among_aligned_frames_does_not_stop_a_dataset(tmp_path):
    speck = np.zeros((240, 320), np.uint8)
    speck[100:103, 100] = 255, 100, 100
    frames = align(speck)[None]
    assert (frames > 191).sum() < ((frames >= 64) & (frames <= 191)).sum()
    assert len(read(tmp_path, [pickle.dumps(frames)], ["a.pkl"]).frames) == 1


def test_alignment_can_be_forced(tmp_path):
    shifted = np.roll(SQUARE, 2, axis=2)
    np.save(tmp_path / "a.npy", shifted)
    assert np.array_equal(read_sequence(tmp_path / "a.npy").frames, shifted)
    assert np.array_equal(read_sequence(tmp_path / "a.npy", align=True).frames, list(map(align, SQUARE)))


@pytest.mark.parametrize(
    "array", [RAW, RAW / 255, (RAW > 0).astype(np.int64), RAW[..., None], np.asfortranarray(RAW)]
)
def test_unaligned_arrays_are_aligned(tmp_path, array):
    np.testing.assert_array_equal(read(tmp_path, [npy(array)], ["walk.npy"]).frames, CLEAN)


@pytest.mark.parametrize("convert", [lambda x: x, lambda x: 255 - x, lambda x: coloured(x, 0, (255, 0, 0))])
def test_jpeg_masks_are_cropped_to_the_body(tmp_path, convert):
    frames = read(tmp_path, [encode(convert(mask), "JPEG", quality=60) for mask in RAW], "{}.jpg").frames
    assert np.abs(frames.astype(int) - CLEAN).mean() < 2


@pytest.mark.parametrize("large", [0, RAW[0].size])
def test_frames_beyond_what_is_held_are_decoded_again(tmp_path, monkeypatch, large):
    monkeypatch.setattr(clips, "_LARGE", large)
    monkeypatch.setattr(clips, "_HELD_BYTES", RAW[0].nbytes // 4)
    np.testing.assert_array_equal(read(tmp_path, list(map(FORMS["0/1"], RAW))).frames, CLEAN)


@pytest.mark.parametrize(
    ("names", "order", "numbers"),
    [
        (["10.png", "2.png", "1.png"], [2, 1, 0], [0, 1, 9]),
        (["001-nm-01-090-007.png", "001-nm-01-090-008.png", "001-nm-01-090-011.png"], [0, 1, 2], [0, 1, 4]),
        (["12_cam2.png", "9_cam2.png", "10_cam2.png"], [1, 2, 0], [0, 1, 3]),
        (["1700000000080.png", "1700000000000.png", "1700000000040.png"], [1, 2, 0], [0, 1, 2]),
    ],
)
def test_frames_go_by_their_numbers_and_gaps_stay(tmp_path, names, order, numbers):
    sequence = read(tmp_path, list(map(encode, RAW[:3])), names)
    assert sequence.frame_numbers.tolist() == numbers and np.array_equal(sequence.frames, CLEAN[order])


@pytest.mark.parametrize("inverted", [False, True])
def test_blank_frames_go_and_leave_a_gap(tmp_path, inverted):
    frames = np.zeros((5, 64, 64), np.uint8)
    for frame, pixels in zip(frames, (0, 40, 39, 50, 60), strict=True):
        frame[np.linspace(0, 63, pixels, dtype=int), 32] = 255
    frames[3:] = SQUARE[:2]
    saved = np.concatenate([frames[:1], 255 - frames[1:] if inverted else frames[1:]])
    for sequence in (
        read(tmp_path / "a", [pickle.dumps(saved)], ["a.pkl"]),
        read(tmp_path / "b", list(map(encode, saved))),
    ):
        assert sequence.frame_numbers.tolist() == [0, 2, 3]
        np.testing.assert_array_equal(sequence.frames, frames[[1, 3, 4]])


def test_damaged_files_are_skipped_and_named_and_stray_ones_ignored(tmp_path):
    good = list(map(encode, RAW))
    files = {
        "1.png": good[0],
        "2.png": b"",
        "3.png": good[2][:-200],
        "4.png": encode(RAW[3][:, 100:102]),
        "5.png": good[4],
    }
    files |= dict.fromkeys(["Thumbs.db", ".DS_Store", "._1.png", "notes.txt", "walk_gei.png"], b"junk")
    with pytest.warns(UserWarning) as caught:
        sequence = read_sequence(write_files(tmp_path, files | {"background.png": good[1]}))
    assert sequence.frame_numbers.tolist() == [0, 4] and np.array_equal(sequence.frames, CLEAN[[0, 4]])
    assert [str(warning.message).rpartition("/")[2] for warning in caught] == [
        "background.png: no frame number in its name",
        "2.png: empty",
        "3.png: truncated or not an image",
        "4.png: under 4 pixels wide or high",
    ]


def claiming(side):
    """A PNG whose header says that it is huge."""
    content = encode(RAW[0])
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"1.jpg": encode(photograph("RGB"), "JPEG")},
            "1.jpg: is a colour picture: these are not silhouettes",
        ),
        ({"1.png": encode(photograph("L"))}, "like a photograph: these are not silhouettes"),
        ({"1.png": encode(np.asarray(photograph("L")) * (RAW[0] > 0))}, "like a photograph"),
        ({"1.png": encode(photograph("L").resize((64, 64)))}, "like a photograph"),
        ({"1.jpg": encode(photograph("L"), "JPEG")}, "like a photograph"),
        ({"1.png": encode(np.random.default_rng(0).integers(3, size=(99, 99), dtype="u1"))}, "3 levels"),
        ({"1.png": claiming(4097)}, "1.png: larger than the limit of 4096 pixels"),
        ({"1.png": claiming(10**6)}, "larger than the limit"),
        ({"1.png": encode(RAW[0]), "1 - Copy.png": encode(RAW[0])}, "have the same frame number"),
        ({"1.png": encode(0 * RAW[0])}, r"no usable frame \(blank\)"),
        ({"1.jpg": encode(photograph("L").point(lambda x: x // 64), "JPEG")}, r"no usable frame \(blank\)"),
        ({"a.npy": npy(RAW[0])}, r"a.npy: has shape \[240, 320\]"),
        ({"a.npy": npy(np.zeros((9, 17, 3)))}, "has shape"),
        ({"a.npy": npy(RAW * np.nan)}, "not all finite"),
        ({"a.npy": npy(np.array([{}]))}, "holds Python objects"),
        ({"a.npy": npy(RAW)[:-9]}, "a.npy: truncated"),
        ({"a.npy": npy(RAW), "b.npy": npy(RAW)}, "a.npy, b.npy each hold silhouettes"),
        ({"walk/1.png": encode(RAW[0])}, "holds no frames or arrays"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_walk_is_refused(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read_sequence(write_files(tmp_path, files))


def test_too_many_frames_are_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(numbering, "MAX_FRAMES", 2)
    monkeypatch.setattr(clips, "decode", lambda _: pytest.fail("decoded"))
    with pytest.raises(InputError, match="has 3 frames, over the limit of 2"):
        read(tmp_path, [b"x"] * 3)
