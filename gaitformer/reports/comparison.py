"""Sets result files side by side as a table for a paper, with the mean and spread over seeds."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from tabulate import tabulate

from gaitformer.errors import InputError
from gaitformer.evaluation.report import Report, format_score, read_results
from gaitformer.masks.sequence import clean_name
from gaitformer.runtime.console import printable, some
from gaitformer.runtime.outputs import PathLike, csv_bytes

FORMATS = ("markdown", "latex", "csv")
_METRIC = re.compile(r"rank\d+|mAP|mINP")
_SEED = re.compile(r"[-_. /]?(?<![a-z])seed[-_= ]?\d+", re.IGNORECASE)
_NUMBER = re.compile(r"[-_. /]?\d+(?=\D*$)")
# What results must share, with its name in messages. Releases before 0.4 do not record the `test_set`.
_SHARED = {
    "protocol": "protocols",
    "search": "searches",
    "subjects": "numbers of test subjects",
    "probes": "numbers of probes",
    "gallery": "gallery sizes",
    "distractors": "numbers of distractors",
    "searches": "numbers of searches",
    "test_set": "test subjects",
}


class _Result(NamedTuple):
    path: Path
    row: str  # the name that the user gave, if any
    content: dict[str, Any]
    scores: dict[str, float | None]


def compare(results: Iterable[PathLike | tuple[str, PathLike]], format: str = "markdown") -> Report:
    """Tabulate results, with one decimal as papers do. This is `gaitformer compare`.

    Args:
        results: JSON files of `evaluate` or `score`, or folders of `ablate`. Files whose paths differ only in
            a seed share a row. A pair (name, file) puts the file in the row of that name.
        format: "markdown", "latex" (for the booktabs package) or "csv".

    Returns:
        A report that prints as the table. Its `scores` map each row and column to the `mean` and the sample
        standard `deviation`, and its `notes` say what a caption should mention.

    Example:
        print(gaitformer.compare(["gaitset.json", "ours-seed0.json", "ours-seed1.json"], "latex"))
    """
    if format not in FORMATS:
        raise InputError(f"the format must be one of {', '.join(FORMATS)}, got {format!r}")
    given = [results] if isinstance(results, str | os.PathLike) else results
    pairs = [x if isinstance(x, tuple) else ("", x) for x in given]
    if not (read := [_read(file, row) for row, path in pairs for file in _files(Path(path))]):
        raise InputError("there are no results to compare")
    _check_comparable(read)
    rows, columns = _rows(read), list(read[0].scores)
    scores = {row: {x: _statistics([y.scores[x] for y in own]) for x in columns} for row, own in rows.items()}
    seeds = {row: len(own) for row, own in rows.items()}
    return Report(_FORMATTERS[format](scores, seeds), {"scores": scores, "notes": _notes(read, rows)}, [])


def _files(path: Path) -> list[Path]:
    """Return the result files that a path stands for. An ablation's folder gives those of its runs."""
    folder = path.parent if path.name == "results.json" and any(path.parent.glob("*/variant.json")) else path
    return sorted(folder.glob("*/seed-*/eval.json")) or sorted(folder.glob("seed-*/eval.json")) or [path]


def _read(path: Path, row: str) -> _Result:
    content, scores = read_results(path), dict[str, Any]()
    for key, value in sorted(content.items(), key=lambda pair: _order(pair[0])):
        if _METRIC.fullmatch(key) and isinstance(value, dict):  # one for each probe set
            scores |= {name if key == "rank1" else f"{name} {key}": x for name, x in value.items()}
        elif _METRIC.fullmatch(key):
            scores[key] = value
        elif key.startswith("proxy") and isinstance(value, dict):
            scores |= {f"{key.replace('_', ' ')} {name}": x for name, x in value.items()}
        elif key == "retrieval" and isinstance(value, dict):  # of each probe set, beside its cross-view score
            for name, own in value.items():
                scores |= {
                    f"{name} retrieval {x}": own[x]
                    for x in ("rank1", "mAP")
                    if isinstance(own, dict) and x in own
                }
    for name, score in scores.items():
        if not (score is None or (type(score) in (int, float) and math.isfinite(score))):
            raise InputError(f"{path}: the score {name} must be a number or null, got {score!r:.40}")
    if not (scores and isinstance(content.get("protocol"), str)):
        raise InputError(
            f"{path} holds no scores; expected the JSON that `gaitformer eval` or `score` writes"
        )
    return _Result(path, row, content, {re.sub(r"rank(?=\d)", "Rank-", x): y for x, y in scores.items()})


def _order(key: str) -> tuple[int, str]:
    """Return a key that sorts the scores: rank-1, rank-5, ..., and then mAP and mINP."""
    return (int(key[4:]) if re.fullmatch(r"rank\d{1,4}", key) else 10**4), key


def _check_comparable(results: list[_Result]) -> None:
    recorded = all("test_set" in x.content for x in results)
    for key, what in (_SHARED | ({} if recorded else {"test_subjects": "test subjects"})).items():
        having = [x for x in results if key in x.content]
        for other in having[1:]:
            if other.content[key] != having[0].content[key]:
                a, b = (
                    x.content.get("test_subjects" if key == "test_set" else key) for x in (having[0], other)
                )
                values = "" if isinstance(a, dict) else f" ({a}; {b})"
                raise InputError(
                    f"{having[0].path} and {other.path} have different {what}{values}; compare them apart"
                )
    for other in results:
        if other.scores.keys() != results[0].scores.keys():
            raise InputError(
                f"{results[0].path} and {other.path} report different scores; compare them apart"
            )


def _rows(results: list[_Result]) -> dict[str, list[_Result]]:
    """Group the seeds of one recipe, and name each row by the part of its path that the others lack."""
    paths = [clean_name(Path(os.path.abspath(x.path)).with_suffix("").as_posix()) for x in results]  # noqa: PTH100
    keys = [_SEED.sub("", path) for path in paths]
    # A bare number, as in run1 and run2, is a seed only if the files themselves say so.
    numbered: dict[tuple[str, str], list[int]] = {}
    for index, result in enumerate(results):
        if "recipe" in result.content and not _SEED.search(paths[index]):
            numbered.setdefault((_NUMBER.sub("", paths[index]), str(result.content["recipe"])), []).append(
                index
            )
    taken = Counter(key for key, _ in numbered)
    for (key, _), indices in numbered.items():
        if taken[key] == 1 < len({str(results[x].content.get("seed")) for x in indices}) == len(indices):
            keys = [key if index in indices else old for index, old in enumerate(keys)]

    names, rows = (
        _short_names({key for key, x in zip(keys, results, strict=True) if not x.row}),
        dict[str, list[_Result]](),
    )
    for key, result in zip(keys, results, strict=True):
        own = rows.setdefault(printable(result.row or names[key]), [])
        for other in own:
            weights = result.content.get("weights")
            if other.path.samefile(result.path) or (weights and weights == other.content.get("weights")):
                raise InputError(
                    f"{other.path} and {result.path} are of the same weights, and not of two seeds"
                )
            recipes = {str(x.content["recipe"]) for x in (other, result) if "recipe" in x.content}
            if (len(recipes) > 1 and not result.row) or other.content.get("sampling") != result.content.get(
                "sampling"
            ):
                raise InputError(
                    f"{other.path} and {result.path} differ in more than the seed; name rows with NAME=FILE"
                )
        own.append(result)
    return rows


def _short_names(keys: set[str]) -> dict[str, str]:
    """Drop the folders that all paths share, so that runs/a/eval and runs/b/eval become a and b."""
    parts = {key: key.split("/") for key in keys}
    for end in (0, -1):
        while parts and min(map(len, parts.values())) > 1 and len({x[end] for x in parts.values()}) == 1:
            if (
                len(parts) == 1
                and len(last := next(iter(parts.values()))) == 2
                and last[1] in ("eval", "results")
            ):
                return dict.fromkeys(parts, last[0])
            for own in parts.values():
                own.pop(end)
    return {key: "/".join(own) for key, own in parts.items()}


def _statistics(values: list[float | None]) -> dict[str, float | None]:
    known = [x for x in values if x is not None] if None not in values else []
    return {"mean": fmean(known) if known else None, "deviation": stdev(known) if len(known) > 1 else None}


def _notes(results: list[_Result], rows: dict[str, list[_Result]]) -> list[str]:
    first = results[0].content
    what = "Rank-1, unless a column names another," if isinstance(first.get("rank1"), dict) else "Scores"
    scored = first.get("scored_subjects") or f"{first.get('subjects')} of {first.get('test_subjects')}"
    notes = [f"{what} in percent. Protocol: {first['protocol']}. Test subjects: {scored}."]
    notes += [f"{first['note']}."] if "note" in first else []
    for row, own in rows.items():
        if len(own) > 1:
            notes.append(f"{row}: mean and sample standard deviation of {some([str(x.path) for x in own])}.")
    samplings = {row: str(own[0].content.get("sampling")) for row, own in rows.items()}
    if len(set(samplings.values())) > 1:
        notes.append(f"The rows sample frames differently: {'; '.join(map(', '.join, samplings.items()))}.")
    return list(map(printable, notes))


Scores = dict[str, dict[str, dict[str, float | None]]]


def _cells(scores: Scores, seeds: dict[str, int]) -> list[list[str]]:
    """Return the table as text, header first. There is a column of seeds only if a row has several."""

    def cell(x: dict[str, float | None]) -> str:
        return format_score(x["mean"]) + ("" if x["deviation"] is None else f" ± {x['deviation']:.1f}")

    cells = [["Model", "Seeds", *map(printable, next(iter(scores.values())))]]
    cells += [[row, str(seeds[row]), *map(cell, own.values())] for row, own in scores.items()]
    return cells if max(seeds.values()) > 1 else [[name, *rest] for name, _, *rest in cells]


def _tabulate(cells: list[list[str]], style: str) -> str:
    align = ["left", *["right"] * (len(cells[0]) - 1)]
    return tabulate(cells[1:], cells[0], style, disable_numparse=True, colalign=align)


def _markdown(scores: Scores, seeds: dict[str, int]) -> str:
    cells = _cells(scores, seeds)
    return _tabulate([[re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", x) for x in row] for row in cells], "pipe")


def _latex(scores: Scores, seeds: dict[str, int]) -> str:
    """Format the table for booktabs, escaping also the characters that tabulate leaves."""
    others = {"±": r"$\pm$", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
    return _tabulate(_cells(scores, seeds), "latex_booktabs").translate(str.maketrans(others))


def _csv(scores: Scores, seeds: dict[str, int]) -> str:
    header = ["model", "seeds", *(x + y for x in next(iter(scores.values())) for y in ("", " deviation"))]
    rows = [
        [
            row,
            seeds[row],
            *("" if y is None else round(float(y), 1) for x in own.values() for y in x.values()),
        ]
        for row, own in scores.items()
    ]
    return "\n".join(csv_bytes([header, *rows], "utf-8").decode().splitlines())


_FORMATTERS = {"markdown": _markdown, "latex": _latex, "csv": _csv}
