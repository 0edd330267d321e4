import csv
import io
import zipfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gaitformer.data.datasets.grew import GrewProtocol
from gaitformer.data.partitions import Partition
from gaitformer.errors import InputError
from gaitformer.evaluation import distances
from gaitformer.evaluation.distances import Comparisons
from gaitformer.masks.sequence import Label
from tests.evaluation.scores import score

CPU = torch.device("cpu")


def on_a_line(points):
    """{"a-x-0": 1.5} is subject a, condition x and view 0, embedded at 1.5."""
    return torch.tensor([float(x) for x in points.values()]).view(-1, 1, 1), [
        Label(*key.split("-")) for key in points
    ]


def split(**sets):
    return Partition(
        "test", frozenset(), frozenset(), **{name: frozenset(keys) for name, keys in sets.items()}
    )


POINTS = {"a-p-0": 0, "a-g-1": 1, "b-g-2": 2, "b-g-3": 3, "a-g-4": 4, "c-p-5": 9}


@pytest.mark.parametrize(
    "partition",
    [split(probes=["a-p-0", "c-p-5", "z-p-0"]), split(gallery=["a-g-1", "b-g-2", "b-g-3", "a-g-4", "z-g-0"])],
)
def test_matches_at_1_and_4(partition):
    report = score("gait3d", *on_a_line(POINTS), partition)
    assert report.json.items() >= {"rank1": 100, "mAP": 75, "mINP": 50, "probes": 1, "gallery": 4}.items()
    assert (report.json["probes_without_match"], report.json["listed_but_absent"]) == (1, 1)
    assert "1 more probes are skipped" in report.text


def test_without_a_list_each_sequence_is_searched_among_the_others():
    report = score("custom", *on_a_line({"a-x-0": 0, "a-y-0": 1, "b-x-0": 1.5, "b-y-0": 9}), split())
    assert (report.json["rank1"], report.json["rank5"], report.json["probes"]) == (50, 100, 4)
    assert "rank1_with_same_view" not in report.json


# Within a view each person is apart. Across views, b's second view lies nearest to a's first.
VIEWS = {
    "a-x-0": 0,
    "a-y-0": 0.1,
    "b-x-0": 5,
    "b-y-0": 5.1,
    "a-x-1": 20,
    "a-y-1": 20.1,
    "b-x-1": 2,
    "b-y-1": 2.1,
}


def test_own_data_s_headline_leaves_out_the_probe_s_view_and_gait3d_s_does_not():
    report = score("custom", *on_a_line(VIEWS), split())
    assert (report.headline, report.json["rank1"], report.json["rank1_with_same_view"]) == (25, 25, 100)
    listed = split(probes=["a-x-0", "b-x-0"])
    assert [score(x, *on_a_line(VIEWS), listed).json["rank1"] for x in ("custom", "gait3d")] == [50, 100]


def test_people_with_one_view_each_are_scored_within_it():
    report = score("custom", *on_a_line({"a-x-0": 0, "a-y-0": 1, "b-x-1": 5, "b-y-1": 6}), split())
    assert report.json["rank1"] == 100 and "matches within a view" in report.text


def test_embeddings_that_are_all_alike_score_nothing():
    assert score("custom", *on_a_line(dict.fromkeys(POINTS, 1)), split()).json["rank1"] == 0


@pytest.mark.parametrize(
    ("protocol", "partition", "message"),
    [
        ("gait3d", split(), "has no PROBE_SET"),
        ("custom", split(probes=["a/p/0"]), "names no test sequence; they are named like a-p-0"),
        ("custom", split(probes=["c-p-5"]), "nothing can be scored"),
        ("grew", split(), "two gallery sequences"),
    ],
)
def test_what_cannot_be_scored_is_refused(protocol, partition, message):
    with pytest.raises(InputError, match=message):
        score(protocol, *on_a_line(POINTS), partition)


@given(subjects=st.lists(st.integers(0, 4), min_size=2, max_size=80), probes=st.integers(1, 30))
def test_chunked_ranks_are_those_of_a_full_sort(subjects, probes):
    embeddings = torch.randn(len(subjects), 3, 4, generator=torch.Generator().manual_seed(0))
    probes = min(probes, len(subjects) - 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distances, "_RESULT_ELEMENTS", 200)
        patch.setitem(distances._TILE_ELEMENTS, "cpu", 1)
        comparisons = Comparisons(embeddings, [Label(str(s), "", "") for s in subjects], CPU)
        got = comparisons.match_ranks(list(range(probes)), list(range(probes, len(subjects))))
    order = (
        (embeddings[:probes, None] - embeddings[probes:]).double().norm(dim=3).mean(dim=2).argsort().tolist()
    )
    assert got == [
        [rank for rank, place in enumerate(row, 1) if subjects[probes + place] == subjects[probe]]
        for probe, row in enumerate(order)
    ]


GREW = {f"{s:05d}-0{take}-g": 10 * s + take for s in range(1, 12) for take in (1, 2)}
GREW |= {"probe-03-near3": 32.1, "probe-03-near11": 200, "distractor-04-d": 190, "distractor-04-e": 12.5}


def test_grew_s_proxy_is_labelled_and_distractors_count_against_it():
    report = score("grew", *on_a_line(GREW), split())
    assert "not comparable with published" in report.text and "not comparable" in report.json["note"]
    assert "rank1" not in report.json and all("not comparable" in row["note"] for row in report.rows)
    assert report.json["proxy"] == {"rank1": 100, "rank5": 100, "rank10": 100, "rank20": 100}
    assert report.json["proxy_with_distractors"]["rank1"] == pytest.approx(100 * 10 / 11)


def test_grew_s_submission(tmp_path):
    GrewProtocol().write_submission(tmp_path / "s.zip", Comparisons(*on_a_line(GREW), CPU))
    with zipfile.ZipFile(tmp_path / "s.zip") as archive:
        assert archive.namelist() == ["submission.csv"]
        header, first, second = csv.reader(io.StringIO(archive.read("submission.csv").decode("ascii")))
    assert header == ["videoId", *(f"rank{k}" for k in range(1, 21)), "rank1_distractor"]
    assert (first[:5], first[-1], len(first)) == (["near3", "3", "3", "4", "4"], "3", 22)
    assert (second[:2], second[-2:]) == (["near11", "11"], ["2", "-1"])
