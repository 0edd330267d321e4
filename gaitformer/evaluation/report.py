"""Presents view grids as the paper's table (Table 9) and as JSON."""

from dataclasses import asdict
from typing import Any

from gaitformer.evaluation.protocol import ViewGrid

FORMAT_VERSION = 1


def format_score(score: float | None) -> str:
    return "-" if score is None else f"{score:.1f}"


def format_table(grids: dict[str, ViewGrid]) -> str:
    """Plain columns of a fixed width, which a narrow terminal or a log file cannot cut short."""
    views = sorted({view for grid in grids.values() for view in grid.cells})
    rows = [["Probe", *views, "Mean"]]
    for name, grid in grids.items():
        rows.append(
            [name, *(format_score(grid.view_score(view)) for view in views), format_score(grid.score())]
        )
    lines = ["Rank-1 (%) by probe view, identical views excluded"]
    lines += [f"{label:<5}" + "".join(f" {cell:>5}" for cell in cells) for label, *cells in rows]
    if invalid := sum(_searches(grid)["invalid"] for grid in grids.values()):
        means = ", ".join(
            f"{name} {format_score(grid.score(valid_only=True))}" for name, grid in grids.items()
        )
        lines.append(
            f"{invalid} searches count as misses: their subject has no gallery sequence at that view."
        )
        lines.append(f"Without them: {means}")
    if all(grid.score() is None for grid in grids.values()):
        lines.append("There is no score, because no probe has a gallery at another view.")
    return "\n".join(lines)


def to_json(grids: dict[str, ViewGrid]) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "protocol": "casia-b",
        "rank1": {name: grid.score() for name, grid in grids.items()},
        "rank1_without_invalid": {name: grid.score(valid_only=True) for name, grid in grids.items()},
        "rank1_by_view": {
            name: {view: grid.view_score(view) for view in grid.cells} for name, grid in grids.items()
        },
        "searches": {name: _searches(grid) for name, grid in grids.items()},
        "cells": {name: asdict(grid)["cells"] for name, grid in grids.items()},
    }


def _searches(grid: ViewGrid) -> dict[str, int]:
    cells = [cell for view in grid.cells for cell in grid.cross_view_cells(view)]
    return {"total": sum(cell.probes for cell in cells), "invalid": sum(cell.invalid for cell in cells)}
