"""No command loses a file or its own work, whatever is at its output's path or happens to its terminal."""

import io
import json
import os
import re
import stat
import sys

import numpy as np
import pytest

from gaitformer import load
from gaitformer.errors import InputError
from tests import datasets
from tests.datasets import contents, encode, walk, write_files, zip_bytes
from tests.helpers import SHRINK, gaitformer
from tests.processes import run_python, start_python


def npz_bytes(**arrays):
    np.savez(content := io.BytesIO(), **arrays)
    return content.getvalue()


@pytest.fixture
def run(tiny_run, tmp_path, monkeypatch):
    """A command, in a folder with `people` and `grew.npz`."""
    write_files(tmp_path / "people", datasets.own_files(["ann", "bo"]))
    rows = [(f"{s:05d}", f"0{take}", f"g{take}") for s in range(1, 12) for take in (1, 2)] + [
        ("probe", "03", "p")
    ]
    labels = dict(zip(("subjects", "conditions", "views"), zip(*rows, strict=True), strict=True))
    np.savez(tmp_path / "grew.npz", embeddings=np.arange(23.0)[:, None], **labels)
    monkeypatch.chdir(tmp_path)
    return lambda line: gaitformer(*(tiny_run if word == "RUN" else word for word in line.split()))


WRITERS = [
    ("embed RUN people --out", "x.npz", npz_bytes(masks=walk(1))),
    ("eval RUN --data people --embeddings", "x.npz", npz_bytes(embeddings=np.ones((1, 2)), subjects=["a"])),
    ("eval RUN --data people --json", "x.json", b'{"TRAIN_SET": [], "TEST_SET": []}'),
    ("eval RUN --data people --csv", "x.csv", b"train,test\n1,2\n"),
    ("score grew.npz --protocol grew --submission", "x.zip", zip_bytes({"001/1.png": b""})),
    ("identify RUN people --gallery people --json", "x.json", b'{"format_version": 1, "protocol": "custom"}'),
    ("complexity demo --no-speed --json", "x.json", b"[1]"),
    ("plot afpe RUN --out", "x.png", encode(walk(1)[0])),
    ("plot afpe RUN --out", "x.pdf", b"%PDF-1.5\n/Creator (GaitFormer plot)"),
    ("plot afpe RUN --out", "x.svg", b"<?xml version='1.0'?><svg/>"),
]


@pytest.mark.parametrize(("command", "name", "other"), WRITERS, ids=[f"{x[0]} {x[1]}" for x in WRITERS])
def test_a_writer_replaces_only_its_own_kind_and_keeps_the_mode(run, tmp_path, capsys, command, name, other):
    (path := tmp_path / name).write_bytes(other)
    assert run(f"{command} {name}") == 1 and path.read_bytes() == other
    assert "not overwritten" in capsys.readouterr().err
    path.unlink()
    assert run(f"{command} {name}") == 0
    path.chmod(0o600)
    first = path.stat()
    assert run(f"{command} {name}") == 0
    assert path.stat().st_ino != first.st_ino and stat.S_IMODE(path.stat().st_mode) == 0o600


def test_export_spares_another_model_in_python_too(run, tiny_run, tmp_path):
    import onnx

    other = onnx.helper.make_model(onnx.helper.make_graph([], "mine", [], [])).SerializeToString()
    for content in (other, b"\xff no model"):
        (tmp_path / "x.onnx").write_bytes(content)
        with pytest.raises(InputError, match="not overwritten"):
            load(tiny_run).export("x.onnx")
        assert run("export RUN x.onnx") == 1 and (tmp_path / "x.onnx").read_bytes() == content


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_not_replaced_under_any_of_its_names(run, tmp_path, capsys, link):
    assert run("embed RUN people --out gallery.npz") == 0
    link("gallery.npz", "alias.npz")
    before = contents(tmp_path)
    assert run("embed RUN people gallery.npz --out alias.npz") == 1
    assert "is one of the inputs" in capsys.readouterr().err
    assert run("eval RUN --data people --json new/x --csv new/../new/x") == 1
    assert contents(tmp_path) == before and not (tmp_path / "new").exists()


def test_a_gallery_may_be_kept_beside_its_people(run):
    assert [run("embed RUN people --out people/gallery.npz") for _ in range(2)] == [0, 0]
    assert np.load("people/gallery.npz")["subjects"].tolist() == ["ann", "ann", "bo", "bo"]


def test_training_spares_a_partition_file_in_its_folder(run, tmp_path, capsys):
    write_files(tmp_path / "people", datasets.own_files(["ann", "bo", "cy"]))
    (tmp_path / "partition.json").write_text(
        '{"TRAIN_SET": ["ann", "bo"], "TEST_SET": ["cy"], "note": "mine"}'
    )
    before = contents(tmp_path)
    places = ["--data", "people", "--partition", "partition.json", "--out", "."]
    assert gaitformer("train", "--config", "casiab", *places, *SHRINK) == 1
    assert "not overwritten" in capsys.readouterr().err and contents(tmp_path) == before


def test_a_closed_pipe_loses_no_result(run, tiny_run, tmp_path):
    process = start_python("-m", "gaitformer", "eval", tiny_run, "--data", "people", "--json", "r.json")
    process.stdout.close()
    with process.stderr:
        assert (process.stderr.read(), process.wait()) == ("", 0)
    assert json.loads((tmp_path / "r.json").read_text())["probes"] == 4


def test_a_lost_terminal_loses_no_result_and_the_status_says_so(run, tmp_path, monkeypatch, capsys):
    class HungUp(io.StringIO):
        def write(self, _):
            raise OSError(5, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", HungUp())
        assert run("identify RUN people/ann --gallery people --json a.json") == 1
    assert len(json.loads((tmp_path / "a.json").read_text())["probes"]) == 2
    assert "standard output was lost" in capsys.readouterr().err


def test_control_codes_in_names_are_shown_as_text(run, tmp_path, capsys):
    name = "\x1b]0;x\x07\x9b2J"
    write_files(tmp_path / "people", {f"{name}/w/1.png": encode(walk(1)[0]), f"{name}/{name}/x.{name}": b"1"})
    for line in (
        "prepare people store",
        "eval RUN --data people",
        "embed RUN people --out e.npz",
        "identify RUN people --gallery people",
        f"eval RUN --data people/{name}",
        f"eval RUN --data people --{name}",
    ):
        run(line)
        printed = "".join(capsys.readouterr())
        assert r"\x1b]0;x\x07\x9b2J" in printed and not re.search("[\x1b\x07\x9b]", printed), line


MISTAKES = """
import sys
from gaitformer.cli.main import main

for line in sys.argv[2:]:
    try:
        status = main([sys.argv[1] if word == "RUN" else word for word in line.split()])
    except SystemExit as stop:
        status = stop.code
    assert status in (1, 2) and "torch" not in sys.modules, line
"""


def test_a_mistyped_option_or_path_fails_before_the_slow_import_of_torch(run, tiny_run):
    train = "train --config casiab --data people --out new"
    lines = [
        "prepare missing store",
        "prepare people store --partition missing",
        *(
            f"{train} {x}"
            for x in ("--data missing", "--init missing", "--out RUN", "--stpes 2", "--device gpu")
        ),
        f"{train} --split.partition missing",
        "train --data people --out missing --resume",
        "eval missing --data people",
        *(
            f"eval RUN --data people {x}"
            for x in ("--data missing", "--subjects a", "--json people", "--fuse")
        ),
        "score missing --protocol custom",
        "embed missing people --out e.npz",
        "embed RUN missing --out e.npz",
        "identify RUN missing --gallery people",
        *(
            f"identify RUN people --gallery {x}"
            for x in ("missing", "people --calibration missing", "people --far 1")
        ),
        "enroll RUN missing --gallery g.npz",
        "inspect missing --out x.html",
        "compare missing",
        "segment missing.mp4 --out new",
        "export missing x.onnx",
        "ablate blocks --config casiab --data missing --out new",
        "complexity missing",
        *(f"plot {x}" for x in ("afpe missing", "similarity RUN missing", "tsne missing", "views missing")),
        "demo --out RUN",
    ]
    assert len(run_python("-c", MISTAKES, tiny_run, *lines).stderr.splitlines()) == len(lines)
