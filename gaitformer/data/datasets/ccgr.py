"""CCGR: 970 subjects in 53 conditions, each seen from 33 views. CCGR-Mini keeps one view of each walk."""

from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from gaitformer.data.description import Dataset
from gaitformer.data.partitions import Partition
from gaitformer.errors import InputError
from gaitformer.evaluation.protocols import Protocol, Retrieval
from gaitformer.evaluation.report import Report, format_columns, format_score
from gaitformer.masks.sequence import Label
from gaitformer.registry import register

if TYPE_CHECKING:
    from gaitformer.evaluation.distances import Comparisons

_EASY_GALLERY = "nm1"
_RANKS = (1, 5)


class CcgrProtocol(Protocol):
    """A cross-view score for each ordered pair of different conditions, one as probes and one as gallery.

    "Easy" is the mean of the pairs whose gallery is NM1, and "Hard" the mean of all pairs. The full data set
    has 3 million pairs of views, so they are averaged as arrays, and not kept as `CrossView` keeps them.
    """

    def check(self, labels: list[Label], partition: Partition) -> None:
        if min(len({x.condition for x in labels}), len({x.view for x in labels})) < 2:
            raise InputError("the test subjects need at least two conditions and two views to be scored")

    def score(self, comparisons: "Comparisons", partition: Partition) -> Report:
        names, conditions = np.unique([x.condition for x in comparisons.labels], return_inverse=True)
        _, views = np.unique([x.view for x in comparisons.labels], return_inverse=True)
        counted = _EASY_GALLERY if _EASY_GALLERY in names else names[0]  # the gallery for verification
        pairs: dict[int, dict[str, dict[str, float]]] = {k: {} for k in _RANKS}  # by gallery, then by probes
        for number, gallery in enumerate(names.tolist()):
            probes, enrolled = np.flatnonzero(conditions != number), np.flatnonzero(conditions == number)
            columns = np.unique(views[enrolled])
            galleries = [enrolled[views[enrolled] == view].tolist() for view in columns]
            found = comparisons.first_matches(probes.tolist(), galleries, counted=gallery == counted)
            for other in np.unique(conditions[probes]):
                own = conditions[probes] == other
                if searches := _across_views(found[own], views[probes[own]], columns):
                    for k in _RANKS:
                        score = 100 * fmean(((x > 0) & (x <= k)).mean() for x in searches)
                        pairs[k].setdefault(gallery, {})[str(names[other])] = score
        return _report(pairs)


def _across_views(found: Any, probe_views: Any, gallery_views: Any) -> list[Any]:
    """Split ranks [probes, gallery views] by the probes' view, and drop the column of that view."""
    searches = (found[probe_views == view][:, gallery_views != view] for view in np.unique(probe_views))
    return [ranks for ranks in searches if ranks.size]


def _report(pairs: dict[int, dict[str, dict[str, float]]]) -> Report:
    scores: dict[str, Any] = {}
    for k, galleries in pairs.items():
        easy = list(galleries.get(_EASY_GALLERY, {}).values())
        hard = [score for probes in galleries.values() for score in probes.values()]
        scores[f"rank{k}"] = {"Easy": fmean(easy) if easy else None, "Hard": fmean(hard) if hard else None}
    rows = [{"setting": x} | {rank: scores[rank][x] for rank in scores} for x in ("Easy", "Hard")]
    table = [[x, *(format_score(scores[rank][x]) for rank in scores)] for x in ("Easy", "Hard")]
    text = (
        "Cross-view scores (%), identical views excluded. Easy has NM1 as its gallery, and Hard each of "
        f"{len(pairs[1]):,} conditions in turn.\n{format_columns([['', *scores], *table])}"
    )
    by_pair = {f"rank{k}_by_gallery_and_probe": galleries for k, galleries in pairs.items()}
    return Report(text, scores | by_pair, rows, scores["rank1"]["Hard"])


@register("dataset", "ccgr")
class Ccgr(Dataset):
    title, published = "CCGR", True
    opengait_evaluators = ("evaluate_CCGR",)
    layout = r"(?P<subject>\d+)/(?P<condition>[A-Z]+\d)/(?P<view>[^/]+\.avi)"
    example = "<subject>/<condition>/<view>.avi, such as 601/NM1/0_4.avi"
    signature = r"\d+/[A-Z]+\d/(\d+(_5)?_\d|over)\.avi"
    file = r".*sil.*\.pkl|.*\.avi\.pkl"
    ranges: tuple[str, str] | None = "1-134,164-600", "601-1000"
    protocol: Protocol = CcgrProtocol()

    def contains(self, label: Label) -> bool:
        return 1 <= int(label.subject) <= 1000

    def fits(self, labels: list[Label]) -> bool:
        """Tell CCGR from CCGR-Mini, which have the same folders, by the number of views of a walk."""
        return len(labels) >= 2 * len({label[:2] for label in labels})


@register("dataset", "ccgr-mini")
class CcgrMini(Ccgr):
    title, same_people_as, needs_partition = "CCGR-Mini", "ccgr", True
    opengait_evaluators = ("evaluate_CCGR_MINI",)
    ranges = None
    protocol = Retrieval(across_views=False, needs_list=True)

    def fits(self, labels: list[Label]) -> bool:
        return not super().fits(labels)
