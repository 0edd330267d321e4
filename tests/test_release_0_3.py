"""What release 0.3.0 wrote: a store of four synthetic people, an ablation with one run, and its results."""

import json
import shutil

import numpy as np
import pytest
import torch

from gaitformer import load
from gaitformer.evaluation.embeddings_file import read_embeddings
from tests.helpers import gaitformer, run_cells_here
from tests.processes import ROOT

RUN = "ablation/full/seed-0"


@pytest.fixture(autouse=True)
def kept(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/release-0.3", tmp_path / "kept"))


def read(path):
    with open(path) as file:  # noqa: PTH123
        return json.load(file)


def test_its_store_run_and_embeddings_open_whole():
    old = read_embeddings(ROOT / "tests/fixtures/release-0.3/embeddings.npz")
    new, skipped = load(RUN).embed_labelled("store")
    assert ([x[:3] for x in new.labels], new.weights, skipped) == (
        [x[:3] for x in old.labels],
        old.weights,
        [],
    )
    torch.testing.assert_close(new.values, old.values)
    assert (old.trained_on, new.trained_on) == (None, read(f"{RUN}/partition.json")["TRAIN_SET"])
    with pytest.warns(UserWarning, match="also in the gallery"):
        found = load(RUN).identify("store", "embeddings.npz", calibration=f"{RUN}/eval.json", far=10)
    assert [answer.match for answer in found.answers] == [label.subject for label in old.labels]


def test_its_scores_are_those_with_the_same_view_and_its_files_can_be_replaced():
    before = read(f"{RUN}/eval.json")
    outputs = ["--json", "score.json", "--csv", "score.csv", "--embeddings", "embeddings.npz"]
    assert gaitformer("eval", RUN, "--data", "store", *outputs) == 0
    assert read("score.json")["mAP_with_same_view"] == pytest.approx(before["mAP"])
    assert sorted(set(np.load("embeddings.npz")["subjects"])) == read(f"{RUN}/partition.json")["TEST_SET"]


def test_its_embeddings_cannot_calibrate_on_training_subjects(capsys):
    identify = ["identify", RUN, "store", "--gallery", "embeddings.npz", "--calibration", "score.json"]
    assert gaitformer(*identify) == 1 and "may include people that this run" in capsys.readouterr().err
    score = ["score", "embeddings.npz", "--protocol", "custom", "--json", "score.json"]
    assert gaitformer(*score) == 0 and read("score.json")["training_subjects"] == "not recorded"
    assert gaitformer(*identify) == 1 and "includes people that this run" in capsys.readouterr().err
    assert gaitformer(*score, "--partition", f"{RUN}/partition.json") == 0 == gaitformer(*identify)


def test_its_run_resumes_and_its_weights_embed_without_their_partition(tmp_path):
    assert gaitformer("train", "--data", "store", "--out", RUN, "--resume", "--steps", 3) == 0
    bare = shutil.copytree(ROOT / "tests/fixtures/release-0.3" / RUN, tmp_path / "bare")
    (bare / "partition.json").unlink()
    assert load(bare).embed_labelled("store", subject_level=1)[0].trained_on is None
    assert len(load(RUN).embed_labelled("store", subject_level=1)[0].trained_on) == 2


def test_its_ablation_is_scored_again_across_views_but_not_trained_again(monkeypatch):
    monkeypatch.setattr("gaitformer.training.ablation.run_cells", run_cells_here)
    weights = load(RUN).weights
    places = ["--config", "tiny.yaml", "--data", "store", "--out", "ablation"]
    assert gaitformer("ablate", "grid.yaml", *places, "--seeds", 0) == 0
    scores = read(f"{RUN}/eval.json")
    assert "rank1_with_same_view" in scores and scores["weights"] == weights
    assert read("ablation/results.json")["rank1"]["full"]["rank-1"]["mean"] == scores["rank1"]
