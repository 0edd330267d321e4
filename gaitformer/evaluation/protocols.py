"""A protocol says which test sequences are probes, which are the gallery, and what is reported.

Data set descriptions hold protocols, so protocols never import torch: `Comparisons` does their tensor work.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from gaitformer.data.description import Dataset
from gaitformer.data.partitions import Partition
from gaitformer.errors import InputError
from gaitformer.evaluation.report import Report, format_scores
from gaitformer.masks.sequence import Label

if TYPE_CHECKING:
    from gaitformer.evaluation.distances import Comparisons

RANKS = (1, 5, 10, 20)


class Protocol(ABC):
    """The base class of protocols. In every method, `labels` are those of the test sequences."""

    @abstractmethod
    def check(self, labels: list[Label], partition: Partition) -> None:
        """Raise InputError if these sequences cannot be scored. It runs before training and embedding."""

    @abstractmethod
    def score(self, comparisons: "Comparisons", partition: Partition) -> Report:
        """Score the embeddings in `comparisons`, whose labels have passed `check`."""

    def for_validation(self, labels: list[Label]) -> "Protocol":
        """The protocol for held-out training subjects, who are on no list of probes."""
        return Retrieval(across_views=False)

    def unlabelled(self, probes: bool, distractors: bool) -> list[str]:
        """The stand-in subject names of unlabelled probes and distractors, if these are to be embedded."""
        return []

    def check_submission(self, labels: list[Label]) -> None:
        raise InputError("--submission is for benchmarks that a server scores, and this data set is not one")

    def write_submission(self, path: Path, comparisons: "Comparisons") -> str:
        """Write the file for the benchmark's server, and return a line that describes it."""
        raise NotImplementedError


def protocol_of(dataset: Dataset) -> Protocol:
    return dataset.protocol or Retrieval()


@dataclass(frozen=True)
class Retrieval(Protocol):
    """Search one gallery for each probe, and report rank-1, 5, 10 and 20, mAP and mINP.

    The partition file may list the probes (PROBE_SET), the gallery (GALLERY_SET) or both. If it lists
    neither, each test sequence is searched for among all the others.

    Args:
        across_views: If the data has several views, leave the probe's own view out of the gallery. The
            scores with that view are reported too.
        needs_list: Refuse a partition that lists neither probes nor a gallery.
    """

    across_views: bool = True
    needs_list: bool = False

    def for_validation(self, labels: list[Label]) -> Protocol:
        return Retrieval(self.across_views)

    def check(self, labels: list[Label], partition: Partition) -> None:
        probes, gallery, _ = self._plan(labels, partition)
        enrolled: dict[str, set[int]] = {}
        for index in gallery:
            enrolled.setdefault(labels[index].subject, set()).add(index)
        if not any(enrolled.get(labels[probe].subject, set()) - {probe} for probe in probes):
            raise InputError("no probe's subject has another sequence in the gallery; nothing can be scored")

    def _plan(self, labels: list[Label], partition: Partition) -> tuple[list[int], list[int], str]:
        """The indices of the probes and of the gallery, and the search in words."""
        every = list(range(len(labels)))
        if partition.probes is partition.gallery is None:
            if self.needs_list:
                raise InputError(f"the split ({partition.origin}) has no PROBE_SET or GALLERY_SET")
            return every, every, "each test sequence against all the others"

        def listed(name: str, keys: frozenset[str] | None) -> list[int]:
            chosen = _find(labels, keys or frozenset())
            if keys is not None and not chosen:
                raise InputError(
                    f"{name} ({partition.origin}) names no test sequence; they are named like {labels[0].key}"
                )
            return chosen

        probes, gallery = listed("PROBE_SET", partition.probes), listed("GALLERY_SET", partition.gallery)
        rest = sorted(set(every) - set(probes or gallery))
        return probes or rest, gallery or rest, "the partition's probes and gallery"

    def score(self, comparisons: "Comparisons", partition: Partition) -> Report:
        labels, across = comparisons.labels, []
        probes, gallery, method = self._plan(labels, partition)
        if has_views := self.across_views and len({label.view for label in labels} - {""}) > 1:
            both = zip(*comparisons.match_ranks_by_view(probes, gallery), strict=True)
            across, every = (list(filter(None, ranks)) for ranks in both)
        else:
            every = list(filter(None, comparisons.match_ranks(probes, gallery)))
        ranks, people = across or every, len({labels[index].subject for index in gallery})
        scores = summarise(ranks)
        table = {"%, other views": scores, "%, all views": summarise(every)} if across else {"%": scores}
        method += ", without the probe's own view" if across else ""
        listed = (partition.probes or frozenset()) | (partition.gallery or frozenset())
        skipped, absent = (
            len(probes) - len(ranks),
            len(listed) - len({labels[x].key for x in _find(labels, listed)}),
        )
        lines = [
            f"{len(ranks):,} probes, {len(gallery):,} gallery sequences of {people:,} subjects: {method}.",
            format_scores(table),
        ]
        if across:
            scores = scores | {f"{name}_with_same_view": x for name, x in table["%, all views"].items()}
        elif has_views:
            lines.append("No subject has sequences at two views, so these are matches within a view.")
        elif self.across_views and not any(label.view for label in labels):
            lines.append(
                "The views are unknown, so same-camera matches count. To leave them out, "
                "name a folder after each camera, as in ann/walk1/cam2."
            )
        if people == 1:
            lines.append("With one test subject, every search succeeds. Test on more people.")
        if skipped:
            where = " at other views" if across else ""
            lines.append(f"{skipped:,} more probes are skipped: the gallery lacks their subject{where}.")
        if absent:
            lines.append(f"{absent:,} sequences that the partition lists are not among the test data.")
        row: dict[str, Any] = scores | {"probes": len(ranks), "probes_without_match": skipped}
        row |= {"gallery": len(gallery), "listed_but_absent": absent}
        return Report("\n".join(lines), row | {"search": method}, [row], scores["rank1"])


def _find(labels: list[Label], keys: frozenset[str]) -> list[int]:
    """The indices of the sequences that a partition lists. Labels have their conditions in lower case."""
    others = {key.lower() for key in keys - {label.key for label in labels}}
    return [index for index, x in enumerate(labels) if x.key in keys or x.key.lower() in others]


def summarise(ranks: list[list[int]]) -> dict[str, float]:
    """Rank-k, mAP and mINP in percent, from the ranks of each probe's matches. No list may be empty."""
    scores = {f"rank{k}": 100 * fmean(own[0] <= k for own in ranks) for k in RANKS}
    scores["mAP"] = 100 * fmean(fmean(i / rank for i, rank in enumerate(own, 1)) for own in ranks)
    return scores | {"mINP": 100 * fmean(len(own) / own[-1] for own in ranks)}
