import json

import pytest
import torch

from gaitformer.errors import InputError
from gaitformer.evaluation.distances import part_distances
from gaitformer.masks.sequence import Label
from tests.evaluation import scores


def labels(views=("000", "090"), conditions=("nm-01", "nm-05")):
    return [Label(subject, c, view) for subject in "1234" for c in conditions for view in views]


def score(sequences, looks_like=lambda label: label.subject):
    embeddings = torch.tensor([float(looks_like(label)) for label in sequences]).view(-1, 1, 1)
    return scores.score("casia-b", embeddings, sequences)


def test_distance_is_the_mean_over_parts():
    assert part_distances(torch.zeros(1, 2, 2), torch.tensor([[[3.0, 4], [0, 1]]])).item() == 3


def test_invalid_probes_are_reported_both_ways():
    report = score([label for label in labels() if label[:3] != ("4", "nm-01", "090")])
    assert report.json["rank1"] == {"NM": 87.5, "BG": None, "CL": None}
    assert report.json["rank1_without_invalid"]["NM"] == 100
    assert report.json["searches"]["NM"] == {"total": 8, "invalid": 1}
    assert "NM     75.0 100.0  87.5" in report.text and "Without them: NM 100.0" in report.text


def test_each_gallery_view_is_searched_alone_and_the_identical_one_is_left_out():
    # At view 000 the galleries of subjects 1 and 2 are swapped.
    swapped = {("1", "nm-01", "000"): "2", ("2", "nm-01", "000"): "1"}
    report = score(labels(("000", "090", "180")), lambda label: swapped.get(label[:3], label.subject))
    assert report.json["rank1_by_view"]["NM"] == {"000": 100, "090": 75, "180": 75}


def test_conditions_go_to_their_own_rows():
    sequences = labels(conditions=("nm-04", "nm-06", "bg-02", "cl-01", "cl-02"))
    report = score(sequences, lambda label: "1" if label.condition == "cl-02" else label.subject)
    assert report.json["rank1"] == {"NM": 100, "BG": 100, "CL": 62.5}


def test_a_single_view_has_no_score_and_says_why():
    report = score(labels(views=["090"]))
    assert json.loads(json.dumps(report.json, allow_nan=False))["rank1"]["NM"] is None
    assert "no probe has a gallery at another view" in report.text


def test_no_gallery_is_refused():
    with pytest.raises(InputError, match="no gallery sequence"):
        score(labels(conditions=["nm-05"]))
