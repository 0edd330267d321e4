"""Distances between embeddings, computed in bounded memory, and the ranks and error rates that follow."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gaitformer.errors import InputError
from gaitformer.masks.sequence import Label, subject_id

FALSE_ACCEPT_PERCENTS = (10, 1, 0.1, 0.01, 0.001, 0.0001)
_RESULT_ELEMENTS = 2**25  # 256 MiB
_TILE_ELEMENTS = {"cpu": 2**19, "cuda": 2**25}  # on a CPU, a tile stays in cache
_SHIFT = 11  # a histogram bin is an fp32 number without its last bits: at most 2^-12 of its value wide
_BINS = 2 ** (31 - _SHIFT)
_BLOCK = 2**20  # distances that are binned at a time

Cameras = Sequence[object] | None


def all_finite(embeddings: Tensor) -> bool:
    """Whether all values are finite. It checks a few rows at a time, to save memory."""
    return all(chunk.isfinite().all() for chunk in embeddings.split(1024))


def part_distances(probes: Tensor, gallery: Tensor) -> Tensor:
    """[A, parts, dim], [B, parts, dim] -> [A, B]: the mean over parts of Euclidean distances, in fp64."""
    total = probes.new_zeros(len(probes), len(gallery), dtype=torch.float64)
    for part in range(probes.shape[1]):
        total += torch.cdist(probes[:, part].double(), gallery[:, part].double())
    return total.div_(probes.shape[1])


def distance_rows(
    embeddings: Tensor, probes: list[int], gallery: list[int], device: torch.device, known: Tensor
) -> Iterator[tuple[list[int], Tensor]]:
    """Yield a chunk of `probes` at a time, with its distances [chunk, gallery] to the whole gallery.

    `probes` index `embeddings`, and `gallery` indexes `known`. Both are [N, parts, dim], and neither is
    copied whole. Each chunk's distances overwrite those of the chunk before.
    """
    height = max(1, min(len(probes), 1024, _RESULT_ELEMENTS // len(gallery)))
    width = max(32, _TILE_ELEMENTS[device.type] // max(height, known[0].numel() // 16))
    columns = torch.tensor(gallery)
    rows = torch.empty(height, len(gallery), dtype=torch.float64, device=device)
    for first in range(0, len(probes), height):
        chunk = probes[first : first + height]
        own = embeddings[chunk].to(device, torch.float64)
        for start in range(0, len(gallery), width):
            others = known[columns[start : start + width]].to(device)
            rows[: len(chunk), start : start + width] = part_distances(own, others)
        yield chunk, rows[: len(chunk)]


def subject_indices(labels: list[Label], device: torch.device) -> Tensor:
    """Number the subjects from 0, and return the number [N] of each sequence's subject."""
    numbers: dict[str, int] = {}
    return torch.tensor(
        [numbers.setdefault(subject_id(x.subject), len(numbers)) for x in labels], device=device
    )


class Comparisons:
    """Searches among labelled embeddings [N, parts, dim]. `probes` and `gallery` are always indices of them.

    Each distance that a protocol asks for is also counted into a histogram, by whether the two sequences
    show the same subject. `error_rates` reads the histograms, so no distance is kept or computed twice.
    Pass `counted=False` to leave a search out of them.
    """

    def __init__(self, embeddings: Tensor, labels: list[Label], device: torch.device) -> None:
        if not all_finite(embeddings):
            raise InputError("some embeddings are not finite, so they cannot be ranked")
        self.embeddings, self.labels, self.device = embeddings, labels, device
        self._subjects = subject_indices(labels, device)
        self._all, self._same = torch.zeros(2, _BINS, dtype=torch.int64, device=device)

    def rows(self, probes: list[int], gallery: list[int], counted: bool = True) -> Iterator[Tensor]:
        """Yield each probe's distances [gallery]. A row is valid until the next one is asked for."""
        return (row for rows in self._chunks(probes, gallery, counted) for row in rows)

    def first_matches(
        self, probes: list[int], galleries: list[list[int]], counted: bool = True
    ) -> NDArray[np.int64]:
        """Search each gallery on its own, and return the ranks [probes, galleries] of the first matches.

        Ranks count from 1, and 0 means that the gallery lacks the probe's subject. Of two sequences at the
        same distance, the earlier in the gallery ranks first.
        """
        found = np.zeros((len(probes), len(galleries)), np.int64)
        if not found.size:
            return found
        sizes, gallery, done = list(map(len, galleries)), [x for own in galleries for x in own], 0
        subjects = self._subjects[gallery]
        for rows in self._chunks(probes, gallery, counted):
            same = self._subjects[probes[done : done + len(rows)], None] == subjects
            ranks = list(map(_first_match, rows.split(sizes, dim=1), same.split(sizes, dim=1)))
            found[done : done + len(rows)] = torch.stack(ranks, dim=1).cpu().numpy()
            done += len(rows)
        return found

    def match_ranks(
        self, probes: list[int], gallery: list[int], counted: bool = True, cameras: Cameras = None
    ) -> list[list[int]]:
        """For each probe, the ranks of its subject's gallery sequences, in rising order and from 1.

        A tie counts against the match. A probe that is in the gallery too is never matched with itself.
        Given each sequence's camera, nor is it matched with its subject's sequences from the same camera.
        """
        return [_ranks(*search) for search in self._searches(probes, gallery, counted, cameras)]

    def match_ranks_by_view(self, probes: list[int], gallery: list[int]) -> Iterator[list[list[int]]]:
        """For each probe, `match_ranks` without the gallery sequences of its own view, and with them."""
        labels, numbers = self.labels, dict[str, int]()
        views = [numbers.setdefault(labels[index].view, len(numbers)) for index in gallery]
        columns = torch.tensor(views, device=self.device)
        for probe, (row, matches, own) in zip(probes, self._searches(probes, gallery), strict=True):
            view = numbers.get(labels[probe].view, -1) if labels[probe].view else -1
            elsewhere = [place for place in matches if views[place] != view]
            yield [
                _ranks(row.masked_fill(columns == view, torch.inf), elsewhere, own),
                _ranks(row, matches, own),
            ]

    def _searches(
        self, probes: list[int], gallery: list[int], counted: bool = True, cameras: Cameras = None
    ) -> Iterator[tuple[Tensor, list[int], list[int]]]:
        """Yield each probe's distances, the places of its matches in the gallery, and all its subject's."""
        subjects, places = self._subjects.tolist(), dict[int, list[int]]()
        sources = cameras or range(len(subjects))
        for place, index in enumerate(gallery):
            places.setdefault(subjects[index], []).append(place)
        for probe, row in zip(probes, self.rows(probes, gallery, counted), strict=True):
            own = places.get(subjects[probe], [])
            yield row, [place for place in own if sources[gallery[place]] != sources[probe]], own

    def _chunks(self, probes: list[int], gallery: list[int], counted: bool = True) -> Iterator[Tensor]:
        columns = torch.tensor(gallery, device=self.device)
        subjects, height = self._subjects[columns], max(1, _BLOCK // len(gallery))
        for chunk, rows in distance_rows(self.embeddings, probes, gallery, self.device, self.embeddings):
            own = torch.tensor(chunk, device=self.device)
            for indices, block in zip(own.split(height), rows.split(height), strict=True) if counted else ():
                bins = block.float().view(torch.int32).bitwise_right_shift_(_SHIFT).bitwise_and_(_BINS - 1)
                row, column = (self._subjects[indices, None] == subjects).nonzero(as_tuple=True)
                itself, same = indices[row] == columns[column], bins[row, column]
                _count(self._all, bins.flatten(), 1)
                _count(self._all, same[itself], -1)  # a sequence and itself are no pair
                _count(self._same, same[~itself], 1)
            yield rows

    def error_rates(self) -> dict[str, Any] | None:
        """The equal-error rate and thresholds of the counted pairs, in percent. None without both kinds.

        A threshold is the edge of a bin and accepts the distances below it, so its rates are exact counts.
        """
        same, other = (
            (x.cumsum(0) - x).cpu() for x in (self._same, self._all - self._same)
        )  # below each bin
        genuine, impostor = int(self._same.sum()), int(self._all.sum() - self._same.sum())
        if not (genuine and impostor):
            return None
        accepts, rejects = 100 * other.double() / impostor, 100 * (genuine - same).double() / genuine
        equal = int((accepts - rejects).abs().argmin())
        allowed = {x: count for x in FALSE_ACCEPT_PERCENTS if (count := impostor // round(100 / x))}
        # The strictest threshold accepts no impostor. One more impostor would pass it with this chance.
        allowed[float(f"{100 / (impostor + 1):.2g}")] = 0
        thresholds = []
        for percent, count in allowed.items():
            last = int(torch.searchsorted(other, count, right=True)) - 1
            thresholds.append({"far": percent, "frr": rejects[last].item(), "threshold": _edge(last)})
        return {
            "same_person_pairs": genuine,
            "other_pairs": impostor,
            "eer": (accepts[equal] + rejects[equal]).item() / 2,
            "eer_threshold": _edge(equal),
            "thresholds": thresholds,
        }


def _first_match(distances: Tensor, same: Tensor) -> Tensor:
    nearest, place = distances.masked_fill(~same, torch.inf).min(dim=1, keepdim=True)
    earlier = torch.arange(distances.shape[1], device=place.device) < place
    rivals = (distances < nearest) | ((distances == nearest) & earlier)
    return (rivals.sum(dim=1) + 1) * same.any(dim=1)


def _ranks(row: Tensor, matches: list[int], own: list[int]) -> list[int]:
    """Rank the distances at `matches` among those that are not at `own`. This overwrites `row`."""
    if not matches:
        return []
    distances = row[matches].sort().values
    row[own] = torch.inf
    rivals = torch.bucketize(row[row <= distances[-1]], distances).bincount(minlength=len(distances))
    return (rivals + 1).cumsum(dim=0).tolist()


def _count(counts: Tensor, bins: Tensor, sign: int) -> None:
    if len(bins):
        first = int(bins.min())
        found = torch.bincount(bins - first)
        counts[first : first + len(found)] += sign * found


def _edge(index: int) -> float:
    return torch.tensor(index << _SHIFT, dtype=torch.int32).view(torch.float32).item()
