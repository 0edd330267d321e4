import json

import numpy as np
import pytest

from gaitformer.masks.sequence import MARGIN
from tests.helpers import gaitformer, read_subjects


def perfect(subjects=(2, 4, 6, 8)):
    """OU-MVLP's labels with 2 views, where the last subject's gallery is missing at one of them."""
    rows = [(s, take, view) for s in subjects for take in (0, 1) for view in (0, 90)][:-1]
    subjects, takes, views = np.array(rows).T
    names = {"subjects": np.char.mod("%05d", subjects), "conditions": np.char.mod("%02d", takes)}
    return {
        "embeddings": subjects.reshape(-1, 1, 1).astype(np.float32),
        "views": np.char.mod("%03d", views),
    } | names


def score(tmp_path, arrays, *options, protocol="ou-mvlp"):
    np.savez(tmp_path / "e.npz", **arrays)
    status = gaitformer(
        "score", tmp_path / "e.npz", "--protocol", protocol, "--json", tmp_path / "r.json", *options
    )
    return json.loads((tmp_path / "r.json").read_text()) if status == 0 else None


FORMS = {
    "clean": lambda name, array: array,
    "numbers": lambda name, array: array.astype(int),
    "bytes": lambda name, array: array.astype(np.float16 if name == "embeddings" else "S"),
    "no parts": lambda name, array: array[:, 0].astype(">f8") if name == "embeddings" else array,
}


@pytest.mark.parametrize("form", FORMS)
def test_invalid_probes_count_both_ways_and_training_subjects_are_left_out(tmp_path, form, capsys):
    report = score(tmp_path, {name: FORMS[form](name, x) for name, x in perfect((1, 2, 4, 6, 8)).items()})
    assert (report["rank1"], report["rank1_without_invalid"]) == ({"NM": 87.5}, {"NM": 100})
    assert (report["sequences"], report["sequences_left_out"], report["sampling"]) == (15, 4, "not recorded")
    assert "Left out 4, of 1 subjects" in capsys.readouterr().out


def test_a_partition_or_ranges_choose_the_subjects(tmp_path):
    (tmp_path / "ID_list.csv").write_text("Training subject ID,Testing subject ID\n8,2\n,4\n")
    assert score(tmp_path, perfect(), "--partition", tmp_path / "ID_list.csv")["rank1"] == {"NM": 100}
    assert score(tmp_path, perfect(), "--subjects", "6-8")["rank1"] == {"NM": 75}
    assert score(tmp_path, perfect(), protocol="custom").items() >= {"mAP": 100, "probes": 15}.items()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"subjects": perfect()["subjects"].astype(object)}, "holds Python objects"),
        ({"views": perfect()["views"][1:]}, "views must be 15 strings"),
        ({"embeddings": np.full((15, 1), np.nan)}, "not finite"),
        ({"embeddings": np.zeros(15)}, "must be numbers [N, parts, dim]"),
        ({"format_version": 2}, "has format 2"),
        ({"views": np.full(15, "000")}, "twice"),
        (perfect((1, 3, 5, 7)), "none of the test subjects"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, change, message, capsys):
    assert score(tmp_path, perfect() | change) is None
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "r.json").exists()


def test_results_never_replace_an_input(tmp_path, capsys):
    (tmp_path / "split.csv").write_text("train,test\n1,2\n")
    assert (
        score(tmp_path, perfect(), "--partition", tmp_path / "split.csv", "--csv", tmp_path / "split.csv")
        is None
    )
    assert "a file of its own" in capsys.readouterr().err


def test_mean_silhouettes_of_binarised_casia_b_score_as_in_opengait(casia_b, tmp_path):
    sequences = read_subjects(casia_b, "074-124")
    if not set(sequences[0].frames.flat) <= {0, 255}:
        pytest.skip("the expected figures are for binarised frames")
    means = np.stack([(s.frames[..., MARGIN:-MARGIN] / 255).mean(axis=0).reshape(16, 176) for s in sequences])
    labels = dict(
        zip(
            ("subjects", "conditions", "views", "paths"),
            zip(*(s.label for s in sequences), strict=True),
            strict=True,
        )
    )
    report = score(tmp_path, {"embeddings": means.astype(np.float32)} | labels, protocol="casia-b")
    assert report["rank1"] == pytest.approx({"NM": 24.17, "BG": 17.28, "CL": 8.50}, abs=0.005)
    assert report["sequences"] == 5485
