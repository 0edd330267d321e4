"""A protocol's results, for the terminal, JSON and CSV."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gaitformer.errors import InputError
from gaitformer.outputs import Kind, csv_bytes, write_output

FORMAT_VERSION = 1
_MAX_BYTES = 2**24


@dataclass(frozen=True)
class Report:
    text: str
    json: dict[str, Any]
    rows: list[dict[str, Any]]
    headline: float | None  # one rank-1 figure, to compare models by

    def write_json(self, method: dict[str, Any], path: Path, kind: Kind) -> None:
        """`method` has the protocol, the sampling and the counts."""
        write_results(path, kind, method | self.json)

    def write_csv(self, method: dict[str, Any], path: Path, kind: Kind) -> None:
        """Every row repeats `method`."""
        rows = [row | method for row in self.rows]
        write_output(path, kind, csv_bytes([list(rows[0]), *(row.values() for row in rows)]))


def write_results(path: Path, kind: Kind, results: dict[str, Any]) -> None:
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
    if version != FORMAT_VERSION:
        raise InputError(f"{path} has format {version!r}, and this release reads {FORMAT_VERSION}: upgrade")
    return content


def format_score(score: float | None) -> str:
    return "-" if score is None else f"{score:.1f}"


def format_columns(rows: list[list[str]]) -> str:
    """Plain columns of a fixed width, which a narrow terminal or a log file cannot cut short."""
    first, *widths = (max(5, *map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(" ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in rows)


def format_scores(scores: dict[str, dict[str, float]]) -> str:
    header = ["", *next(iter(scores.values()))]
    return format_columns(
        [
            header,
            *([name.replace("_", " "), *map(format_score, row.values())] for name, row in scores.items()),
        ]
    )
