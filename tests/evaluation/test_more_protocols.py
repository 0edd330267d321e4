"""CCPG, SUSTech1K, CASIA-E, CCGR and CCGR-Mini: a small worked case of each, and a run on its layout."""

import json
import pickle
from itertools import product
from statistics import fmean

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gaitformer as package
from gaitformer.data.partitions import Partition
from gaitformer.data.store import Store
from gaitformer.errors import InputError
from gaitformer.evaluation import distances
from gaitformer.masks.sequence import MARGIN, Label
from gaitformer.runs.seen import Seen, Stage
from tests.datasets import walk, write_files
from tests.evaluation.scores import score
from tests.helpers import SHRINK, gaitformer


def on_a_line(points):
    """{"1/nm/000": 1.5} is subject 1, condition nm and view 000, embedded at 1.5."""
    labels = [Label(*path.lower().split("/")) for path in points]
    return torch.tensor(list(map(float, points.values()))).view(-1, 1, 1), labels


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4)), min_size=3, max_size=40), st.data())
def test_first_matches_are_those_of_a_stable_sort(points, data):
    a, b = sorted(data.draw(st.sets(st.integers(1, len(points) - 1), min_size=2, max_size=2)))
    probes, galleries = list(range(a)), [list(range(a, b)), list(range(b, len(points)))]
    embeddings, labels = on_a_line({f"{subject}/c/{n}": x for n, (subject, x) in enumerate(points)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distances, "_RESULT_ELEMENTS", 60)
        got = distances.Comparisons(embeddings, labels, torch.device("cpu")).first_matches(probes, galleries)
    for probe, (column, gallery) in product(probes, enumerate(galleries)):
        subject, x = points[probe]
        order = [points[n][0] for n in sorted(gallery, key=lambda n: abs(points[n][1] - x))]
        assert got[probe, column] == (order.index(subject) + 1 if subject in order else 0)


def test_ccpg():
    gallery = {
        "1/U0_D0/01_0": 0,
        "1/U0_D0/01_1": 0.5,
        "1/U0_D0/02_0": 6,
        "2/U0_D0/01_0": 3,
        "2/U0_D0/02_0": 4,
    }
    probes = {"1/U0_D0_BG/01_1": 0.1, "2/U0_D0_BG/02_0": 3.1, "3/U0_D0_BG/02_1": 9}
    report = score("ccpg", *on_a_line(gallery | probes | {"3/U0_D0/02_0": 20}))
    # At camera 02, subject 1 finds subject 2. At camera 01, subject 2 finds itself, and subject 3 is absent.
    assert report.rank1_by_view["BG"] == {"01": 0, "02": 50}
    assert report.rank1 == {"CL": None, "UP": None, "DN": None, "BG": 25}
    # Without its two walks at camera 01, subject 1 is third, after both of subject 2's. Subject 2 is first.
    # Subject 3 has no walk at another camera, and is skipped.
    expected = {"rank1": 50, "mAP": 200 / 3, "mINP": 200 / 3, "probes": 2, "probes_without_match": 1}
    assert report.retrieval == {"BG": pytest.approx(expected)}


def test_ccpg_s_probe_sets_search_their_own_galleries():
    clothes = ["U0_D0", "U0_D0_BG", "U1_D1", "U2_D2", "U3_D3", "U0_D3", "U1_D0"]
    searched = {name: set() for name in ("CL", "UP", "DN", "BG")}
    for probe, gallery in product(clothes, repeat=2):
        points = {f"1/{probe}/01_0": 0, f"1/{gallery}/02_0": 1, "2/U0_D0/03_0": 9}
        for name in score("ccpg", *on_a_line(points)).retrieval:
            searched[name].add(frozenset([probe, gallery]))
    expected = {
        "CL": product(["U0_D0", "U0_D0_BG"], ["U1_D1", "U2_D2", "U3_D3"]),
        "UP": [("U3_D3", "U0_D3")],
        "DN": [("U1_D0", "U1_D1")],
        "BG": [("U0_D0_BG", "U0_D0")],
    }
    assert searched == {name: set(map(frozenset, pairs)) for name, pairs in expected.items()}


def test_sustech1k():
    gallery = {f"{n}/00-nm/000": n for n in range(1, 8)}
    # Their subjects rank 1st, 5th and 6th.
    probes = {"1/01-nm/090": 1, "5/01-bg-cl/090": 1, "6/02-bg/000-far": 1}
    report = score("sustech1k", *on_a_line(gallery | probes))
    rank1, rank5 = ({name: x for name, x in y.items() if x is not None} for y in (report.rank1, report.rank5))
    assert rank1 == {"Normal": 100, "Bag": 0, "Clothing": 0, "Overall": 25}  # the mean of 50 and 0 by view
    assert rank5 == {"Normal": 100, "Bag": 50, "Clothing": 100, "Overall": 50}
    assert [row["rank5"] for row in report.rows if row["probe"] == "Bag"] == [0, 100, 50]
    assert "Rank-5 (%)" in report.text
    assert report.verification["same_person_pairs"] == 3  # a probe counts once, in however many sets it is


def test_casia_e():
    gallery = {"1/H-scene1-nm-1/000": 0, "2/L_scene1_nm_2/000": 5, "2/H-scene1-nm-1/270": 0}
    ignored = {"1/H-scene1-bg-1/090": 5, "1/H-scene2-nm-1/270": 5}
    probes = {"1/L-scene2-nm-1/090": 1, "2/H-scene3_s-bg-2/090": 4, "3/H_scene3_bg_1/090": 0}
    report = score("casia-e", *on_a_line(gallery | ignored | probes))
    assert report.rank1 == {"NM": 100, "BG": 50, "CL": None}  # subject 3 is not in the gallery: a miss
    assert report.searches["NM"] == {"total": 1, "invalid": 0}


def test_ccgr():
    """In CL1 the two subjects look like each other, so 4 of the 6 pairs of conditions fail."""
    points = {
        f"{s}/{c}/{v}": 3 - s if c == "CL1" else s
        for s in (1, 2)
        for c in ("NM1", "BG1", "CL1")
        for v in "ab"
    }
    points["1/BG1/a"] = 1.9  # and here subject 1 is nearer to subject 2, as a probe
    report = score("ccgr", *on_a_line(points))
    assert report.rank1_by_gallery_and_probe == {
        "bg1": {"cl1": 0, "nm1": 100},
        "cl1": {"bg1": 25, "nm1": 0},
        "nm1": {"bg1": 75, "cl1": 0},
    }
    assert report.rank1 == {"Easy": 37.5, "Hard": pytest.approx(200 / 6)}
    assert report.rank5 == {"Easy": 100, "Hard": 100}


def test_ccgr_with_missing_walks_is_the_mean_of_a_view_grid_for_each_pair():
    rng = np.random.default_rng(0)
    paths = [
        f"{s}/{c}/{v}" for s, c, v in product(range(9), ("NM1", "BG1", "CL1"), "abc") if rng.random() < 0.7
    ]
    embeddings, labels = on_a_line({path: int(path[0]) + 3 * rng.normal() for path in paths})
    pairs = {(a, b) for a, b in product(("nm1", "bg1", "cl1"), repeat=2) if a != b}
    grids = package.CrossView({str(x): x[1] for x in pairs}, {str(x): x[0] for x in pairs}, extra_ranks=(5,))
    expected = grids.score(distances.Comparisons(embeddings, labels, torch.device("cpu")), None)
    report = score("ccgr", embeddings, labels)
    for rank in ("rank1", "rank5"):
        assert report.json[rank]["Hard"] == pytest.approx(fmean(expected.json[rank].values()))


def test_ccgr_mini():
    points = {"1/NM1/0_4.avi": 0, "2/BG1/over.avi": 5, "1/CL1/0_4.avi": 1, "2/CL1/0_4.avi": 2}
    listed = Partition(
        "file", frozenset(), frozenset(), gallery=frozenset(["1-NM1-0_4.avi", "2-BG1-over.avi"])
    )
    report = score("ccgr-mini", *on_a_line(points), listed)  # subject 1 is first, at the probe's own view
    assert (report.rank1, report.mAP, report.probes, report.listed_but_absent) == (50, 75, 2, 0)
    assert Seen((Stage("ccgr", ["1"], [], []),)).among("ccgr-mini", [Label("1", "", "")]) == {"1"}


# Subjects (the last two are tested), conditions, views, the silhouettes' file, and a decoy of the same size
LAYOUTS = {
    "ccpg": ("000 099 100 199", "U0_D0 U1_D1", "01_0 01_1 02_0", "{}-aligned-sils", "{}-sils"),
    "sustech1k": (
        "0000 0001 0002 0003",
        "00-nm 01-bg-cl",
        "000 090-near",
        "06-{}-Camera-Sils_aligned",
        "14-sync-{}-Camera-Sils_aligned",
    ),
    "casia-e": ("001 200 201 1014", "H-scene1-nm-1 L-scene3_s-cl-2", "000 090", "{}", None),
    "ccgr": ("1 164 601 1000", "NM1 BGCR1", "0_4.avi over.avi", "002-{}sil-0", "003-{}par-0"),
    "ccgr-mini": ("1 164 601 1000", "NM1 BGCR1", "22_5_1.avi", "002-{}sil-0", "003-{}par-0"),
}


def write_tree(root, name):
    (subjects, conditions, views), files = map(str.split, LAYOUTS[name][:3]), {}
    for subject, condition, view in product(subjects, conditions, views):
        for file, frames in zip(LAYOUTS[name][3:], (walk(int(subject)), walk(9, frames=2)), strict=True):
            if file:
                files[f"{subject}/{condition}/{view}/{file.format(view)}.pkl"] = pickle.dumps(frames)
    split = {"TRAIN_SET": subjects[:2], "TEST_SET": subjects[2:]}
    split["GALLERY_SET"] = [f"{subject}-{conditions[0]}-{views[0]}" for subject in subjects[2:]]
    (root / "split.json").write_text(json.dumps(split))
    return write_files(root / "source", files), subjects


@pytest.mark.parametrize("name", LAYOUTS)
def test_from_folders_to_scores(name, tmp_path):
    """All of a person's walks are the same, so even an untrained model must find everyone."""
    source, subjects = write_tree(tmp_path, name)
    partition = tmp_path / "split.json" if name in ("sustech1k", "ccgr-mini") else None
    store, run = package.prepare(source, tmp_path / "store", partition=partition), tmp_path / "run"
    assert np.array_equal(Store(store).read([0])[0].frames[..., MARGIN:-MARGIN], walk(int(subjects[0])))
    assert gaitformer("train", "--config", "casiab", "--data", store, "--out", run, *SHRINK) == 0
    results = package.evaluate(run, source, csv=tmp_path / "r.csv")
    assert (results.protocol, results.subjects, results.headline) == (name, 2, 100)
    package.load(run).embed_labelled(source, out=tmp_path / "e.npz")
    assert package.score(tmp_path / "e.npz", name, partition=partition).rank1 == results.rank1


def test_ccpg_s_unaligned_masks_are_never_read_in_place_of_the_aligned_ones(tmp_path, capsys):
    source, _ = write_tree(tmp_path, "ccpg")
    (source / "100/U0_D0/01_0/01_0-aligned-sils.pkl").unlink()
    assert len(Store(package.prepare(source, tmp_path / "store")).labels) == 23
    assert "CCPG gives its silhouettes): 100/U0_D0/01_0/01_0-sils.pkl" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "other"), [("ccgr", "ccgr-mini"), ("ccgr-mini", "ccgr")])
def test_neither_ccgr_is_scored_as_the_other(name, other, tmp_path):
    with pytest.raises(InputError, match=f"laid out as {name}, not as {other};"):
        package.prepare(write_tree(tmp_path, name)[0], tmp_path / "store", dataset=other)
