"""Each probe against one whole gallery: rank-k, mAP and mINP. This is Gait3D's protocol, and own data's."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from gaitformer.data.partitions import Partition
from gaitformer.data.sequence import Label, subject_id
from gaitformer.errors import InputError
from gaitformer.evaluation.distances import Comparisons
from gaitformer.evaluation.report import Report, format_scores

RANKS = (1, 5, 10, 20)


@dataclass(frozen=True)
class Search:
    """Indices of sequences. One that is in both is never matched with itself."""

    probes: list[int]
    gallery: list[int]
    method: str


def match_ranks(comparisons: Comparisons, search: Search) -> Iterator[list[int]]:
    """For each probe, the rising ranks of its subject's gallery sequences. A tie counts against the match."""
    return (_ranks(row, matches, own) for _, row, matches, own in _searches(comparisons, search))


def match_ranks_by_view(comparisons: Comparisons, search: Search) -> Iterator[tuple[list[int], list[int]]]:
    """As `match_ranks`: without the gallery sequences of the probe's own view, and with them."""
    labels, numbers = comparisons.labels, dict[str, int]()
    views = [numbers.setdefault(labels[index].view, len(numbers)) for index in search.gallery]
    columns = torch.tensor(views, device=comparisons.device)
    for probe, row, matches, own in _searches(comparisons, search):
        view = numbers.get(labels[probe].view, -1) if labels[probe].view else -1
        elsewhere = [place for place in matches if views[place] != view]
        yield _ranks(row.masked_fill(columns == view, torch.inf), elsewhere, own), _ranks(row, matches, own)


def _searches(comparisons: Comparisons, search: Search) -> Iterator[tuple[int, Tensor, list[int], list[int]]]:
    """Each probe, its distances, and its subject's places in the gallery: without its own, and with it."""
    labels = comparisons.labels
    places: dict[str, list[int]] = {}
    for place, index in enumerate(search.gallery):
        places.setdefault(subject_id(labels[index].subject), []).append(place)
    for chunk, rows in comparisons.rows(search.probes, search.gallery):
        for probe, row in zip(chunk, rows, strict=True):
            own = places.get(subject_id(labels[probe].subject), [])
            yield probe, row, [place for place in own if search.gallery[place] != probe], own


def _ranks(row: Tensor, places: list[int], own: list[int]) -> list[int]:
    """Of the distances at `places`, among those not at `own`. It overwrites `row`."""
    if not places:
        return []
    matches = row[places].sort().values
    row[own] = torch.inf
    rivals = torch.bucketize(row[row <= matches[-1]], matches).bincount(minlength=len(matches))
    return (rivals + 1).cumsum(dim=0).tolist()


def summarise(ranks: list[list[int]]) -> dict[str, float]:
    """In percent, over probes that each have a match."""
    scores = {f"rank{k}": 100 * fmean(own[0] <= k for own in ranks) for k in RANKS}
    scores["mAP"] = 100 * fmean(fmean(i / rank for i, rank in enumerate(own, 1)) for own in ranks)
    return scores | {"mINP": 100 * fmean(len(own) / own[-1] for own in ranks)}


def plan_search(labels: list[Label], partition: Partition, required: bool) -> Search:
    """Refuses a test set in which no probe could find its subject. `required` demands a list of probes."""
    every = range(len(labels))
    probes, gallery = (
        None if keys is None else [index for index in every if labels[index].key in keys]
        for keys in (partition.probes, partition.gallery)
    )
    for name, chosen in (("PROBE_SET", probes), ("GALLERY_SET", gallery)):
        if chosen == []:
            example = labels[0].key if labels else "subject-condition-view"
            raise InputError(
                f"{name} ({partition.origin}) names no test sequence; they are named like {example}"
            )
    if probes is None and gallery is None:
        if required:
            raise InputError(
                f"Gait3D's probes are a list, and the split ({partition.origin}) has no PROBE_SET"
            )
        search = Search(list(every), list(every), "each test sequence against all the others")
    else:
        rest = sorted(set(every) - set(probes or gallery or ()))
        search = Search(probes or rest, gallery or rest, "the partition's probes and gallery")

    enrolled: dict[str, set[int]] = {}
    for index in search.gallery:
        enrolled.setdefault(labels[index].subject, set()).add(index)
    if not any(enrolled.get(labels[probe].subject, set()) - {probe} for probe in search.probes):
        raise InputError(
            "no probe has another sequence of its subject in the gallery, so nothing can be scored"
        )
    return search


def report(comparisons: Comparisons, partition: Partition, protocol: str) -> Report:
    """Own data with several views is scored without the probe's own view, and then with it."""
    labels = comparisons.labels
    search, across = plan_search(labels, partition, required=protocol == "gait3d"), []
    has_views = protocol == "custom" and len({label.view for label in labels} - {""}) > 1
    if has_views:
        across, every = (
            list(filter(None, x)) for x in zip(*match_ranks_by_view(comparisons, search), strict=True)
        )
    else:
        every = list(filter(None, match_ranks(comparisons, search)))
    ranks, people = across or every, len({labels[index].subject for index in search.gallery})
    scores = summarise(ranks)
    table = {"%, other views": scores, "%, all views": summarise(every)} if across else {"%": scores}
    method = search.method + ", without the probe's own view" * bool(across)
    listed = (partition.probes or frozenset()) | (partition.gallery or frozenset())
    counts: dict[str, Any] = {
        "probes": len(ranks),
        "probes_without_match": len(search.probes) - len(ranks),
        "gallery": len(search.gallery),
        "listed_but_absent": len(listed - {label.key for label in labels}),
    }
    lines = [
        f"{len(ranks):,} probes, {len(search.gallery):,} gallery sequences of {people:,} subjects: {method}.",
        format_scores(table),
    ]
    if across:
        scores = scores | {f"{name}_with_same_view": value for name, value in summarise(every).items()}
    elif has_views:
        lines.append("No subject has sequences at two views, so these are matches within a view.")
    if people == 1:
        lines.append("With one test subject, every search succeeds. Test on more people.")
    if count := counts["probes_without_match"]:
        where = " at other views" * bool(across)
        lines.append(f"{count:,} more probes are skipped: the gallery lacks their subject{where}.")
    if count := counts["listed_but_absent"]:
        lines.append(f"{count:,} sequences that the partition lists are not among the test data.")
    return Report("\n".join(lines), scores | counts | {"search": method}, [scores | counts], scores["rank1"])
