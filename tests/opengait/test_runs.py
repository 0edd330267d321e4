"""An imported run samples and scores as OpenGait does, and never silently on its training subjects."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gaitformer import evaluate, load, train
from gaitformer.data.description import dataset_named
from gaitformer.errors import InputError
from gaitformer.evaluation.distances import part_distances
from gaitformer.masks.sequence import Label
from gaitformer.runs.run import weights_digest
from tests import datasets
from tests.helpers import gaitformer, relative_error
from tests.opengait.files import config_of, imported
from tests.opengait.networks import forward

PARTITION = "data_cfg.dataset_partition"
SHORT = {"steps": 1, "batch": {"subjects": 2, "sequences": 2, "frames": 3}}


@pytest.fixture(scope="module")
def casia_b(tmp_path_factory):
    return datasets.write_files(
        tmp_path_factory.mktemp("casia-b"), datasets.casia_b_files([1, 2, 75, 76, 77, 78])
    )


def write_partition(path, train, test, **more):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"TRAIN_SET": train.split(), "TEST_SET": test.split()} | more))
    return path


def test_an_embedding_takes_every_frame_up_to_the_limit(tmp_path):
    config = config_of("gaitpart", {"evaluator_cfg.sampler.frames_all_limit": 35})
    run, weights = imported(tmp_path, config)
    walk = datasets.walk(1, 0, "090", 40)
    expected, _ = forward(weights, torch.tensor(walk[:35]) / 255, config["model_cfg"])
    assert relative_error(load(run).embed(walk), expected.mT) < 1e-5


def test_the_cosine_metric_ranks_by_the_mean_cosine_of_the_parts(tmp_path, casia_b):
    plain, _ = imported(tmp_path / "euc", config_of("gaitbase"))
    run, _ = imported(tmp_path / "cos", config_of("gaitbase", {"evaluator_cfg.metric": "cos"}))
    for each in (plain, run):
        evaluate(each, casia_b, embeddings=each.folder / "test.npz")
    parts, joined = (torch.from_numpy(np.load(x.folder / "test.npz")["embeddings"]) for x in (plain, run))
    cosines = F.cosine_similarity(parts[:, None].double(), parts.double(), dim=3).mean(dim=2)
    assert relative_error(part_distances(joined, joined) ** 2 / 2, 1 - cosines) < 1e-4
    assert weights_digest(run.model) != weights_digest(plain.model)
    assert train(init=run, data=casia_b, out=tmp_path / "more", **SHORT).config.model.metric == "cosine"


def test_the_official_split_applies_without_opengait_s_own_file(tmp_path, casia_b):
    run, _ = imported(tmp_path, config_of("gaitset", {PARTITION: "./datasets/CASIA-B/CASIA-B.json"}))
    report = evaluate(run, casia_b)
    assert (report.subjects, report.training_subjects) == (4, "left out")
    with pytest.raises(InputError, match="subject 002 is among both"):
        evaluate(run, casia_b, subjects="002,075")


def test_grew_s_training_subjects_are_known_by_their_names(tmp_path):
    run, _ = imported(tmp_path, config_of("gaitset", {"data_cfg.dataset_name": "GREW"}))
    assert run.seen.among("grew", [Label(name, "", "") for name in ("00001", "00001train")]) == {"00001train"}


@pytest.mark.parametrize("name", ["OUMVLP", "CASIA-E", "SUSTech1K", "CCPG", "CCGR", "CCGR-MINI", "Gait3D"])
def test_opengait_s_names_of_data_sets_are_ours(tmp_path, name):
    changes = {"data_cfg.dataset_name": name, PARTITION: f"./datasets/{name}/{name}.json"}
    run, _ = imported(tmp_path, config_of("gaitset", changes))
    dataset = dataset_named(run.config.split.dataset)
    assert dataset.title.upper().replace("OU-", "OU") == name.upper()
    assert run.seen.is_unsure(dataset.name, []) == dataset.needs_partition


@pytest.mark.parametrize("given", [False, True])
def test_a_partition_file_says_who_was_seen_and_who_is_tested(tmp_path, casia_b, given):
    """OpenGait's paths start from its top folder. A file that is found counts, whatever its name."""
    path = write_partition(
        tmp_path / ("mine.json" if given else "datasets/CASIA-B.json"), "001 075", "002 076 077"
    )
    config = config_of("gaitset", {PARTITION: "./datasets/CASIA-B.json"})
    run, _ = imported(tmp_path / "configs/gaitset", config, partition=path if given else None)
    path.unlink()
    assert evaluate(run, casia_b).subjects == 3
    with pytest.raises(InputError, match="subject 075 is among both"):
        evaluate(run, casia_b, subjects="075-078")
    with pytest.raises(InputError, match="trained on 1 of this run's test subjects"):
        train(init=run, data=casia_b, out=tmp_path / "more", **SHORT)


@pytest.mark.parametrize(
    "changes",
    [
        {PARTITION: "lost.json"},
        {"model_cfg.SeparateBNNecks.class_num": 124},
        {"data_cfg.dataset_name": "Mine"},
    ],
)
def test_unknown_training_subjects_are_never_scored_silently(tmp_path, casia_b, capsys, changes):
    run, _ = imported(tmp_path, config_of("gaitbase", changes))
    assert "Training subjects: unknown" in capsys.readouterr().out
    with pytest.raises(InputError, match="may have seen the test subjects"):
        evaluate(run, casia_b)
    with pytest.raises(InputError, match="may have seen the test subjects"):
        train(init=run, data=casia_b, out=tmp_path / "more", **SHORT)
    report = evaluate(run, casia_b, partition=write_partition(tmp_path / "found.json", "001", "075 076"))
    assert (report.subjects, report.training_subjects) == (2, "not recorded")
    assert load(run).embed_labelled(casia_b / "075", subject_level=0)[0].trained_on is None


def test_gait3d_needs_its_file_only_for_scores_on_gait3d(tmp_path, casia_b):
    data = datasets.write_files(tmp_path / "gait3d", datasets.gait3d_files(range(2, 4)))
    own = datasets.write_files(tmp_path / "own", datasets.own_files("abcdefgh"))
    changes = {"data_cfg.dataset_name": "Gait3D", PARTITION: "./datasets/Gait3D/Gait3D.json"}
    run, _ = imported(tmp_path, config_of("gaitbase", changes))
    with pytest.raises(InputError, match="--partition"):
        evaluate(run, data)
    file = write_partition(tmp_path / "x.json", "0001", "0002 0003", PROBE_SET=["0002-camid0_videoid2-seq0"])
    assert evaluate(run, data, partition=file).subjects == 2
    assert evaluate(run, casia_b).training_subjects == "left out"
    tuned = train(init=run, data=own, out=tmp_path / "tuned", **SHORT)
    assert evaluate(tuned, own).training_subjects == "left out"


def test_a_config_that_tests_on_another_data_set_leaves_its_own_unknown(tmp_path, casia_b):
    changes = {"data_cfg.test_dataset_name": "CASIA-B", PARTITION: "./datasets/CASIA-B/CASIA-B.json"}
    run, _ = imported(tmp_path, config_of("gaitgl-deep", changes))
    assert evaluate(run, casia_b).subjects == 4
    assert run.seen.is_unsure("ou-mvlp", [Label("00002", "00", "000")])


def test_the_commands_take_an_imported_run(tmp_path, casia_b, capsys):
    run, _ = imported(tmp_path, config_of("deepgaitv2-emb2"))
    assert gaitformer("embed", run.folder, casia_b, "--out", tmp_path / "all.npz", "--fused") == 0
    assert np.load(tmp_path / "all.npz")["trained_on"].tolist() == ["001", "002"]
    assert (
        gaitformer("identify", run.folder, casia_b / "077/nm-01/090", "--gallery", tmp_path / "all.npz") == 0
    )
    assert gaitformer("train", "--data", casia_b, "--out", run.folder, "--resume") == 1
    assert "--init" in capsys.readouterr().err
    tuned = train(init=run, data=casia_b, out=tmp_path / "tuned", optimizer={"lr": 0}, **SHORT)
    assert torch.equal(tuned.model.head.projection, run.model.head.projection)
