import pickle

import numpy as np
import pytest

from gaitformer.data.loading import load_sequences
from gaitformer.data.tree import find_entries
from gaitformer.errors import InputError
from tests.helpers import read_subjects

CLEAN = np.zeros((4, 64, 64), np.uint8)
for index, frame in enumerate(CLEAN):
    frame[:, 20 + index : 40] = 255


def write(root, frames, name="001/nm-01/090/090.pkl"):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_bytes(pickle.dumps(frames))


FORMS = {
    "clean": CLEAN,
    "64x44": CLEAN[..., 10:54],
    "128x128": CLEAN.repeat(2, 1).repeat(2, 2),
    "128x88": CLEAN[..., 10:54].repeat(2, 1).repeat(2, 2),
    "0/1": CLEAN // 255,
    "bool": CLEAN > 0,
    "background of 1": np.maximum(CLEAN, 1),
    "black on white": 255 - CLEAN,
    "black on white, 64x44": 255 - CLEAN[..., 10:54],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_usual_form_gives_the_clean_frames(tmp_path, form):
    write(tmp_path, FORMS[form])
    (sequence,) = read_subjects(tmp_path, "1")
    np.testing.assert_array_equal(sequence.frames, CLEAN, strict=True)
    assert (sequence.subject, sequence.condition, sequence.view) == ("001", "nm-01", "090")


def test_blank_frames_go_and_leave_a_gap_in_time(tmp_path):
    frames = np.zeros((5, 64, 64), np.uint8)
    for frame, pixels in zip(frames, (0, 40, 39, 50, 60), strict=True):
        frame[:pixels, 32] = 255
    write(tmp_path, frames)
    (sequence,) = read_subjects(tmp_path, "1")
    assert sequence.frame_numbers.tolist() == [0, 2, 3]
    np.testing.assert_array_equal(sequence.frames, frames[[1, 3, 4]])


def test_what_is_missing_or_blank_is_reported(tmp_path, capsys):
    write(tmp_path, CLEAN)
    write(tmp_path, 0 * CLEAN, "001/nm-02/090/090.pkl")
    write(tmp_path, np.asarray([]), "001/nm-03/090/090.pkl")
    assert len(load_sequences(find_entries(tmp_path, "1-3", "test"), "1-3", "test")) == 1
    output = capsys.readouterr().out
    assert "only 1 of the 3 test subjects" in output and output.count("every frame is blank") == 2


def test_stray_files_and_empty_folders_are_ignored(tmp_path):
    write(tmp_path, CLEAN, "001/NM-01/090/090.PKL")
    for stray in (
        "001/NM-01/090/._090.pkl",
        "001/NM-01/090/Thumbs.db",
        "001/.DS_Store",
        "__MACOSX/001/a/b.pkl",
    ):
        write(tmp_path, "junk", stray)
    (tmp_path / "001/nm-02/000").mkdir(parents=True)
    assert [sequence.condition for sequence in read_subjects(tmp_path, "1-124")] == ["nm-01"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"pkl/001/nm-01/090/090.pkl": CLEAN}, "expected <subject>/.*; found pkl/001/nm-01/090/090.pkl"),
        ({"001/nm-01/090/001.png": CLEAN}, "found 001/nm-01/090/001.png"),
        ({}, "found an empty folder"),
        ({"001/nm-01/090/a.pkl": CLEAN, "001/nm-01/090/b.pkl": CLEAN}, "holds 2 pickles"),
        ({"001/nm-01/090/090.pkl": CLEAN, "1/nm-01/090/090.pkl": CLEAN}, "same subject number"),
        ({"001/nm-01/090/090.pkl": CLEAN[:, :50]}, r"090.pkl: has shape \[4, 50, 64\]"),
        (
            {"001/nm-01/090/090.pkl": CLEAN, "002/002/nm-01/090/090.pkl": CLEAN},
            "found 002/002/nm-01/090/090.pkl",
        ),
    ],
)
def test_a_wrong_tree_is_named(tmp_path, files, message):
    for name, frames in files.items():
        write(tmp_path, frames, name)
    with pytest.raises(InputError, match=message):
        read_subjects(tmp_path, "1-2")
