"""Results, as a table for the terminal and as JSON and CSV files."""

import json
from collections.abc import Container
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gaitformer.errors import InputError, check_format
from gaitformer.runtime.outputs import Kind, PathLike, csv_bytes, write_output

FORMAT_VERSION = 1
_MAX_BYTES = 2**24


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `evaluate`, `score`, `ablate` or `complexity`. It prints as the command's table.

    Each key of the JSON file is also an attribute, so `report.rank1` is `report.json["rank1"]`.
    """

    text: str
    json: dict[str, Any]
    rows: list[dict[str, Any]]  # of the CSV file
    headline: float | None = None  # one rank-1 figure, by which validation compares models

    def __repr__(self) -> str:
        return self.text

    def __getattr__(self, name: str) -> Any:
        if name not in (keys := vars(self).get("json", {})):  # `copy` and `pickle` ask before it is set
            raise AttributeError(f"these results have no {name!r}; they have {', '.join(keys)}")
        return keys[name]

    def with_method(self, method: dict[str, Any]) -> "Report":
        """Record how the figures were measured, in the JSON and in every row of the CSV."""
        return replace(self, json=method | self.json, rows=[row | method for row in self.rows])

    def write_json(self, path: PathLike | None, kind: Kind) -> None:
        if path:
            write_results(path, kind, self.json)

    def write_csv(self, path: PathLike | None, kind: Kind) -> None:
        if path:
            write_output(path, kind, csv_bytes([list(self.rows[0]), *(row.values() for row in self.rows)]))


def write_results(path: PathLike, kind: Kind, results: dict[str, Any]) -> None:
    content = {"format_version": FORMAT_VERSION} | results
    write_output(path, kind, json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")


def read_results(path: Path) -> dict[str, Any]:
    expected = "expected the JSON that `gaitformer eval` or `score` writes"
    if not path.is_file() or path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is not a file of up to {_MAX_BYTES >> 20} MiB; {expected}")
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{path} is damaged, or of another kind; {expected}") from None
    check_format(path, version, FORMAT_VERSION)
    return content


def format_score(score: float | None) -> str:
    return "-" if score is None else f"{score:.1f}"


def format_columns(rows: list[list[str]], left: Container[int] = (0,), gap: str = " ") -> str:
    """Lay out a table as plain text. The columns in `left` are aligned left, and the others right.

    Unlike a table of `rich`, it is never wrapped or cut short to fit a narrow terminal or a log file.
    """
    widths = [max(5, *map(len, column)) for column in zip(*rows, strict=True)]
    styles = [f"{'<' if index in left else '>'}{width}" for index, width in enumerate(widths)]
    return "\n".join(gap.join(map(format, row, styles)).rstrip() for row in rows)


def format_scores(scores: dict[str, dict[str, float]]) -> str:
    """A table with a row for each key of `scores`, and a column for each metric."""
    rows = [[name.replace("_", " "), *map(format_score, row.values())] for name, row in scores.items()]
    return format_columns([["", *next(iter(scores.values()))], *rows])
