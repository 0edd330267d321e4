"""Each dataset from its layout to its scores, on synthetic walkers."""

import csv
import json
import unicodedata
import zipfile

import numpy as np

from gaitformer import read_sequence
from gaitformer.runs.run import load_run
from tests import datasets
from tests.datasets import merge, write_files
from tests.helpers import SHRINK, gaitformer
from tests.processes import run_python


def train(tmp_path, data, preset="casiab", *options):
    assert (
        gaitformer("train", "--config", preset, "--data", data, "--out", tmp_path / "run", *SHRINK, *options)
        == 0
    )
    return tmp_path / "run"


def evaluate(run, data, *options):
    assert gaitformer("eval", run, "--data", data, "--json", run.parent / "eval.json", *options) == 0
    return json.loads((run.parent / "eval.json").read_text())


def prepared(tmp_path, files, *options):
    assert gaitformer("prepare", write_files(tmp_path / "source", files), tmp_path / "store", *options) == 0
    return tmp_path / "store"


def test_png_tree_pickle_tree_zip_and_store_give_the_same_embeddings(tmp_path):
    files = datasets.casia_b_files([1, 2, 75, 76])
    store, images = prepared(tmp_path, files), tmp_path / "source"
    folders = {name.rpartition("/")[0] for name in files}
    pickles = merge(datasets.as_pickle(folder, read_sequence(images / folder).frames) for folder in folders)
    write_files(tmp_path, {"b.zip": datasets.zip_bytes(files)} | {f"pkl/{n}": x for n, x in pickles.items()})
    run, saved = train(tmp_path, tmp_path / "b.zip"), []
    for data in (images, tmp_path / "pkl", tmp_path / "b.zip", store):
        report = evaluate(run, data, "--embeddings", tmp_path / "e.npz")
        saved.append(dict(np.load(tmp_path / "e.npz")))
    assert saved[0]["embeddings"].shape == (8, 3, 8) and saved[0]["paths"][0] == "075/nm-01/054"
    for other in saved[1:]:
        np.testing.assert_equal(other, saved[0])
    assert (
        gaitformer("score", tmp_path / "e.npz", "--protocol", "casia-b", "--json", tmp_path / "s.json") == 0
    )
    scored = json.loads((tmp_path / "s.json").read_text())
    assert (scored["cells"], scored["sampling"]) == (report["cells"], "3 samples of every 210 frames")


def test_ou_mvlp(tmp_path, capsys):
    files = datasets.ou_mvlp_files([1, 2, 3, 4, 5, 10307])
    store = prepared(tmp_path, {name: x for name, x in files.items() if "090-01/00004" not in name})
    run = train(tmp_path, store, "oumvlp")
    report = evaluate(run, store, "--all-frames", "--csv", tmp_path / "r.csv")
    assert load_run(run).config.model.classes == 3
    assert (report["protocol"], report["sampling"], report["subjects"]) == ("ou-mvlp", "all frames", 3)
    assert report["searches"] == {"NM": {"total": 6, "invalid": 1}}
    assert "Without them:\nProbe   030   090  Mean" in capsys.readouterr().out
    *_, mean = csv.DictReader((tmp_path / "r.csv").read_text(encoding="utf-8-sig").splitlines())
    assert (mean["view"], mean["protocol"], mean["sampling"], mean["invalid"]) == (
        "mean",
        "ou-mvlp",
        "all frames",
        "1",
    )
    assert float(mean["rank1_without_invalid"]) == report["rank1_without_invalid"]["NM"]


def test_grew(tmp_path):
    store = prepared(tmp_path, datasets.grew_files())
    run = train(tmp_path, store, "grew")
    report = evaluate(run, store, "--submission", tmp_path / "s.zip")
    assert load_run(run).config.model.classes == 4
    assert (report["probes"], report["gallery"], report["distractors"], report["sequences"]) == (
        10,
        10,
        2,
        25,
    )
    rows = [
        line.split(",")
        for line in zipfile.ZipFile(tmp_path / "s.zip").read("submission.csv").decode().split()
    ]
    assert [(row[0], row[1], row[-1]) for row in rows[1:]] == [(f"p{s}", s, s) for s in "123"]
    assert evaluate(run, store, "--no-distractors")["sequences"] == 20


def test_gait3d(tmp_path, capsys):
    store = prepared(tmp_path, datasets.gait3d_files(range(4)))
    assert gaitformer("train", "--config", "casiab", "--data", store, "--out", tmp_path / "run") == 1
    assert "--partition" in capsys.readouterr().err
    probes = ["0002-camid0_videoid2-seq0", "0003-camid1_videoid2-seq0"]
    split = tmp_path / "Gait3D.json"
    split.write_text(
        json.dumps({"TRAIN_SET": ["0000", "0001"], "TEST_SET": ["0002", "0003"], "PROBE_SET": probes})
    )
    run = train(tmp_path, store, "casiab", "--partition", split)
    split.unlink()
    report = evaluate(run.rename(tmp_path / "moved"), store)
    assert (report["protocol"], report["probes"], report["gallery"], report["rank5"]) == ("gait3d", 2, 4, 100)


def test_own_data_with_a_spreadsheet_s_partition(tmp_path, capsys):
    names = ["Ann Lee", "李明", unicodedata.normalize("NFD", "Zoë"), "=Bo"]
    (tmp_path / "split.csv").write_text(
        "Train;Test\r\nAnn\xa0Lee;Zoë\r\n李明;=Bo\r\nTypo;\r\n", encoding="utf-8-sig"
    )
    store = prepared(tmp_path, datasets.own_files(names), "--partition", tmp_path / "split.csv")
    report = evaluate(train(tmp_path, store), store, "--embeddings", tmp_path / "e.npz")
    assert (report["protocol"], report["probes"]) == ("custom", 4) and 0 < report["mINP"] <= 100
    assert set(np.load(tmp_path / "e.npz")["subjects"]) == {"Zoë", "=Bo"}
    assert (
        "only 2 of the 3 training subjects: 4 sequences, 24 frames.\n  Not in the data: 'Typo'"
        in capsys.readouterr().out
    )
    again = ["prepare", tmp_path / "source", tmp_path / "again"]
    assert "\\u674e" in run_python("-m", "gaitformer", *again, PYTHONIOENCODING="cp1252").stdout


def test_evaluation_keeps_to_the_run_s_split_and_refuses_its_training_subjects(tmp_path, capsys):
    source = write_files(tmp_path / "source", datasets.own_files("abcdef"))
    run = train(tmp_path, source, "casiab", "--split.test_share", 0.5, "--split.seed", 3)
    partition = json.loads((run / "partition.json").read_text())
    write_files(source, datasets.own_files("abcdefgh"))  # more people would shift a share drawn anew
    evaluate(run, source, "--embeddings", tmp_path / "e.npz")
    assert sorted(set(np.load(tmp_path / "e.npz")["subjects"])) == partition["TEST_SET"]

    (tmp_path / "leak.json").write_text(json.dumps({"TRAIN_SET": [], "TEST_SET": partition["TRAIN_SET"]}))
    assert gaitformer("eval", run, "--data", source, "--partition", tmp_path / "leak.json") == 1
    assert "is among both the run's training subjects" in capsys.readouterr().err
    assert evaluate(run, source, "--partition", tmp_path / "leak.json", "--other-people")["subjects"] == 3
    assert evaluate(run, write_files(tmp_path / "new", datasets.own_files("xyz")))["subjects"] == 3
    assert (
        evaluate(run, write_files(tmp_path / "casia", datasets.casia_b_files([75, 76])))["protocol"]
        == "casia-b"
    )
