"""Presents view grids as the paper's Tables 1 and 9 do."""

from dataclasses import asdict
from statistics import fmean
from typing import Any

from gaitformer.evaluation.report import Report, format_columns, format_score
from gaitformer.evaluation.view_grid import Cell, ViewGrid


def report(grids: dict[str, ViewGrid], both_ways: bool = False) -> Report:
    """`both_ways` always shows the rows without invalid probes too."""
    scores = [score for grid in grids.values() if (score := grid.score()) is not None]
    return Report(
        format_table(grids, both_ways), to_json(grids), _rows(grids), fmean(scores) if scores else None
    )


def format_table(grids: dict[str, ViewGrid], both_ways: bool = False) -> str:
    views = sorted({view for grid in grids.values() for view in grid.cells})

    def table(valid_only: bool) -> str:
        rows = [["Probe", *views, "Mean"]]
        for name, grid in grids.items():
            scores = [*(grid.view_score(view, valid_only) for view in views), grid.score(valid_only)]
            rows.append([name, *map(format_score, scores)])
        return format_columns(rows)

    lines = ["Rank-1 (%) by probe view, identical views excluded", table(valid_only=False)]
    invalid = sum(_searches(grid)["invalid"] for grid in grids.values())
    if invalid or both_ways:
        means = ", ".join(
            f"{name} {format_score(grid.score(valid_only=True))}" for name, grid in grids.items()
        )
        lines.append(
            f"{invalid} searches count as misses: their subject has no gallery sequence at that view."
        )
        lines.append(f"Without them:\n{table(valid_only=True)}" if both_ways else f"Without them: {means}")
    if all(grid.score() is None for grid in grids.values()):
        lines.append("There is no score, because no probe has a gallery at another view.")
    return "\n".join(lines)


def to_json(grids: dict[str, ViewGrid]) -> dict[str, Any]:
    def by_view(valid_only: bool) -> dict[str, Any]:
        return {
            name: {view: grid.view_score(view, valid_only) for view in grid.cells}
            for name, grid in grids.items()
        }

    return {
        "rank1": {name: grid.score() for name, grid in grids.items()},
        "rank1_without_invalid": {name: grid.score(valid_only=True) for name, grid in grids.items()},
        "rank1_by_view": by_view(False),
        "rank1_by_view_without_invalid": by_view(True),
        "searches": {name: _searches(grid) for name, grid in grids.items()},
        "cells": {name: asdict(grid)["cells"] for name, grid in grids.items()},
    }


def _rows(grids: dict[str, ViewGrid]) -> list[dict[str, Any]]:
    rows = []
    for name, grid in grids.items():
        for view in grid.cells:
            scores = {"rank1": grid.view_score(view), "rank1_without_invalid": grid.view_score(view, True)}
            rows.append({"probe": name, "view": view} | scores | _counts(grid.cross_view_cells(view)))
        scores = {"rank1": grid.score(), "rank1_without_invalid": grid.score(True)}
        rows.append({"probe": name, "view": "mean"} | scores | _searches(grid))
    return rows


def _counts(cells: list[Cell]) -> dict[str, int]:
    return {"total": sum(cell.probes for cell in cells), "invalid": sum(cell.invalid for cell in cells)}


def _searches(grid: ViewGrid) -> dict[str, int]:
    return _counts([cell for view in grid.cells for cell in grid.cross_view_cells(view)])
