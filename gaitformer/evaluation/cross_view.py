"""CASIA-B's and OU-MVLP's protocol: rank-1 for each pair of probe and gallery view (Tables 1, 3 and 9)."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from gaitformer.data.sequence import Label, subject_id
from gaitformer.errors import InputError
from gaitformer.evaluation.distances import Comparisons
from gaitformer.evaluation.report import Report, format_columns, format_score

# The gallery's conditions, and those of each kind of probe
CONDITIONS: dict[str, tuple[tuple[str, ...], dict[str, tuple[str, ...]]]] = {
    "casia-b": (
        ("nm-01", "nm-02", "nm-03", "nm-04"),
        {"NM": ("nm-05", "nm-06"), "BG": ("bg-01", "bg-02"), "CL": ("cl-01", "cl-02")},
    ),
    "ou-mvlp": (("01",), {"NM": ("00",)}),
}


@dataclass(frozen=True)
class Cell:
    """The probes of one view, searched in the gallery of one view."""

    probes: int
    hits: int
    invalid: int  # probes whose subject has no gallery sequence at that view

    def rank1(self, valid_only: bool = False) -> float | None:
        count = self.probes - self.invalid if valid_only else self.probes
        return 100 * self.hits / count if count else None


@dataclass(frozen=True)
class ViewGrid:
    """One probe condition. A score is None where there is nothing to take it over."""

    cells: dict[str, dict[str, Cell]]  # probe view -> gallery view

    def cross_view_cells(self, view: str) -> list[Cell]:
        return [cell for gallery_view, cell in self.cells.get(view, {}).items() if gallery_view != view]

    def view_score(self, view: str, valid_only: bool = False) -> float | None:
        return _mean(cell.rank1(valid_only) for cell in self.cross_view_cells(view))

    def score(self, valid_only: bool = False) -> float | None:
        return _mean(self.view_score(view, valid_only) for view in self.cells)


def _mean(scores: Iterable[float | None]) -> float | None:
    known = [score for score in scores if score is not None]
    return fmean(known) if known else None


def _by_view(labels: list[Label], conditions: tuple[str, ...]) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {}
    for index, label in enumerate(labels):
        if label.condition in conditions:
            groups.setdefault(label.view, []).append(index)
    return dict(sorted(groups.items()))


def check_conditions(labels: list[Label], dataset: str) -> None:
    found, (gallery, kinds) = {label.condition for label in labels}, CONDITIONS[dataset]
    probes = [condition for conditions in kinds.values() for condition in conditions]
    for role, conditions in (("gallery", gallery), ("probe", probes)):
        if found.isdisjoint(conditions):
            raise InputError(
                f"the test subjects have no {role} sequence ({', '.join(conditions)}); "
                f"found {', '.join(sorted(found)[:12]) or 'no conditions'}"
            )


def score_views(comparisons: Comparisons, dataset: str) -> dict[str, ViewGrid]:
    """A grid for each kind of probe."""
    labels = comparisons.labels
    check_conditions(labels, dataset)
    subjects = [subject_id(label.subject) for label in labels]

    def search(probes: list[int], gallery: list[int]) -> Cell:
        hits = sum(
            subjects[gallery[place]] == subjects[probe]
            for chunk, rows in comparisons.rows(probes, gallery)
            for probe, place in zip(chunk, rows.argmin(dim=1).tolist(), strict=True)
        )
        enrolled = {subjects[index] for index in gallery}
        return Cell(len(probes), hits, invalid=sum(subjects[probe] not in enrolled for probe in probes))

    gallery_conditions, kinds = CONDITIONS[dataset]
    galleries = _by_view(labels, gallery_conditions)
    return {
        name: ViewGrid(
            {
                view: {gallery_view: search(probes, gallery) for gallery_view, gallery in galleries.items()}
                for view, probes in _by_view(labels, conditions).items()
            }
        )
        for name, conditions in kinds.items()
    }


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
