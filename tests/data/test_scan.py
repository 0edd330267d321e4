"""Every file and folder of a source is used or accounted for."""

import io
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from gaitformer import load, read_sequence
from gaitformer.data.preparation import prepare
from gaitformer.data.source import open_dataset
from gaitformer.data.store import Store
from gaitformer.errors import InputError
from tests.datasets import (
    as_images,
    encode,
    gait3d_files,
    own_files,
    raw_walk,
    tar_bytes,
    write_files,
    zip_bytes,
)

MASKS = raw_walk(1)
POSES = pickle.dumps(np.zeros((6, 17, 3), np.float32))


def opened(path):
    with open_dataset(path) as dataset:
        return [label.path for label in dataset.labels], {drop.path: drop for drop in dataset.drops}


def packed(tmp_path, files, form):
    if form == "folder":
        return write_files(tmp_path / "source", files)
    wrapped = {f"source/{name}": content for name, content in files.items()}
    return write_files(tmp_path, {form: (zip_bytes if form.endswith("zip") else tar_bytes)(wrapped)}) / form


def pages(format):
    first, *rest = map(Image.fromarray, MASKS)
    return encode(first, format, save_all=True, append_images=rest)


def video():
    av = pytest.importorskip("av")

    with av.open(content := io.BytesIO(), "w", "matroska") as file:
        stream = file.add_stream("ffv1", 25, width=MASKS.shape[2], height=MASKS.shape[1], pix_fmt="gray")
        for frame in [*(av.VideoFrame.from_ndarray(mask, "gray") for mask in MASKS), None]:
            file.mux(stream.encode(frame))
    return content.getvalue()


@pytest.mark.parametrize("form", ["folder", "a.zip", "a.tgz"])
@pytest.mark.filterwarnings("ignore:Left out")
def test_every_format_of_a_walk_is_read_within_a_tree(tmp_path, tiny_run, form):
    np.savez_compressed(npz := io.BytesIO(), masks=MASKS)
    files = as_images("a/png", MASKS) | {
        f"b/webp/{n}.webp": encode(mask, "WEBP", lossless=True) for n, mask in enumerate(MASKS)
    }
    files |= {
        "b/w1.npz": npz.getvalue(),
        "c/w2.gif": pages("GIF"),
        "c/w3.tif": pages("TIFF"),
        "d/w4.mkv": video(),
    }
    files |= {"d/nm/090/0_pose.pkl": POSES, "d/nm/090/1_sil.pkl": pickle.dumps(MASKS)}
    files |= {"e/poses.pkl": POSES, "e/w5.pkl": pickle.dumps(MASKS), "poses.pkl": POSES}
    source = packed(tmp_path, files, form)
    prepare(source, tmp_path / "store", subject_level=1)
    store = Store(tmp_path / "store")
    paths = ["a/png", "b/w1", "b/webp", "c/w2", "c/w3", "d/nm/090", "d/w4", "e"]
    assert [label.path for label in store.labels] == paths
    expected = read_sequence(write_files(tmp_path / "clean", as_images("w", MASKS)) / "w").frames
    assert all(np.array_equal(sequence.frames, expected) for sequence in store.read(range(8)))
    dropped = (tmp_path / "store/dropped.csv").read_text()
    assert all(f",{name}" in dropped for name in ("d/nm/090/0_pose.pkl", "e/poses.pkl", "poses.pkl"))
    with pytest.warns(UserWarning, match="e/poses.pkl"):
        embeddings, skipped = load(tiny_run).embed_labelled(source, subject_level=1)
    assert ([x[:3] for x in embeddings.labels], skipped) == ([x[:3] for x in store.labels], [])


@pytest.mark.parametrize("form", ["folder", "a.zip"])
def test_unknown_kinds_are_counted_by_their_suffix(tmp_path, tiny_run, capsys, form):
    files = (
        own_files("ab")
        | {f"c/walk/{n}.HEIC": b"1" for n in range(3)}
        | {"a/walk 0/1.xyz": b"1", "README.txt": b"1", "a/walk 1.mp4": b"footage"}
    )
    source = packed(tmp_path, files, form)
    prepare(source, tmp_path / "store")
    output = capsys.readouterr().out
    assert (
        "3 files (.heic, not read as masks): c/walk/*.heic" in output and "Nothing was left out" not in output
    )
    assert (
        "(.xyz, not read as masks): a/walk 0/1.xyz" in output
        and "(.txt, not read as masks): README.txt" in output
    )
    assert "the folder beside it is read instead): a/walk 1.mp4" in output
    with pytest.warns(UserWarning):
        (skipped,) = load(tiny_run).embed_labelled(source)[1]
    assert "c/walk/*.heic (3 files)" in skipped


def test_files_that_differ_only_in_their_suffix_are_separate_walks_of_one_person(tmp_path):
    files = {
        f"{stem}.{kind}": pages(kind.upper()) + stem.encode()
        for stem in ("a", "b/w")
        for kind in ("gif", "tiff")
    }
    with open_dataset(write_files(tmp_path, files)) as dataset:
        assert [x.key for x in dataset.labels] == ["a-a.gif", "a-a.tiff", "b-w.gif", "b-w.tiff"]


def test_two_pickles_of_silhouettes_are_a_named_tie(tmp_path):
    write_files(tmp_path, {f"001/nm-01/090/{name}.pkl": pickle.dumps(MASKS) for name in ("left", "right")})
    with pytest.raises(InputError, match=r"left\.pkl.*right\.pkl"), open_dataset(tmp_path) as dataset:
        dataset.read([0])


def test_gait3d_s_body_models_are_no_walks(tmp_path):
    write_files(tmp_path, gait3d_files([0]) | {"3D_SMPLs/0000/camid0_videoid2/seq0/f1.npz": b"1"})
    paths, drops = opened(tmp_path)
    assert len(paths) == 3 and drops["3D_SMPLs/0000/camid0_videoid2/seq0/f1.npz"].is_spare


def test_loops_of_links_are_named_and_skipped(tmp_path):
    source = write_files(tmp_path / "source", own_files("ab"))
    write_files(tmp_path / "beside", own_files("z"))
    targets = {"self": "self", "a/p": "q", "a/q": "p", "a/up": "..", "b/out": "../..", "gone": "nowhere"}
    for name, target in targets.items():
        (source / name).symlink_to(target)
    (source / ".hidden").mkdir()
    paths, drops = opened(source)
    assert paths == ["a/walk 0", "a/walk 1", "b/walk 0", "b/walk 1"] and drops.keys() == {*targets, ".hidden"}
    assert (drops["self"].reason, drops["gone"].reason) == ("a loop of links", "a link that leads nowhere")


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_files_that_are_linked_under_a_second_name_are_used_once(tmp_path, link):
    write_files(tmp_path, own_files("bc"))
    shutil.copytree(tmp_path / "b", tmp_path / "z", copy_function=link)
    paths, drops = opened(tmp_path)
    assert {path[0] for path in paths} == {"b", "c"} and drops["z/walk 1"].reason == "a link to b/walk 1"


@pytest.mark.parametrize("kind", ["zip", "tar"])
@pytest.mark.parametrize("wrapper", ["", "people"])
def test_hidden_folders_in_an_archive_are_named(tmp_path, kind, wrapper):
    hidden = {".old/c/1.png": b"", ".old/c/2.png": b"", "b/.spare/1.png": b"", "b/.DS_Store": b""}
    write_files(tmp_path / "source" / wrapper, own_files("ab") | hidden)
    paths, drops = opened(Path(shutil.make_archive(tmp_path / "packed", kind, tmp_path / "source")))
    assert len(paths) == 4
    assert {path: drop.reason for path, drop in drops.items()} == {".old": "hidden", "b/.spare": "hidden"}


def test_copies_are_left_out_and_named(tmp_path, capsys):
    write_files(tmp_path, own_files("ab") | as_images("c/near", [*raw_walk(0, 0)[:-1], raw_walk(5)[0]]))
    opened(tmp_path)
    assert "copy" not in capsys.readouterr().out
    shutil.copytree(tmp_path / "a/walk 0", tmp_path / "c/again")
    opened(tmp_path)
    assert "(an identical copy): c/again = a/walk 0" in capsys.readouterr().out


def test_own_data_is_cleaned_unless_declined_and_a_public_layout_never(tmp_path, capsys):
    dirty = MASKS.copy()
    dirty[:, 0, 0] = 255
    walk = write_files(tmp_path, as_images("dirty", dirty)) / "dirty"
    plain, cleaned = (read_sequence(walk, clean=clean).frames for clean in (False, True))
    assert not np.array_equal(plain, cleaned)
    for name, view, clean, expected in [
        ("a", "090", True, plain),
        ("b", "045", True, cleaned),
        ("c", "045", False, plain),
    ]:
        write_files(
            tmp_path / name, as_images(f"001/nm-01/{view}", dirty) | as_images(f"002/nm-01/{view}", MASKS)
        )
        prepare(tmp_path / name, tmp_path / f"{name}.store", clean=clean, subject_level=1)
        np.testing.assert_array_equal(Store(tmp_path / f"{name}.store").read([0])[0].frames, expected)
        assert ("from 6 frames of 1 sequences" in capsys.readouterr().out) == (expected is cleaned)
