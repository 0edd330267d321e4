import cProfile
import json
import re

import numpy as np
import pytest
import torch

from gaitformer import load
from gaitformer.evaluation.embeddings_file import Embeddings
from gaitformer.inference.identify import Identification, Threshold, choose_threshold, rank_people
from gaitformer.masks.sequence import Label
from gaitformer.simulation.walkers import synthetic_walk
from tests.helpers import gaitformer
from tests.processes import ROOT


def points(**places):
    """Walks named like a1, of person a, each at a point on a line."""
    labels = [Label(name[:-1], "", "", name) for name in places]
    return Embeddings(torch.tensor([*places.values()], dtype=torch.float32).view(-1, 1, 1), labels, "")


def test_people_are_ranked_by_their_nearest_sequence():
    gallery = points(a1=9, b1=1, b2=2, b3=3, c1=20, a2=4)._replace(frames=[15, 15, 15, 15, 15, 14])
    near, far = rank_people(points(p1=0, p2=14), gallery, 2, Threshold(5, 1, 1), 30, torch.device("cpu"))
    assert [(x.subject, x.distance, x.nearest, x.too_short) for x in near.ranking] == [
        ("b", 1, "b1", False),
        ("a", 4, "a2", True),
    ]
    assert (near.verdict, near.match, far.verdict, far.match) == ("match", "b", "no match", None)
    assert [x.subject for x in far.ranking] == ["a", "c"]


def test_the_work_for_a_probe_does_not_grow_with_each_person_s_walks():
    """It counts Python's calls, which are what made it slow."""

    def calls(people):
        values = torch.randn(2000, 1, 4, generator=torch.Generator().manual_seed(0))
        gallery = Embeddings(values, [Label(f"p{n % people}", "", "", str(n)) for n in range(2000)], "")
        probes = Embeddings(values[:20] + 0.01, gallery.labels[:20], "")
        with cProfile.Profile() as profile:
            answers = rank_people(probes, gallery, 5, None, 30, torch.device("cpu"))
        distances = (probes.values - values[:, 0]).double().norm(dim=2).view(20, -1, people).amin(dim=1)
        expected = [[f"p{n}" for n in row] for row in distances.argsort()[:, :5].tolist()]
        assert [[x.subject for x in answer.ranking] for answer in answers] == expected
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(people=5) <= 1.1 * calls(people=1000)


def test_a_name_cannot_drive_the_terminal():
    answers = rank_people(points(p1=0), points(**{"a\x1b[2J\n1": 1}), 5, None, 30, torch.device("cpu"))
    assert "a\\x1b[2J\\n  " in str(Identification(answers, None, ["a"], 1, []))


@pytest.mark.parametrize(("sequences", "far"), [(1, 1), (5, 1), (6, 0.1), (500, 0.01), (501, None)])
def test_a_larger_gallery_gets_a_stricter_threshold(sequences, far):
    thresholds = [Threshold(4 - n, rate, 0) for n, rate in enumerate([10, 1, 0.1, 0.01])]
    assert getattr(choose_threshold(thresholds, sequences), "far", None) == far


@pytest.fixture(scope="module")
def place(tmp_path_factory, tiny_run, walkers):
    """A gallery of two people, as folders and embedded; three probes; and a calibration."""
    place = tmp_path_factory.mktemp("identify")
    for seed, name in enumerate(["gallery/Zoë Li", "gallery/bob"]):
        (place / name).mkdir(parents=True)
        np.save(place / name / "walk.npy", synthetic_walk(40, seed).frames)
    np.save(place / "bob.npy", synthetic_walk(40, 1).frames)
    np.save(place / "short.npy", synthetic_walk(14, 1).frames)
    np.save(place / "box.npy", np.pad(np.ones((40, 60, 30), bool), [(0, 0), (2, 2), (7, 7)]))
    assert gaitformer("embed", tiny_run, place / "gallery", "--out", place / "gallery.npz") == 0
    assert gaitformer("eval", tiny_run, "--data", walkers, "--json", place / "calibration.json") == 0
    return place


@pytest.fixture
def identify(place, tiny_run, tmp_path, monkeypatch):
    def run(arguments, run=tiny_run, status=0):
        assert gaitformer("identify", run, *arguments.split(), "--json", tmp_path / "answers.json") == status
        return None if status == 1 else json.loads((tmp_path / "answers.json").read_text())

    monkeypatch.chdir(place)
    return run


def test_without_a_calibration_it_says_that_it_only_ranks(identify, capsys):
    folders, saved = (
        identify(f"bob.npy short.npy --gallery {x}")["probes"] for x in ("gallery", "gallery.npz")
    )
    assert [[x["subject"] for x in answers[0]["ranking"]] for answers in (folders, saved)] == [
        ["bob", "Zoë Li"]
    ] * 2
    assert [(x["verdict"], x["match"], x["too_short"]) for x in saved] == [
        ("ranked only", None, short) for short in (False, True)
    ]
    output = capsys.readouterr().out
    assert "This only ranks" in output and "short.npy: ranked only  [too short to show a step]" in output


def test_with_one_a_stranger_is_no_match(identify, place, tiny_run, capsys):
    result = identify(
        "bob.npy box.npy missing --axes THW --gallery gallery.npz --calibration calibration.json", status=3
    )
    assert [(x["verdict"], x["match"]) for x in result["probes"]] == [("match", "bob"), ("no match", None)]
    rows = json.loads((place / "calibration.json").read_text())["verification"]["thresholds"]
    (stated,) = [row for row in rows if row["far"] == 1]  # for 2 sequences
    assert result["threshold"]["distance"] == stated["threshold"] and result["skipped"] == [
        "missing does not exist"
    ]
    assert "box.npy: no match" in capsys.readouterr().out
    with pytest.warns(UserWarning, match="also in the gallery"):
        found = load(tiny_run).identify(
            iter([np.load("bob.npy")]), "gallery", calibration="calibration.json", top=1
        )
    assert (found.answers[0].match, len(found.answers[0].ranking)) == ("bob", 1)


def test_a_calibration_too_coarse_for_the_gallery_matches_nobody_unless_asked(identify, monkeypatch, capsys):
    monkeypatch.setattr("gaitformer.inference.identify.MAX_STRANGER_PERCENT", 1e-6)
    arguments = "bob.npy --gallery gallery.npz --calibration calibration.json"
    result = identify(arguments)
    assert (result["threshold"], result["probes"][0]["verdict"]) == (None, "ranked only")
    rate = re.search(r"accept that with --far (\S+)\.", capsys.readouterr().out)[1]
    assert identify(f"{arguments} --far {rate}")["probes"][0]["match"] == "bob"


@pytest.mark.parametrize(
    ("arguments", "other_run", "message"),
    [
        ("--gallery gallery.npz", True, "gallery.npz was made by other weights"),
        (
            "--gallery gallery --calibration calibration.json",
            True,
            "calibration.json was made by other weights",
        ),
        ("--gallery gallery.npz --all-frames", False, "not all frames"),
        ("--gallery gallery --calibration calibration.json --far 0.001", False, "percent, not 0.001"),
        ("--gallery foreign.npz", False, "does not record which weights"),
    ],
)
def test_what_other_weights_or_sampling_made_is_refused(
    identify, tiny_run, arguments, other_run, message, capsys
):
    np.savez("foreign.npz", embeddings=np.zeros((1, 3, 8)), subjects=["a"])
    identify(f"bob.npy {arguments}", ROOT / "tests/fixtures/run-0.2" if other_run else tiny_run, status=1)
    assert message in capsys.readouterr().err
