import pytest
import torch

from gaitformer.data.partitions import Partition
from gaitformer.evaluation.distances import part_distances
from gaitformer.masks.sequence import Label
from tests.evaluation.scores import score

EVERYONE = Partition("all", frozenset(), frozenset())


def rates(protocol, embeddings, labels):
    return score(protocol, embeddings, labels, EVERYONE).json["verification"]


def test_a_case_by_hand():
    """Pairs of one person lie 1 and 4 apart; pairs of two, 2, 3, 6 and 7. No sequence pairs with itself."""
    got = rates("custom", torch.tensor([0.0, 1, 3, 7]).view(4, 1, 1), [Label(s, "", "") for s in "aabb"])
    assert (got["same_person_pairs"], got["other_pairs"], got["eer"]) == (4, 8, 50)
    assert got["thresholds"] == [{"far": 11, "frr": 50, "threshold": 2}]
    assert 3 < got["eer_threshold"] <= 4


def test_without_a_second_person_there_are_no_rates():
    assert rates("custom", torch.rand(2, 1, 3), [Label("a", "1", ""), Label("a", "2", "")]) is None


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_each_threshold_has_the_rates_that_it_states(scale, monkeypatch):
    monkeypatch.setattr("gaitformer.evaluation.distances._BLOCK", 500)
    conditions, views = ("nm-01", "nm-02", "nm-05", "cl-01"), ("000", "090")
    labels = [Label(str(s), c, v) for s in range(30) for c in conditions for v in views]
    subjects = torch.arange(30).repeat_interleave(8)
    embeddings = scale * (torch.randn(30, 2, 4)[subjects] + 0.8 * torch.randn(240, 2, 4))
    got = rates("casia-b", embeddings, labels)

    probes = torch.tensor([label.condition in conditions[2:] for label in labels])
    distances = part_distances(embeddings[probes], embeddings[~probes])
    same = subjects[probes, None] == subjects[~probes]

    def errors(threshold):
        accepted = (distances < threshold).double()
        return 100 * accepted[~same].mean().item(), 100 - 100 * accepted[same].mean().item()

    assert [row["far"] for row in got["thresholds"]] == [10, 1, 0.1, 0.01, 0.0072] and got[
        "other_pairs"
    ] == 13920
    for row, limit in zip(got["thresholds"], [10, 1, 0.1, 0.01, 0], strict=True):
        far, frr = errors(row["threshold"])
        assert far <= limit + 1e-9 < errors(row["threshold"] * 1.0005)[0]
        assert frr == pytest.approx(row["frr"])
    far, frr = errors(got["eer_threshold"])
    assert got["eer"] == pytest.approx((far + frr) / 2) and abs(far - frr) < 0.25
