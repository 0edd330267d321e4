"""SUSTech1K: 1,050 subjects seen from 12 views, by a camera and by LiDAR. We read the camera's masks."""

from gaitformer.data.description import OPENGAIT_GRID, Dataset
from gaitformer.evaluation.cross_view import CrossView
from gaitformer.registry import register

# A condition such as 01-bg-cl belongs to every probe set whose text it contains.
_PROBES = {
    "Normal": "01-nm",
    "Bag": "bg",
    "Clothing": "cl",
    "Carrying": "cr",
    "Umbrella": "ub",
    "Uniform": "uf",
    "Occlusion": "oc",
    "Night": "nt",
    "Overall": "0[1-4]",
}


@register("dataset", "sustech1k")
class Sustech1k(Dataset):
    title, published, needs_partition = "SUSTech1K", True, True
    opengait_evaluators = OPENGAIT_GRID
    opengait_file = 6
    layout = r"(?P<subject>\d{4})/(?P<condition>\d\d-[^/]+)/(?P<view>\d{3}[^/]*)"
    example = "<subject>/<condition>/<view>, such as 0000/00-nm/000"
    signature = r"\d{4}/0\d(-(nm|bg|cl|cr|ub|uf|oc|nt))+/\d{3}(-far|-near)?"
    file = r"06-.*-Camera-Sils_aligned\.pkl|\d{3}(-far|-near)?\.pkl"
    protocol = CrossView(".*00-nm.*", {name: f".*{x}.*" for name, x in _PROBES.items()}, extra_ranks=(5,))
