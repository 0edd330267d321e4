"""Finding and labelling sequences, in folders and in archives."""

import io
import pickle
import tarfile
import unicodedata

import numpy as np
import pytest

from gaitformer.data import source
from gaitformer.data.labels import Naming
from gaitformer.data.source import open_dataset
from gaitformer.errors import InputError
from tests.datasets import as_pickle, casia_b_files, contents, encode, tar_bytes, walk, write_files, zip_bytes

FRAME = encode(walk(1)[0])


def tree(*folders):
    return {
        name if name.endswith((".pkl", ".npy", ".7z")) else f"{name}/1.png": FRAME + name.encode()
        for name in folders
    }


def labels(path, name="auto", level=None):
    with open_dataset(path, Naming(name, level)) as dataset:
        return dataset.dataset.name, [label[:3] for label in dataset.labels]


@pytest.mark.parametrize(
    ("folders", "dataset", "expected"),
    [
        (
            ["001/NM-01/090", "002/002/bg-02/000"],
            "casia-b",
            [("001", "nm-01", "090"), ("002", "bg-02", "000")],
        ),
        (["a/b/001/cl-01/018/018.pkl"], "casia-b", [("001", "cl-01", "018")]),
        (
            ["Silhouette_015-01/00002", "x/Silhouette_270-00/10307"],
            "ou-mvlp",
            [("00002", "01", "015"), ("10307", "00", "270")],
        ),
        (["00002/01/015/015.pkl"], "ou-mvlp", [("00002", "01", "015")]),
        (
            [
                "distractor/dd",
                "test/gallery/00001/b",
                "test/gallery/00001/a",
                "test/probe/pp",
                "train/00001/tt",
            ],
            "grew",
            [
                ("distractor", "04", "dd"),
                ("00001", "01", "a"),
                ("00001", "02", "b"),
                ("probe", "03", "pp"),
                ("00001train", "00", "tt"),
            ],
        ),
        (
            ["00001/02/b/b.pkl", "00001train/00/tt/tt.pkl", "probe/03/pp/pp.pkl"],
            "grew",
            [("00001", "02", "b"), ("00001train", "00", "tt"), ("probe", "03", "pp")],
        ),
        (["2D_Silhouettes/0000/camid0_videoid2/seq0"], "gait3d", [("0000", "camid0_videoid2", "seq0")]),
        (
            ["01/01", "Zoë O'Neil", "a/1.npy", "a/2.npy", "b/day 1/cam/take", "李/w/w.pkl"],
            "custom",
            [
                ("01", "01", ""),
                ("Zoë O'Neil", "", ""),
                ("a", "1", ""),
                ("a", "2", ""),
                ("b", "day 1-cam", "take"),
                ("李", "w", ""),
            ],
        ),
    ],
)
@pytest.mark.parametrize("packed", [False, True], ids=["folder", "zip"])
def test_each_layout_is_recognised_and_labelled(tmp_path, folders, dataset, expected, packed):
    files = tree(*folders)
    if packed:  # as macOS zips a folder
        files = {unicodedata.normalize("NFD", f"data/{name}"): content for name, content in files.items()}
        files = {"data.zip": zip_bytes(files | {"__MACOSX/data/x/._1.png": b"", "data/.DS_Store": b""})}
    source = write_files(tmp_path, files) / ("data.zip" if packed else "")
    assert labels(source, level=1 if dataset == "custom" else None) == (dataset, expected)


FILES = casia_b_files([1, 2])
BY_SUBJECT = {
    s: {name: content for name, content in FILES.items() if name.startswith(s)} for s in ("001", "002")
}
TARS = {f"{subject}.tar.gz": tar_bytes(files) for subject, files in BY_SUBJECT.items()}
ARCHIVES = {
    "download.zip": {
        "download.zip": zip_bytes({f"GaitDatasetB-silh/{name}": data for name, data in TARS.items()})
    },
    "half": {f"half/{name}": content for name, content in (TARS | BY_SUBJECT["001"]).items()},
    "plain.tar": {"plain.tar": tar_bytes({f"./{name}": content for name, content in FILES.items()}, "")},
    "windows.ZIP": {
        "windows.ZIP": zip_bytes({name.replace("/", "\\"): data for name, data in FILES.items()})
    },
    "zips.tar.xz": {
        "zips.tar.xz": tar_bytes(
            {f"{s}.zip": zip_bytes({n[4:]: x for n, x in own.items()}) for s, own in BY_SUBJECT.items()}, "xz"
        )
    },
    "escaping.tgz": {
        "escaping.tgz": tar_bytes({f"../../{name}": content for name, content in FILES.items()})
    },
}


def read_all(path, name="auto"):
    with open_dataset(path, Naming(name)) as dataset:
        return {s.label[:3]: s.frames for s in dataset.read(list(range(len(dataset.labels))))}


@pytest.mark.parametrize("name", ARCHIVES)
def test_archives_give_what_their_folder_does_and_nothing_is_unpacked(tmp_path, name):
    expected, path = (
        read_all(write_files(tmp_path / "folder", FILES)),
        write_files(tmp_path / "a/b", ARCHIVES[name]) / name,
    )
    before = contents(tmp_path)
    np.testing.assert_equal(read_all(path), expected)
    assert len(expected) == 8 and contents(tmp_path) == before


@pytest.mark.parametrize(("folder", "dataset"), [("train/00001/a", "grew"), ("001/nm-01/090", "casia-b")])
def test_an_archive_s_only_folder_is_kept_where_it_belongs_to_the_layout(tmp_path, folder, dataset):
    assert labels(write_files(tmp_path, {"a.zip": zip_bytes(tree(folder))}) / "a.zip")[0] == dataset


def test_links_to_subjects_are_followed_but_not_in_circles(tmp_path):
    write_files(tmp_path, tree("data/a/walk", "elsewhere/walk"))
    (tmp_path / "data/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/a/again").symlink_to(tmp_path / "data")
    assert labels(tmp_path / "data") == ("custom", [("a", "walk", ""), ("b", "walk", "")])


def with_link():
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        info = tarfile.TarInfo("a/w/1.png")
        info.type, info.linkname = tarfile.SYMTYPE, "../../outside.png"
        archive.addfile(info)
    return content.getvalue()


def locked():
    content = bytearray(zip_bytes(tree("a/w")))
    content[content.index(b"PK\x01\x02") + 8] |= 1
    return bytes(content)


TWO = tar_bytes(tree("a/w", "b/w"), "")


@pytest.mark.parametrize(
    ("files", "inner", "message"),
    [
        (
            tree("001/nm-01/090"),
            "001",
            "only a part of CASIA-B, and .* two people.*<subject>/<condition>/<view>.*found nm-01/090",
        ),
        (tree("001/nm-01/090"), "001/nm-01/090", "only a part of CASIA-B"),
        (
            tree("Silhouette_000-00/00001", "Silhouette_000-00/00002"),
            "Silhouette_000-00",
            "only a part of OU-MVLP",
        ),
        (
            tree("mine/alice/walk", "mine/bob/walk"),
            "",
            "--subject-level 1 if they are mine; --subject-level 2 if they are alice, bob",
        ),
        (tree("train/alice/walk", "test/bob/walk"), "", "--subject-level 1 if they are test, train"),
        (tree("Silhouette_000-00.7z"), "", "found Silhouette_000-00.7z; unpack it first"),
        ({"a/walk.xyz": b""}, "", "expected <subject>/.*; found a/walk.xyz"),
        ({}, "missing", "does not exist"),
        (tree("001/nm-01/090", "1/nm-01/090"), "", "same subject number"),
        (tree("001/nm-01/090", "001/001/nm-01/090"), "", "are the same sequence"),
        ({"a.zip": zip_bytes(FILES)[:-99]}, "a.zip", "a.zip: the archive is truncated or corrupt"),
        ({"a.tgz": tar_bytes(FILES)[:-99]}, "a.tgz", "truncated or corrupt"),
        ({"a.tar": TWO[: TWO.index(b"b/w/1.png")]}, "a.tar", "truncated or corrupt"),
        ({"a.zip": locked()}, "a.zip", "protected by a password"),
        ({"a.tar": with_link()}, "a.tar", "a/w/1.png is a link"),
        (
            {"a.zip": zip_bytes({"b.zip": zip_bytes({"c.zip": zip_bytes({"d.zip": b""})})})},
            "a.zip",
            "nested deeper",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_source_is_named(tmp_path, files, inner, message):
    with pytest.raises(InputError, match=message):
        labels(write_files(tmp_path, files) / inner)


def test_a_named_dataset_must_fit_unless_it_is_custom(tmp_path):
    write_files(tmp_path, tree("001/nm-01/090"))
    assert labels(tmp_path, "custom", 1) == ("custom", [("001", "nm-01", "090")])
    with pytest.raises(InputError, match="laid out as casia-b, not as gait3d"):
        labels(tmp_path, "gait3d")


def test_reading_a_source_says_what_it_left_out(tmp_path, capsys):
    files = as_pickle("001/nm-01/090", walk(1)) | as_pickle("001/nm-02/090", 0 * walk(1))
    files |= {
        "001/nm-03/090/090.pkl": pickle.dumps(np.asarray([])),
        "001/nm-01/090/._090.pkl": b"",
        "x/y/1.png": FRAME,
    }
    (write_files(tmp_path, files) / "001/nm-04/000").mkdir(parents=True)
    assert list(read_all(tmp_path, "casia-b")) == [("001", "nm-01", "090")]
    output = capsys.readouterr().out
    assert "2 sequences (no usable frame): 001/nm-02/090, 001/nm-03/090" in output
    assert "1 folder (empty): 001/nm-04/000" in output and "(not in the layout of CASIA-B): x/y" in output


def test_a_source_too_large_for_memory_points_to_prepare(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MAX_FRAMES_IN_MEMORY", 40)
    with pytest.raises(InputError, match="run `gaitformer prepare`"):
        read_all(write_files(tmp_path, FILES))


def test_a_named_dataset_that_no_walk_fits_is_an_error(tmp_path):
    with pytest.raises(InputError, match=r"expected .*; found ann/walk1/1.png"):
        labels(write_files(tmp_path, tree("ann/walk1", "bo/walk1")), "casia-b")
