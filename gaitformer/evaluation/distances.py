"""The distance between two sequences, for many at a time and in bounded memory."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gaitformer.data.sequence import Label, subject_id
from gaitformer.evaluation.report import Report, format_columns

_RESULT_ELEMENTS = 2**25  # 256 MiB
_TILE_ELEMENTS = {"cpu": 2**19, "cuda": 2**25}  # on a CPU, a tile stays in cache

FALSE_ACCEPT_PERCENTS = (10, 1, 0.1, 0.01, 0.001, 0.0001)
_SHIFT = 11  # a bin is an fp32 number without its last bits: at most 2^-12 of its value wide
_BINS = 2 ** (31 - _SHIFT)
_BLOCK = 2**20


def part_distances(probes: Tensor, gallery: Tensor) -> Tensor:
    """[A, parts, dim], [B, parts, dim] -> [A, B]: the mean over parts of Euclidean distances, in fp64."""
    total = probes.new_zeros(len(probes), len(gallery), dtype=torch.float64)
    for part in range(probes.shape[1]):
        total += torch.cdist(probes[:, part].double(), gallery[:, part].double())
    return total.div_(probes.shape[1])


def distance_rows(
    embeddings: Tensor,
    probes: list[int],
    gallery: list[int],
    device: torch.device,
    known: Tensor | None = None,
) -> Iterator[tuple[list[int], Tensor]]:
    """Some of `probes` at a time, with their distances to all of `gallery`, which last until the next ones.

    Both are indices into `embeddings` [N, parts, dim], of which no large copy is made. With `known`,
    the gallery's are into that.
    """
    known = embeddings if known is None else known
    height = max(1, min(len(probes), 1024, _RESULT_ELEMENTS // len(gallery)))
    width = max(32, _TILE_ELEMENTS[device.type] // max(height, embeddings[0].numel() // 16))
    columns, rows = (
        torch.tensor(gallery),
        torch.empty(height, len(gallery), dtype=torch.float64, device=device),
    )
    for first in range(0, len(probes), height):
        chunk = probes[first : first + height]
        own = embeddings[chunk].to(device, torch.float64)
        for start in range(0, len(gallery), width):
            others = known[columns[start : start + width]].to(device)
            rows[: len(chunk), start : start + width] = part_distances(own, others)
        yield chunk, rows[: len(chunk)]


class Comparisons:
    """Gives distances between sequences, and counts them by whether the two are of one subject."""

    def __init__(self, embeddings: Tensor, labels: list[Label], device: torch.device) -> None:
        self.embeddings, self.labels, self.device = embeddings, labels, device
        numbers: dict[str, int] = {}
        subjects = [numbers.setdefault(subject_id(label.subject), len(numbers)) for label in labels]
        self._subjects = torch.tensor(subjects, device=device)
        self._all, self._same = torch.zeros(2, _BINS, dtype=torch.int64, device=device)

    def rows(self, probes: list[int], gallery: list[int]) -> Iterator[tuple[list[int], Tensor]]:
        """As `distance_rows`. A sequence's distance to itself is not counted."""
        columns = torch.tensor(gallery, device=self.device)
        subjects, height = self._subjects[columns], max(1, _BLOCK // len(gallery))
        for chunk, rows in distance_rows(self.embeddings, probes, gallery, self.device):
            own = torch.tensor(chunk, device=self.device)
            for indices, block in zip(own.split(height), rows.split(height), strict=True):
                bins = block.float().view(torch.int32).bitwise_right_shift_(_SHIFT).bitwise_and_(_BINS - 1)
                row, column = (self._subjects[indices, None] == subjects).nonzero(as_tuple=True)
                itself, same = indices[row] == columns[column], bins[row, column]
                _count(self._all, bins.flatten(), 1)
                _count(self._all, same[itself], -1)
                _count(self._same, same[~itself], 1)
            yield chunk, rows

    def error_rates(self) -> dict[str, Any] | None:
        """In percent. None unless there are pairs of both kinds."""
        # Below each bin's lower edge
        same, other = ((x.cumsum(0) - x).cpu() for x in (self._same, self._all - self._same))
        genuine, impostor = int(self._same.sum()), int(self._all.sum() - self._same.sum())
        if not (genuine and impostor):
            return None
        accepts, rejects = 100 * other.double() / impostor, 100 * (genuine - same).double() / genuine
        equal = int((accepts - rejects).abs().argmin())
        allowed = {x: count for x in FALSE_ACCEPT_PERCENTS if (count := impostor // round(100 / x))}
        # The strictest accepts none. One more pair would be the nearest of all with this chance.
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


def _count(counts: Tensor, bins: Tensor, sign: int) -> None:
    if len(bins):
        first = int(bins.min())
        found = torch.bincount(bins - first)
        counts[first : first + len(found)] += sign * found


def _edge(index: int) -> float:
    return torch.tensor(index << _SHIFT, dtype=torch.int32).view(torch.float32).item()


def with_error_rates(report: Report, rates: dict[str, Any] | None) -> Report:
    lines = [report.text]
    if rates:
        lines.append(
            f"Verification, on {rates['same_person_pairs']:,} pairs of one person and "
            f"{rates['other_pairs']:,} of two.\n"
            f"The equal-error rate is {rates['eer']:.2f}%, at a distance of {rates['eer_threshold']:.4g}."
        )
        rows = [[f"{x['far']:g}%", f"{x['frr']:.1f}%", f"{x['threshold']:.4g}"] for x in rates["thresholds"]]
        header = ["False accepts", " False rejects", " Threshold"]
        lines.append(format_columns([header, *rows]))
    return replace(report, text="\n".join(lines), json=report.json | {"verification": rates})
