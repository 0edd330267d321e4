"""Each dataset's protocol, behind one interface. `labels` are those of the test sequences."""

import torch
from torch import Tensor

from gaitformer.data.partitions import Partition
from gaitformer.data.sequence import Label
from gaitformer.errors import InputError
from gaitformer.evaluation import cross_view, grew, retrieval
from gaitformer.evaluation.distances import Comparisons, with_error_rates
from gaitformer.evaluation.report import Report

_CPU = torch.device("cpu")


def check_scorable(protocol: str, labels: list[Label], partition: Partition) -> None:
    """Refuse, before any work, a test set that lacks a gallery or probes."""
    if protocol in cross_view.CONDITIONS:
        cross_view.check_conditions(labels, protocol)
    elif protocol == "grew":
        grew.plan_proxy(labels)
    else:
        retrieval.plan_search(labels, partition, required=protocol == "gait3d")


def score(
    protocol: str, embeddings: Tensor, labels: list[Label], partition: Partition, device: torch.device = _CPU
) -> Report:
    """Score embeddings [N, parts, dim], one for each of `labels`. Distances are taken on `device`."""
    if not all(chunk.isfinite().all() for chunk in embeddings.split(4096)):
        raise InputError("some embeddings are not finite, so they cannot be ranked")
    comparisons = Comparisons(embeddings, labels, device)
    if protocol in cross_view.CONDITIONS:
        report = cross_view.report(cross_view.score_views(comparisons, protocol), protocol == "ou-mvlp")
    elif protocol == "grew":
        report = grew.report(comparisons)
    else:
        report = retrieval.report(comparisons, partition, protocol)
    return with_error_rates(report, comparisons.error_rates())
