"""One picture of the benchmark's JSON: speed-ups, a step's stages, and scaling."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from bench.tables import Record

_COLOURS = {
    "reference": "#777777",
    "compiled": "#e69f00",
    "algebra": "#cc79a7",
    "fused": "#0072b2",
    "fused+compile": "#56b4e9",
}


def plot(record: Record, path: Path) -> None:
    """A section without results leaves its panel empty."""
    figure = Figure(figsize=(12, 8), layout="constrained")
    figure.suptitle(f"{record['machine']['device']}, {record['precision']}, {record['preset']}")
    axes = figure.subplot_mosaic(
        [["cases", "stages", "stages"], ["cases", "clips", "steps"]], width_ratios=[3, 2, 2]
    )

    cases = record.get("cases", {}).values()
    speedups = {c["title"]: {name: r["speedup"] or 0 for name, r in c["paths"].items()} for c in cases}
    _bars(axes["cases"], speedups)
    axes["cases"].axvline(1, color="black", linewidth=0.6)
    axes["cases"].set_xlabel("Speed-up over the eager reference")

    stages = record.get("breakdown", {})
    _bars(axes["stages"], {s: {name: ms[s] for name, ms in stages.items()} for s in stages.get("fused", ())})
    axes["stages"].set_xlabel("Milliseconds in a training step")

    _scaling(axes["clips"], record.get("scaling", []), "clips", "steps", "Clips in a batch")
    _scaling(axes["steps"], record.get("scaling", []), "steps", "clips", "Frames in a clip")
    figure.savefig(path, dpi=90)


def _bars(axis: Any, groups: dict[str, dict[str, float]]) -> None:
    legend = {}
    for row, values in enumerate(groups.values()):
        height = 0.8 / max(1, *map(len, groups.values()))
        for index, (name, value) in enumerate(values.items()):
            place = row + (index - (len(values) - 1) / 2) * height
            legend[name] = axis.barh(place, value, height, color=_COLOURS[name])
    axis.set_yticks(range(len(groups)), list(groups))
    axis.invert_yaxis()
    if legend:
        axis.legend(legend.values(), legend)


def _scaling(axis: Any, points: list[Record], varied: str, fixed: str, label: str) -> None:
    usual = min((point[fixed] for point in points), default=0)
    for case, style in (("tpa", "o-"), ("embedding", "s--")):
        for name in ("reference", "fused"):
            own = [p for p in points if p["case"] == case and p[fixed] == usual and name in p["paths"]]
            if own:
                sizes, times = zip(
                    *sorted((p[varied], p["paths"][name]["median_ms"]) for p in own), strict=True
                )
                axis.loglog(sizes, times, style, color=_COLOURS[name], label=f"{case}, {name}")
                axis.set_xticks(sizes, map(str, sizes))
                axis.set_xticks([], minor=True)
    axis.set(xlabel=label, ylabel="Milliseconds")
    if axis.lines:
        axis.legend(fontsize="small")
