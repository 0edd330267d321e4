"""The benchmark's results: as JSON, as Markdown tables and as a plot.

`python -m bench.report [DIR...]` rewrites bench/results/README.md from the JSON files beside it.
Each DIR is a folder that bench/gpu.py wrote. Together they become gpu.json, where a later folder's results
replace an earlier one's, and their tuned launch settings become the kernels' own.
"""

import json
import math
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.cases import CASES, COMPILED, CONTENDERS, EAGER, PAPER
from gait_kernels import settings
from gaitformer.runtime.outputs import Kind, json_with, write_output

FORMAT_VERSION = 2
RECORD = Kind("a record of the benchmark", json_with("machine"))
TUNED = Kind("a file of launch settings", json_with("targets"))
RESULTS = Path(__file__).parent / "results"
PAGE = RESULTS / "README.md"
_LEAST_GAIN = 0.03  # of a launch setting over the shipped one; less would be noise

# A row's keys are its table's headings. One that starts with "_" is in the JSON only. None is "not measured".
Row = dict[str, Any]


def _grouped(rows: Iterable[Row], key: str | None = None) -> dict[Any, list[Row]]:
    """The rows by their value of `key`, or of their first column."""
    groups = defaultdict(list)
    for row in rows:
        groups[row[key or next(iter(row))]].append(row)
    return groups


@dataclass
class Record:
    """Where the benchmark ran, and its tables. It is saved at each change, since a run may be cut short."""

    machine: dict[str, Any]
    ceilings: dict[str, float]
    tables: dict[str, list[Row]] = field(default_factory=dict)
    save: Callable[["Record"], None] | None = None

    def add(self, table: str, rows: list[Row]) -> None:
        """Add `rows`. They replace earlier rows that have the same value in the first column."""
        groups = _grouped(self[table]) | _grouped(rows)
        self.tables[table] = [row for group in groups.values() for row in group]
        if self.save:
            self.save(self)

    def fail(self, what: str, why: str) -> None:
        print(f"Failed: {what}: {why}", file=sys.stderr, flush=True)
        self.add("failures", [{"Failed": what, "Why": why}])

    def __getitem__(self, table: str) -> list[Row]:
        return self.tables.get(table, [])

    def write(self, path: Path) -> None:
        content = {"machine": self.machine, "ceilings": self.ceilings, "tables": self.tables}
        _write_json(path, RECORD, {"format_version": FORMAT_VERSION} | content)


def _write_json(path: Path, kind: Kind, content: dict[str, Any]) -> None:
    write_output(path, kind, json.dumps(content, indent=1, allow_nan=False).encode() + b"\n")


def read_record(path: Path) -> Record:
    content = json.loads(path.read_bytes())
    if content.pop("format_version", None) != FORMAT_VERSION:
        raise ValueError(f"{path} is not from this release of the benchmark; measure again")
    return Record(**content)


def _paths(record: Record) -> dict[str, dict[str, Row]]:
    """The rows of the cases, by title and then by contender. Each has the better of its two times."""
    return {
        title: {
            row["Path"]: row | {"ms": min(row["ms"], row.get("ms as a graph") or math.inf)} for row in rows
        }
        for title, rows in _grouped(record["cases"]).items()
    }


def _ratio(paths: dict[str, Row], column: str, above: str, below: str) -> float | None:
    return paths[above][column] / paths[below][column] if paths.keys() >= {above, below} else None


def _fastest(paths: dict[str, Row], names: Sequence[str]) -> str:
    """The fastest of `names`. A contender that disagreed with the reference has no row, and cannot win."""
    return min(names, key=lambda name: paths[name]["ms"] if name in paths else math.inf)


def _targets(record: Record) -> list[Row]:
    """The targets are for the paper's size in Triton, so no other run gets a verdict."""
    if record.machine["size"] != PAPER.name or not record.machine["triton"]:
        return []
    rows, measured = [], _paths(record)
    for case in (case for case in CASES.values() if case.title in measured):
        paths = measured[case.title]
        for rival, target in case.targets.items():
            rival = _fastest(paths, COMPILED) if rival == "compiled" else rival
            what, value = f"speed-up over {rival}", _ratio(paths, "ms", rival, "fused")
            if rival == "memory":
                what = "share of the reference's peak memory"
                value = _ratio(paths, "Peak MiB", "fused", "reference")
            reached = value and (value <= target if rival == "memory" else value >= target)
            verdict = "reached" if reached else "missed" if value else "not measured"
            rows.append(
                {"Case": case.title, "What": what, "Fused": value, "Target": target, "Verdict": verdict}
            )
    return rows


def _losses(record: Record) -> list[Row]:
    rows = []
    for title, paths in _paths(record).items():
        rival = _fastest(paths, [name for name in paths if "fused" not in name] or ["fused"])
        if ((gain := _ratio(paths, "ms", rival, "fused")) or 0) < 1:
            rows.append({"Where fused loses": title, "Fastest rival": rival, "Speed-up over it": gain})
    return rows


def choose_settings(record: Record) -> list[Row]:
    """For each family of kernels: the launch setting that was fastest over all cases, and failed in none."""
    choices = []
    for family, rows in _grouped(record["sweep"], "family").items():
        trials = _grouped((row | {"setting": tuple(row["setting"])} for row in rows), "setting")
        shipped = next(setting for setting, own in trials.items() if own[0].get("shipped"))
        ms = {
            x: sum(row["ms"] for row in own) for x, own in trials.items() if all("ms" in row for row in own)
        }
        best = min(ms, key=ms.__getitem__)
        best = best if ms[best] < (1 - _LEAST_GAIN) * ms[shipped] else shipped
        choices.append(
            {"Family": family, "Shipped tile, warps": shipped, "Shipped ms": ms[shipped] or None}
            | {"Chosen": best, "Chosen ms": ms[best] or None, "Settings that failed": len(trials) - len(ms)}
        )
    return choices


def write_tuned(record: Record, path: Path) -> None:
    """Write the launch settings that the kernels read now, with the choices of the record's sweep added."""
    content = settings.read_tuned()
    target = content["targets"].setdefault(record["sweep"][0]["target"], {"settings": {}})
    chosen = {x["Family"]: settings.Setting(*x["Chosen"])._asdict() for x in choose_settings(record)}
    target |= {"machine": record.machine, "settings": target["settings"] | chosen}
    _write_json(path, TUNED, content)


def _cell(value: Any) -> str:
    if isinstance(value, int | float):
        return f"{value:,.0f}" if isinstance(value, int) or value >= 100 else f"{value:.3g}"
    return "-" if value is None else " ".join(str(value).split()).replace("|", r"\|")


def _markdown(rows: list[Row]) -> str:
    """The cells are padded, so that the table reads well in a terminal too."""
    filled = {x for row in rows for x in row if row[x] is not None and not x.startswith("_")}
    shown = [x for x in dict.fromkeys(x for row in rows for x in row) if x in filled]
    lines = [shown]
    for group in _grouped(rows).values():
        cells = [[_cell(row.get(heading)) for heading in shown] for row in group]
        lines += [cells[0], *(["", *line[1:]] for line in cells[1:])]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _machine(record: Record) -> str:
    triton = f", triton {record.machine['triton']}" if record.machine["triton"] else ""
    return (
        "{device}, {threads} threads, torch {torch}{}, {precision}. Model: `{size}`. "
        "Fused path: {fused_path}.\n"
        "Ceilings in the same run: a copy moves {copy_gb_per_second:,.0f} GB/s, "
        "and a large matmul does {gmac_per_second:,.0f} GMAC/s."
    ).format(triton, **record.machine, **record.ceilings)


def format_tables(record: Record, names: Iterable[str] | None = None) -> str:
    """The tables called `names`, or all, in Markdown. "machine" is the description of the machine."""
    derived = {"targets": _targets(record), "losses": _losses(record), "sweep": choose_settings(record)}
    texts = {name: _markdown(rows) for name, rows in (record.tables | derived).items() if rows}
    texts["machine"] = _machine(record)
    order = dict.fromkeys(names or ["machine", "stages", "failures", "targets", "cases", "losses", *texts])
    return "\n\n".join(texts[name] for name in order if name in texts)


def plot(record: Record, path: Path) -> None:
    """Draw the speed-ups, a training step's stages, and scaling. A table that is missing leaves a blank."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 8), layout="constrained")
    figure.suptitle("{device}, {precision}, {size}".format(**record.machine))
    axes = figure.subplot_mosaic([["cases", "stages", "stages"], ["cases", "Clips", "Frames"]])
    speedups = {title: {x: paths[x]["Speed-up"] for x in paths} for title, paths in _paths(record).items()}
    _bars(axes["cases"], speedups, "Speed-up over the eager reference")
    stages = {row["Stage"]: {x: row.get(f"{x.title()} ms") for x in EAGER} for row in record["breakdown"]}
    _bars(axes["stages"], stages, "Milliseconds in a training step")
    for varied, fixed in (("Clips", "Frames"), ("Frames", "Clips")):
        usual = [row for row in record["scaling"] if row[fixed] == record["scaling"][0][fixed]]
        curves = _grouped({"Curve": f"{x['Case'].partition(',')[0]}, {x['Path']}"} | x for x in usual)
        for label, rows in curves.items():
            axes[varied].loglog([row[varied] for row in rows], [row["ms"] for row in rows], "o-", label=label)
            axes[varied].legend(fontsize="small")
        ticks = sorted({row[varied] for row in usual})
        axes[varied].set(xlabel=varied, ylabel="Milliseconds", xticks=ticks, xticklabels=ticks)
        axes[varied].set_xticks([], minor=True)
    figure.savefig(path, dpi=90)


def _bars(axis: Any, groups: dict[str, dict[str, float | None]], label: str) -> None:
    height = 0.8 / max([1, *map(len, groups.values())])
    for colour, name in enumerate(CONTENDERS):
        own = [(n, values) for n, values in enumerate(groups.values()) if values.get(name)]
        places = [n + (list(values).index(name) - (len(values) - 1) / 2) * height for n, values in own]
        if own:
            axis.barh(places, [values[name] for _, values in own], height, color=f"C{colour}", label=name)
            axis.legend()
    axis.set(yticks=range(len(groups)), yticklabels=list(groups), xlabel=label)
    axis.invert_yaxis()


def fill(page: str) -> str:
    """Rewrite each stretch from a comment such as `<!-- cpu: machine, cases -->` to `<!-- end -->`."""

    def stretch(match: re.Match[str]) -> str:
        source, names, text = match[1], match[2].split(", "), "Not measured."
        if (path := RESULTS / f"{source}.json").exists():
            text = format_tables(read_record(path), names) or text
            text += f"\n\n![Speed-ups, stages and scaling]({source}.png)" if "plot" in names else ""
        return f"<!-- {source}: {match[2]} -->\n{text}\n<!-- end -->"

    return re.sub(r"<!-- ([\w-]+): (.+?) -->\n.*?<!-- end -->", stretch, page, flags=re.DOTALL)


def merge(records: list[Record]) -> Record:
    """Join the records of several calls on one card. The first one's ceilings stand."""
    merged = Record(records[0].machine, records[0].ceilings)
    for record in records:
        if record.machine["size"] != PAPER.name or record.machine != merged.machine:
            raise ValueError(
                "the folders must all come from one card and one version, and none be a rehearsal"
            )
        for table, rows in record.tables.items():
            merged.add(table, rows)
    return merged


def publish(folders: list[Path]) -> None:
    if folders:
        merge([read_record(folder / "gpu.json") for folder in folders]).write(RESULTS / "gpu.json")
    for tuned in filter(Path.exists, (folder / settings.SHIPPED.name for folder in folders)):
        _write_json(settings.SHIPPED, TUNED, json.loads(tuned.read_bytes()))
    PAGE.write_text(fill(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    for path in filter(Path.exists, (RESULTS / "cpu.json", RESULTS / "gpu.json")):
        plot(read_record(path), path.with_suffix(".png"))


if __name__ == "__main__":
    try:
        publish(list(map(Path, sys.argv[1:])))
    except (ValueError, OSError) as error:
        sys.exit(f"bench.report: error: {error}")
