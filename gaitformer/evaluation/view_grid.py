"""CASIA-B's protocol: rank-1 for each pair of probe view and gallery view (Tables 3 and 9)."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Protocol

import torch
from torch import Tensor

from gaitformer.errors import InputError

GALLERY = ("nm-01", "nm-02", "nm-03", "nm-04")
PROBES = {"NM": ("nm-05", "nm-06"), "BG": ("bg-01", "bg-02"), "CL": ("cl-01", "cl-02")}


class Labelled(Protocol):
    @property
    def subject(self) -> str: ...
    @property
    def condition(self) -> str: ...
    @property
    def view(self) -> str: ...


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


def part_distances(probes: Tensor, gallery: Tensor) -> Tensor:
    """[A, parts, dim], [B, parts, dim] -> [A, B]: the mean over parts of Euclidean distances, in fp64."""
    return torch.cdist(probes.transpose(0, 1).double(), gallery.transpose(0, 1).double()).mean(dim=0)


def _by_view(labels: list[Labelled], conditions: tuple[str, ...]) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {}
    for index, label in enumerate(labels):
        if label.condition in conditions:
            groups.setdefault(label.view, []).append(index)
    return dict(sorted(groups.items()))


def check_scorable(labels: Iterable[Labelled]) -> None:
    """Refuse a test set that lacks a gallery or probes."""
    found = {label.condition for label in labels}
    probes = [condition for conditions in PROBES.values() for condition in conditions]
    for role, conditions in (("gallery", GALLERY), ("probe", probes)):
        if found.isdisjoint(conditions):
            raise InputError(
                f"the test subjects have no {role} sequence ({', '.join(conditions)}); "
                f"found {', '.join(sorted(found)[:12]) or 'no frames'}"
            )


def score_views(embeddings: Tensor, sequences: Iterable[Labelled]) -> dict[str, ViewGrid]:
    """Score embeddings [N, parts, dim], one for each of `sequences`. Returns a grid for NM, BG and CL."""
    labels = list(sequences)
    check_scorable(labels)
    if not embeddings.isfinite().all():
        raise InputError("the model gives embeddings that are not finite, so they cannot be ranked")

    def search(probes: list[int], gallery: list[int]) -> Cell:
        enrolled = [labels[index].subject for index in gallery]
        wanted = [labels[index].subject for index in probes]
        nearest = part_distances(embeddings[probes], embeddings[gallery]).argmin(dim=1).tolist()
        hits = sum(enrolled[index] == subject for index, subject in zip(nearest, wanted, strict=True))
        return Cell(len(probes), hits, invalid=sum(subject not in enrolled for subject in wanted))

    galleries = _by_view(labels, GALLERY)
    return {
        name: ViewGrid(
            {
                view: {gallery_view: search(probes, gallery) for gallery_view, gallery in galleries.items()}
                for view, probes in _by_view(labels, conditions).items()
            }
        )
        for name, conditions in PROBES.items()
    }
