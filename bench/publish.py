"""Rewrites the tables and pictures of docs/benchmarks.md from bench/results/: `python -m bench.publish`.

A generated stretch of the page starts with a comment such as `<!-- cpu: machine, cases -->`, which names a
file of results and its tables, and ends with `<!-- end -->`.
"""

import json
import re
from pathlib import Path

from bench.tables import format_tables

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


def main() -> None:
    from bench.plot import plot

    PAGE.write_text(fill(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    for path in RESULTS.glob("*.json"):
        if "cases" in (record := json.loads(path.read_bytes())):
            plot(record, PAGE.with_name(f"benchmarks-{path.stem}.png"))


if __name__ == "__main__":
    main()
