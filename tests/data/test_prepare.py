import json
import os
import signal

import numpy as np
import pytest

from gaitformer.data import preparation as journal
from gaitformer.data.preparation import prepare
from gaitformer.data.source import Source
from gaitformer.data.store import Store
from gaitformer.errors import InputError
from gaitformer.runtime.outputs import lock_folder
from tests.datasets import as_images, contents, encode, own_files, raw_walk, write_files
from tests.processes import ROOT, start_python

FILES = own_files(["ann", "bo", "=cy", "di"])


@pytest.fixture
def source(tmp_path):
    return write_files(tmp_path / "source", FILES)


def run(source, name="store", **split):
    prepare(source, source.parent / name, **split)
    return source.parent / name


def test_the_summary_and_the_list_of_what_was_dropped(source, capsys):
    blank = encode(0 * raw_walk(0)[0])
    damage = {
        "=cy/walk 0/0002.png": b"",
        "bo/walk 1/0003.png": blank,
        "di/walk 2/1.png": blank,
        "di/x.pkl": b"\x80",
    }
    before = contents(write_files(source, damage))
    store = Store(run(source))
    output = capsys.readouterr().out
    assert "Found own data as arrays and images: 4 subjects (=cy, ann, ..., di), 10 sequences." in output
    assert "4 subjects, 8 sequences, 46 frames.\n  3 training and 1 test subjects" in output
    assert (
        "1 file (empty): =cy/walk 0/0002.png" in output
        and "2 frames (blank): bo/walk 1/0003.png, ..." in output
    )
    assert "2 sequences (no usable frame): di/walk 2, di/x" in output
    dropped = (source.parent / "store/dropped.csv").read_text(encoding="utf-8-sig").splitlines()
    assert len(dropped) == 7 and "file,empty,'=cy/walk 0/0002.png" in dropped
    assert store.read([0])[0].frame_numbers.tolist() == [0, 2, 3, 4, 5]
    assert contents(source) == before and {path.name for path in source.parent.iterdir()} == {
        "source",
        "store",
    }


KILLED = """
import os, signal, sys
from gaitformer.cli.main import main
from gaitformer.data import preparation as journal

journal._COMMIT_SECONDS, left, sync = -1, [int(sys.argv[1])], os.fsync

def dying(descriptor):
    left[0] -= 1
    os.kill(os.getpid(), signal.SIGKILL) if left[0] == 0 else sync(descriptor)

os.fsync = dying
main(sys.argv[2:])
"""


@pytest.mark.parametrize("syncs", [1, 13, 15, 33], ids=["at once", "frames only", "halfway", "the manifest"])
def test_a_killed_run_leaves_no_store_and_resumes_to_the_same_bytes(source, syncs, capsys):
    dest = source.parent / "killed"
    assert start_python("-c", KILLED, syncs, "prepare", source, dest).wait() == -signal.SIGKILL
    with pytest.raises(InputError, match="unfinished store"):
        Store(dest)
    with (dest / "prepare.journal").open("ab") as file:
        file.write(b'["cut sh')
    assert contents(run(source, "killed")) == contents(run(source))
    done = {13: 3, 15: 4, 33: 8}.get(syncs)
    assert done is None or f"Resuming after {done} sequences" in capsys.readouterr().out


def test_resuming_notices_a_changed_source(source, monkeypatch, capsys):
    monkeypatch.setattr(journal, "_COMMIT_SECONDS", -1)
    write_files(source, {"di/walk 1/0001.png": encode(np.zeros((5000, 8), np.uint8))})
    with pytest.raises(InputError, match=r"di/walk 1/0001\.png: larger than the limit"):
        run(source, "stopped")
    write_files(source, as_images("di/walk 1", raw_walk(8)) | as_images("bo/walk 0", raw_walk(9)))
    assert contents(run(source, "stopped")) == contents(run(source))
    assert "Resuming after 4 sequences" in capsys.readouterr().out


def test_a_finished_store_is_never_rewritten(source, monkeypatch, capsys):
    before = contents(run(source))
    monkeypatch.setattr(Source, "read_one", lambda *_: pytest.fail("read again"))
    run(source)
    assert "already holds this source" in capsys.readouterr().out
    with pytest.raises(InputError, match="another partition"):
        run(source, seed=5)
    (source / "ann/walk 0/0001.png").unlink()
    with pytest.raises(InputError, match="another source"):
        run(source)
    assert contents(source.parent / "store") == before


def test_a_bad_destination_or_source_changes_nothing(source, tmp_path):
    write_files(tmp_path, {"mine/frames.u8": b"mine", "file": b""})
    (tmp_path / "busy").mkdir()
    before = contents(tmp_path)
    for name, message in [
        ("source/store", "within the source"),
        ("mine", "not an empty folder"),
        ("file", "not an empty"),
    ]:
        with pytest.raises(InputError, match=message):
            run(source, name)
    with lock_folder(tmp_path / "busy"), pytest.raises(InputError, match="another job"):
        run(source, "busy")
    with pytest.raises(InputError, match="does not exist"):
        run(tmp_path / "missing")
    assert contents(tmp_path) == before and not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("frames.u8", lambda content: content[:-1], "frames.u8 has 196,607 bytes, not 196,608"),
        ("index.json", lambda content: content[:-9], "damaged store"),
        ("index.json", lambda content: content.replace(b"[6, ", b"[7, "), "does not fit"),
        (
            "store.json",
            lambda content: content.replace(b'version": 1', b'version": 2'),
            "has format 2.*upgrade",
        ),
    ],
)
def test_a_damaged_or_newer_store_is_named(source, name, change, message):
    path = run(source) / name
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        Store(path.parent)


def test_a_store_stays_on_disk_and_cannot_be_written_through(source):
    folder = run(source)
    (sequence,) = Store(folder).read([0])
    assert not sequence.frames.flags.writeable
    with (folder / "frames.u8").open("r+b") as file:
        os.pwrite(file.fileno(), b"\x07", 0)
    assert sequence.frames[0, 0, 0] == 7


def test_a_store_of_format_1_opens():
    store = Store(ROOT / "tests/fixtures/store-1")
    expected = json.loads((ROOT / "tests/fixtures/store-1.json").read_bytes())
    found = [[list(s.label), s.frame_numbers.tolist(), int(s.frames.sum())] for s in store.read([0, 1, 2, 3])]
    assert found == expected and (store.dataset.name, store.partition.test) == ("custom", {"bo"})
