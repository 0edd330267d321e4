"""CCPG: 200 subjects who change their upper (U) and lower (D) clothes, seen by 10 cameras."""

from dataclasses import replace
from typing import TYPE_CHECKING

from gaitformer.data.description import Dataset
from gaitformer.data.partitions import Partition
from gaitformer.evaluation.cross_view import CrossView
from gaitformer.evaluation.protocols import summarise
from gaitformer.evaluation.report import Report, format_scores
from gaitformer.masks.sequence import Label
from gaitformer.registry import register

if TYPE_CHECKING:
    from gaitformer.evaluation.distances import Comparisons


class CcpgProtocol(CrossView):
    """The grid over cameras, and also each probe set's retrieval from its whole gallery."""

    def score(self, comparisons: "Comparisons", partition: Partition) -> Report:
        report, labels = super().score(comparisons, partition), comparisons.labels
        cameras, scores, counts = [self.view_of(label) for label in labels], {}, {}
        for name, pattern in self.probes.items():
            probes, gallery = self.indices(labels, pattern), self.indices(labels, self.galleries[name])
            searches = comparisons.match_ranks(probes, gallery, False, cameras) if probes and gallery else []
            if ranks := list(filter(None, searches)):
                scores[name] = {key: summarise(ranks)[key] for key in ("rank1", "mAP", "mINP")}
                counts[name] = {"probes": len(ranks), "probes_without_match": len(probes) - len(ranks)}
        retrieval = {name: scores[name] | counts[name] for name in scores}
        lines = [report.text]
        if scores:
            lines.append(
                "Retrieval (%) from the whole gallery, without the subject's walks at the same camera"
            )
            lines.append(format_scores(scores))
        if skipped := sum(x["probes_without_match"] for x in counts.values()):
            lines.append(f"{skipped:,} probes are skipped there: no other camera has their subject.")
        return replace(report, text="\n".join(lines), json=report.json | {"retrieval": retrieval})


@register("dataset", "ccpg")
class Ccpg(Dataset):
    title, published = "CCPG", True
    opengait_evaluators = ("evaluate_CCPG",)
    layout = r"(?P<subject>\d{3})/(?P<condition>U\d_D\d[^/]*)/(?P<view>[^/]+)"
    example = "<subject>/<clothes>/<camera>_<take>, such as 100/U0_D0_BG/01_0"
    file = r".*-aligned-sils\.pkl|[\d_]+\.pkl"  # 01_0-sils.pkl has the same size, but is not aligned
    ranges = "000-099", "100-199"
    protocol = CcpgProtocol(
        probes={"CL": "U0_D0|U0_D0_BG", "UP": "U3_D3", "DN": "U1_D0", "BG": "U0_D0_BG"},
        gallery={"CL": "U1_D1|U2_D2|U3_D3", "UP": "U0_D3", "DN": "U1_D1", "BG": "U0_D0"},
        view="[^_]*",  # the camera
    )

    def contains(self, label: Label) -> bool:
        return int(label.subject) < 200
