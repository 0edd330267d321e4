"""The cross-view protocol: rank-1 for each pair of probe view and gallery view (Tables 1, 3 and 9)."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cache
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from gaitformer.data.partitions import Partition
from gaitformer.errors import InputError
from gaitformer.evaluation.protocols import Protocol, Retrieval
from gaitformer.evaluation.report import Report, format_columns, format_score
from gaitformer.masks.sequence import Label

if TYPE_CHECKING:
    from gaitformer.evaluation.distances import Comparisons


@dataclass(frozen=True)
class Cell:
    """The result of searching the gallery of one view for the probes of one view."""

    probes: int
    hits: int  # probes with a match at the rank that is being counted
    invalid: int  # probes whose subject has no gallery sequence at that view

    def rank1(self, valid_only: bool = False) -> float | None:
        count = self.probes - self.invalid if valid_only else self.probes
        return 100 * self.hits / count if count else None


@dataclass(frozen=True)
class ViewGrid:
    """The cells of one probe set, such as NM. A score is None if there is no cell to average."""

    cells: dict[str, dict[str, Cell]]  # by probe view, and then by gallery view

    def score(self, view: str | None = None, valid_only: bool = False) -> float | None:
        """The mean over the other gallery views for one probe view, or the mean of those means."""
        if view is None:
            return _mean(self.score(x, valid_only) for x in self.cells)
        return _mean(cell.rank1(valid_only) for cell in self._across(view))

    def searches(self, view: str | None = None) -> dict[str, int]:
        """Count the searches behind `score`."""
        cells = [cell for x in self.cells if view in (None, x) for cell in self._across(x)]
        return {"total": sum(cell.probes for cell in cells), "invalid": sum(cell.invalid for cell in cells)}

    def _across(self, view: str) -> list[Cell]:
        return [cell for gallery_view, cell in self.cells.get(view, {}).items() if gallery_view != view]


@dataclass(frozen=True)
class CrossView(Protocol):
    """Search each gallery view on its own for each probe, and report rank-1 without the identical view.

    Args:
        gallery: A regular expression for the gallery's conditions, or a dict with one for each probe set.
        probes: The name of each probe set, with a regular expression for its conditions.
        view: A regular expression for the start of a view's name. What it matches counts as the view, so
            "[^_]*" joins 01_0 and 01_1. Views that it does not match are left out.
        extra_ranks: Other ranks to report beside rank-1, such as (5,).
        both_tables: Also print the table without invalid probes, whose subject a gallery view lacks.

    Example:
        CrossView(gallery="nm-0[1-4]", probes={"NM": "nm-0[56]", "BG": "bg-0[12]"})
    """

    gallery: str | dict[str, str]
    probes: dict[str, str]
    view: str = ".*"
    extra_ranks: tuple[int, ...] = ()
    both_tables: bool = False

    def __post_init__(self) -> None:
        galleries = self.galleries if isinstance(self.galleries, dict) else {}
        patterns = [*galleries.values(), *self.probes.values()]
        if galleries.keys() != self.probes.keys() or not all(isinstance(x, str) for x in patterns):
            raise InputError('each probe set and its gallery need a regular expression, such as "nm-0[12]"')

    @property
    def galleries(self) -> dict[str, str]:
        return dict.fromkeys(self.probes, self.gallery) if isinstance(self.gallery, str) else self.gallery

    def view_of(self, label: Label) -> str | None:
        """The view that a sequence counts under, or None if it is left out."""
        return match[0] if (match := re.match(self.view, label.view)) else None

    def indices(self, labels: list[Label], pattern: str) -> list[int]:
        """The sequences whose condition matches `pattern`, and whose view is not left out."""
        wanted = {x for x in {label.condition for label in labels} if re.fullmatch(pattern, x, re.IGNORECASE)}
        return [n for n, x in enumerate(labels) if x.condition in wanted and self.view_of(x) is not None]

    def _by_view(self, labels: list[Label], pattern: str) -> dict[str, list[int]]:
        groups: dict[str, list[int]] = {}
        for index in self.indices(labels, pattern):
            groups.setdefault(str(self.view_of(labels[index])), []).append(index)
        return dict(sorted(groups.items()))

    def for_validation(self, labels: list[Label]) -> Protocol:
        return self if len(set(map(self.view_of, labels)) - {None}) > 1 else Retrieval()

    def check(self, labels: list[Label], partition: Partition) -> None:
        for role, patterns in (("gallery", self.galleries), ("probe", self.probes)):
            if not any(self.indices(labels, pattern) for pattern in set(patterns.values())):
                wanted = ", ".join(dict.fromkeys(patterns.values()))
                found = ", ".join(sorted({label.condition for label in labels})[:12]) or "no conditions"
                raise InputError(f"the test subjects have no {role} sequence ({wanted}); found {found}")

    def score(self, comparisons: "Comparisons", partition: Partition) -> Report:
        labels = comparisons.labels

        @cache
        def search(pattern: str) -> tuple[list[str], dict[int, Any]]:
            """One gallery's views, and each probe's rank in them. Each probe is searched for only once."""
            sets = [
                self.indices(labels, x) for name, x in self.probes.items() if self.galleries[name] == pattern
            ]
            probes, galleries = sorted(set().union(*sets)), self._by_view(labels, pattern)
            found = comparisons.first_matches(probes, list(galleries.values()))
            return list(galleries), dict(zip(probes, found, strict=True))

        def grid(name: str, rank: int) -> ViewGrid:
            (views, found), cells = search(self.galleries[name]), {}
            for view, probes in self._by_view(labels, self.probes[name]).items():
                ranks = np.array([found[probe] for probe in probes])
                hits, invalid = ((ranks > 0) & (ranks <= rank)).sum(axis=0), (ranks == 0).sum(axis=0)
                cells[view] = {
                    x: Cell(len(probes), int(hits[n]), int(invalid[n])) for n, x in enumerate(views)
                }
            return ViewGrid(cells)

        grids = {name: grid(name, 1) for name in self.probes}
        text, json, rows = _format_report(grids, self.both_tables), _to_json(grids), _to_rows(grids)
        for rank in self.extra_ranks:
            wider = {name: grid(name, rank) for name in self.probes}
            text += f"\nRank-{rank} (%)\n{_format_table(wider)}"
            json |= {key.replace("1", str(rank)): _to_json(wider)[key] for key in ("rank1", "rank1_by_view")}
            rows = [a | {f"rank{rank}": b["rank1"]} for a, b in zip(rows, _to_rows(wider), strict=True)]
        return Report(text, json, rows, _mean(x.score() for x in grids.values()))


def _mean(scores: Iterable[float | None]) -> float | None:
    known = [score for score in scores if score is not None]
    return fmean(known) if known else None


def _format_table(grids: dict[str, ViewGrid], valid_only: bool = False) -> str:
    views = sorted({view for grid in grids.values() for view in grid.cells})
    rows = [["Probe", *views, "Mean"]]
    for name, grid in grids.items():
        rows.append([name, *(format_score(grid.score(view, valid_only)) for view in (*views, None))])
    return format_columns(rows)


def _format_report(grids: dict[str, ViewGrid], both_tables: bool) -> str:
    lines = ["Rank-1 (%) by probe view, identical views excluded", _format_table(grids)]
    invalid = sum(grid.searches()["invalid"] for grid in grids.values())
    if invalid or both_tables:
        means = ", ".join(f"{name} {format_score(x.score(valid_only=True))}" for name, x in grids.items())
        lines.append(
            f"{invalid} searches count as misses: their subject has no gallery sequence at that view."
        )
        lines.append(
            f"Without them:\n{_format_table(grids, True)}" if both_tables else f"Without them: {means}"
        )
    if all(grid.score() is None for grid in grids.values()):
        lines.append("There is no score, because no probe has a gallery at another view.")
    return "\n".join(lines)


def _to_json(grids: dict[str, ViewGrid]) -> dict[str, Any]:
    def by_view(valid_only: bool) -> dict[str, Any]:
        return {name: {view: x.score(view, valid_only) for view in x.cells} for name, x in grids.items()}

    return {
        "rank1": {name: grid.score() for name, grid in grids.items()},
        "rank1_without_invalid": {name: grid.score(valid_only=True) for name, grid in grids.items()},
        "rank1_by_view": by_view(False),
        "rank1_by_view_without_invalid": by_view(True),
        "searches": {name: grid.searches() for name, grid in grids.items()},
        "cells": {name: asdict(grid)["cells"] for name, grid in grids.items()},
    }


def _to_rows(grids: dict[str, ViewGrid]) -> list[dict[str, Any]]:
    rows = []
    for name, grid in grids.items():
        for view in (*grid.cells, None):
            scores = {"rank1": grid.score(view), "rank1_without_invalid": grid.score(view, valid_only=True)}
            rows.append(
                {"probe": name, "view": "mean" if view is None else view} | scores | grid.searches(view)
            )
    return rows
