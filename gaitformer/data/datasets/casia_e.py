"""CASIA-E: 1,014 subjects in three outdoor scenes, seen by high (H) and low (L) cameras."""

from gaitformer.data.description import OPENGAIT_GRID, Dataset
from gaitformer.evaluation.cross_view import CrossView
from gaitformer.masks.sequence import Label
from gaitformer.registry import register


def _conditions(scenes: str, walk: str) -> str:
    """Return a pattern for these conditions. Copies of the data set join their words with - or with _."""
    return "[-_]".join(["[HL]", f"({scenes})", walk, "[12]"])


@register("dataset", "casia-e")
class CasiaE(Dataset):
    title, published = "CASIA-E", True
    opengait_evaluators = OPENGAIT_GRID
    layout = r"(?P<subject>\d+)/(?P<condition>[HL][-_]scene\d[^/]+)/(?P<view>[^/]+)"
    example = "<subject>/<condition>/<view>, such as 201/H-scene1-nm-1/000"
    ranges = "001-200", "201-1014"
    protocol = CrossView(
        gallery=_conditions("scene1", "nm"),
        probes={name: _conditions("scene2|scene3|scene3_s", name) for name in ("NM", "BG", "CL")},
        view="(?!270).*",
    )

    def contains(self, label: Label) -> bool:
        return 1 <= int(label.subject) <= 1014
