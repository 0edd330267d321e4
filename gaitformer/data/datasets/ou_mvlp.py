"""OU-MVLP: 10,307 subjects, each seen from 14 views in two walks."""

from gaitformer.data.description import OPENGAIT_GRID, Dataset, Sides
from gaitformer.evaluation.cross_view import CrossView
from gaitformer.masks.sequence import Label
from gaitformer.registry import register

_SUBJECTS = range(1, 10_308)
_VIEWS = (*range(0, 91, 15), *range(180, 271, 15))


@register("dataset", "ou-mvlp")
class OuMvlp(Dataset):
    title, published = "OU-MVLP", True
    opengait_evaluators = OPENGAIT_GRID
    layout = (
        r"Silhouette_(?P<view>\d{3})-(?P<condition>0[01])/(?P<subject>\d+)",
        r"(?P<subject>\d+)/(?P<condition>0[01])/(?P<view>\d{3})",
    )
    example = "Silhouette_000-00/00001, or 00001/00/000 as pickles"
    signature = r"Silhouette_\d{3}-0[01]/\d+|\d{5}/0[01]/\d{3}"
    protocol = CrossView(gallery="01", probes={"NM": "00"}, both_tables=True)

    def contains(self, label: Label) -> bool:
        return int(label.subject) in _SUBJECTS and int(label.view) in _VIEWS

    def split(self, subjects: set[str]) -> Sides:
        """Train on the odd subject numbers except the last one, and test on the others."""
        train = _SUBJECTS[:-1:2]
        return train, set(_SUBJECTS) - set(train)
