"""CASIA-B: 124 subjects, each seen from 11 views, walking normally, with a bag and in a coat."""

import re

from gaitformer.data.description import OPENGAIT_GRID, Dataset
from gaitformer.evaluation.cross_view import CrossView
from gaitformer.masks.sequence import Label
from gaitformer.registry import register


@register("dataset", "casia-b")
class CasiaB(Dataset):
    title, published = "CASIA-B", True
    opengait_evaluators = OPENGAIT_GRID
    layout = r"(?P<subject>\d+)/(?P<condition>[^/]+)/(?P<view>[^/]+)"
    example = "<subject>/<condition>/<view>, such as 001/nm-01/090"
    signature = r"\d+/(nm|bg|cl)-\d\d/[^/]+"
    ranges = "001-074", "075-124"
    protocol = CrossView(gallery="nm-0[1-4]", probes={"NM": "nm-0[56]", "BG": "bg-0[12]", "CL": "cl-0[12]"})

    def contains(self, label: Label) -> bool:
        has_view = label.view.isdecimal() and int(label.view) in range(0, 181, 18)
        has_condition = re.fullmatch("nm-0[1-6]|(bg|cl)-0[12]", label.condition) is not None
        return 1 <= int(label.subject) <= 124 and has_condition and has_view
