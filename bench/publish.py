"""Rewrites the figures in docs/benchmarks.md from bench/results/: `python -m bench.publish [DIR...]`.

Each DIR is a folder that bench/gpu.py wrote. Together they become bench/results/gpu.json, a later one's
results replacing an earlier one's, and their tuned settings become the kernels' own.

A generated stretch of the page starts with a comment such as `<!-- cpu: machine, cases -->`, which names a
file of results and its tables, and ends with `<!-- end -->`.
"""

import json
import re
import sys
from pathlib import Path

from bench.record import write_json
from bench.tables import Record, format_tables
from bench.tuning import TUNED
from gait_kernels.settings import SHIPPED

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"


def fill(page: str, results: Path = RESULTS) -> str:
    def stretch(match: re.Match[str]) -> str:
        source, names, path = match[1], match[2].split(", "), results / f"{match[1]}.json"
        text = "Not measured."
        if path.exists():
            text = format_tables(json.loads(path.read_bytes()), [name for name in names if name != "plot"])
            text += f"\n\n![Speed-ups, stages and scaling](benchmarks-{source}.png)" * ("plot" in names)
        return f"<!-- {source}: {match[2]} -->\n{text.strip()}\n<!-- end -->"

    return re.sub(r"<!-- ([\w-]+): (.+?) -->\n.*?<!-- end -->", stretch, page, flags=re.DOTALL)


def merge(records: list[Record]) -> Record:
    """The first one's ceilings stand."""
    if any(record["preset"] != "oumvlp" for record in records):
        raise SystemExit("bench.publish: error: a rehearsal is no measurement")
    if any(record["machine"] != records[0]["machine"] for record in records):
        raise SystemExit("bench.publish: error: the folders come from different cards or versions")
    merged: Record = {}
    for record in records:
        for name, results in record.items():
            merged[name] = merged.get(name, {}) | results if isinstance(results, dict) else results
    return merged | {"ceilings": records[0]["ceilings"]}


def main(folders: list[Path]) -> None:
    from bench.plot import plot

    if folders:
        write_json(RESULTS / "gpu.json", merge([json.loads((x / "gpu.json").read_bytes()) for x in folders]))
    for tuned in filter(Path.exists, (folder / SHIPPED.name for folder in folders)):
        write_json(SHIPPED, json.loads(tuned.read_bytes()), TUNED)
    PAGE.write_text(fill(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    for path in RESULTS.glob("*.json"):
        if "cases" in (record := json.loads(path.read_bytes())):
            plot(record, PAGE.with_name(f"benchmarks-{path.stem}.png"))


if __name__ == "__main__":
    main(list(map(Path, sys.argv[1:])))
