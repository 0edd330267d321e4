"""Ranks a gallery's people for each probe, and decides by a calibrated threshold whether one is a match.

A person's distance from a probe is that of their nearest gallery sequence.
"""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from textwrap import indent
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gaitformer.errors import InputError
from gaitformer.evaluation.distances import distance_rows, subject_indices
from gaitformer.evaluation.embeddings_file import Embeddings
from gaitformer.evaluation.report import format_columns, read_results
from gaitformer.masks.sequence import Label
from gaitformer.runs.seen import Seen, names_of
from gaitformer.runtime.console import printable, some

# A stranger is compared with every gallery sequence, so a search accepts one more often than a pair does.
MAX_STRANGER_PERCENT = 5

RANKED_ONLY, MATCH, NO_MATCH = "ranked only", "match", "no match"
_ROUNDING = 1e-5  # of an embedding's length: batches and paths move it by less, and other frames by far more
_ROUNDING_8 = 0.2  # another precision moves it by less
_BLOCK = 2**20  # distances at a time


class Origin(NamedTuple):
    """The weights and the sampling that made an embedding."""

    weights: str
    sampling: str


class Threshold(NamedTuple):
    """A distance below which two sequences count as one person, with its measured error rates."""

    distance: float
    far: float  # percent of the pairs of two people that it accepted
    frr: float  # percent of the pairs of one person that it rejected

    def stranger_bound(self, gallery_sequences: int) -> float:
        """The most strangers, in percent, that would match someone in a gallery of this size."""
        return min(100, self.far * gallery_sequences)


def check_origin(name: object, weights: object, sampling: object, own: Origin, remedy: str) -> None:
    """Refuse a file that was made by other weights or another sampling: its distances would not compare."""
    if not weights:
        raise InputError(f"{name} does not record which weights made it; {remedy}")
    if weights != own.weights:
        raise InputError(
            f"{name} was made by other weights ({weights}, not this run's {own.weights}); {remedy}"
        )
    if sampling != own.sampling:
        raise InputError(
            f"{name} was made from {sampling}, not {own.sampling}; use --all-frames for both or neither"
        )


def read_thresholds(path: Path, own: Origin, seen: Seen | None, far: float | None) -> list[Threshold]:
    """Read a calibration's thresholds, the loosest first. With `far`, only the one for that rate."""
    results, remedy = read_results(path), "write it again with `gaitformer eval RUN --json`"
    check_origin(path, results.get("weights"), results.get("sampling"), own, remedy)
    if seen:
        _check_unseen(path, results, seen, remedy)
    try:
        rows = (results["verification"] or {"thresholds": []})["thresholds"]
        thresholds = [Threshold(*(float(row[key]) for key in ("threshold", "far", "frr"))) for row in rows]
        if not all(map(math.isfinite, sum(thresholds, ()))):
            raise ValueError
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{path} has no readable thresholds; {remedy}") from None
    if not thresholds:
        raise InputError(f"{path} has no thresholds, which need at least two people; evaluate on more")
    if not (wanted := [x for x in thresholds if far in (None, x.far)]):
        rates = ", ".join(f"{x.far:g}" for x in thresholds)
        raise InputError(f"{path} has thresholds for false-accept rates of {rates} percent, not {far:g}")
    return sorted(wanted, reverse=True)


def _check_unseen(path: Path, results: dict[str, Any], seen: Seen, remedy: str) -> None:
    """Refuse a calibration that includes training subjects, since they make the error rates too low."""
    names = results.get("unchecked_subjects")
    labels = [Label(str(name), "", "") for name in names] if isinstance(names, list) else []
    if shared := names_of(seen.among(str(results.get("protocol")), labels), labels):
        raise InputError(f"{path} includes people that this run was trained on ({some(shared)}); {remedy}")
    by_old_score = "sequences_left_out" in results and "training_subjects" not in results  # release 0.3.0
    if by_old_score and results.get("test_subjects") == "all subjects" and not seen.only_public():
        raise InputError(f"{path} may include people that this run was trained on; {remedy}")


def choose_threshold(thresholds: list[Threshold], gallery_sequences: int) -> Threshold | None:
    """The loosest threshold that keeps strangers out of a gallery of this size. None if none does."""
    safe = [x for x in thresholds if x.stranger_bound(gallery_sequences) <= MAX_STRANGER_PERCENT]
    return safe[0] if safe else None


@dataclass(frozen=True)
class Candidate:
    """One person in the ranking for a probe."""

    subject: str
    distance: float
    nearest: str  # the path of that person's nearest sequence
    too_short: bool  # whether that sequence is


@dataclass(frozen=True)
class Answer:
    """The result for one probe. `verdict` is "match", "no match" or "ranked only"."""

    probe: str
    too_short: bool
    verdict: str
    match: str | None
    ranking: list[Candidate]
    in_gallery: bool  # whether its nearest sequence is the probe itself
    start: float | None = None  # seconds, for a walk in a video
    end: float | None = None
    mirrored: bool = False  # whether these are the distances of its mirror image, which was nearer


def too_short(embeddings: Embeddings, period: int) -> list[bool]:
    """For each sequence, whether it is shorter than one step, which is half a gait cycle."""
    return [2 * count < period for count in embeddings.frames or [period] * len(embeddings.labels)]


def rank_people(
    probes: Embeddings,
    gallery: Embeddings,
    top: int,
    threshold: Threshold | None,
    period: int,
    device: torch.device,
) -> list[Answer]:
    people = subject_indices(gallery.labels, device)
    short_gallery, short_probes, answers = too_short(gallery, period), too_short(probes, period), []
    every = list(range(len(probes.labels))), list(range(len(people)))
    for chunk, rows in distance_rows(probes.values, *every, device, gallery.values):
        sizes = probes.values[chunk].norm(dim=2).mean(dim=1).tolist()
        nearest = (
            pair for block in rows.split(_BLOCK // len(people) + 1) for pair in _nearest(block, people, top)
        )
        for index, size, pairs in zip(chunk, sizes, nearest, strict=True):
            ranking = [
                Candidate(gallery.labels[x].subject, distance, gallery.labels[x].path, short_gallery[x])
                for distance, x in pairs
            ]
            best, path = ranking[0], probes.labels[index].path
            verdict = MATCH if threshold and best.distance < threshold.distance else NO_MATCH
            answers.append(
                Answer(
                    path,
                    short_probes[index],
                    verdict if threshold else RANKED_ONLY,
                    best.subject if verdict == MATCH else None,
                    ranking,
                    best.distance <= size * (_ROUNDING_8 if path == best.nearest else _ROUNDING),
                )
            )
    return answers


def _nearest(rows: Tensor, people: Tensor, top: int) -> Iterator[list[tuple[float, int]]]:
    """For each row of distances, yield the `top` nearest people as (distance, gallery index) pairs."""
    count, owners = int(people.max()) + 1, people.expand_as(rows)
    least = rows.new_full((len(rows), count), torch.inf).scatter_reduce_(1, owners, rows, "amin")
    columns = torch.arange(len(people), device=rows.device).where(
        rows == least.gather(1, owners), len(people)
    )
    places = columns.new_full(least.shape, len(people)).scatter_reduce_(1, owners, columns, "amin")
    distances, chosen = least.topk(min(top, count), largest=False)
    for own, where in zip(distances.tolist(), places.gather(1, chosen).tolist(), strict=True):
        yield sorted(zip(own, where, strict=True))


class Identification(NamedTuple):
    """The result of `identify`. It prints as the command's table."""

    answers: list[Answer]  # in the probes' order
    threshold: Threshold | None
    people: list[str]  # of the gallery
    gallery_sequences: int
    skipped: list[str]
    too_loose: Threshold | None = None  # the calibration's strictest, if even that would let strangers in
    sides: int = 1  # 2 if mirror images were tried too, which doubles a stranger's chances

    def to_json(self) -> dict[str, Any]:
        threshold = self.threshold and self.threshold._asdict()
        return {
            "gallery": {"people": len(self.people), "sequences": self.gallery_sequences},
            "threshold": threshold,
            "probes": list(map(asdict, self.answers)),
            "skipped": self.skipped,
        }

    def __str__(self) -> str:
        return "\n\n".join([*map(_format_answer, self.answers), self._meaning()])

    def _meaning(self) -> str:
        searched = self.sides * self.gallery_sequences
        if loose := self.too_loose:
            return (
                f"This only ranks: against {self.gallery_sequences:,} gallery sequences, even the strictest "
                f"threshold could match {loose.stranger_bound(searched):.3g}% of strangers. "
                f"Calibrate on more people, or accept that with --far {loose.far:g}."
            )
        if self.threshold is None:
            return (
                "This only ranks: a stranger has a nearest person too. To tell a match from no match, "
                "give --calibration the JSON of `gaitformer eval`."
            )
        distance, far, frr = self.threshold
        bound = self.threshold.stranger_bound(searched)
        advice = " That is high: choose a lower --far." if bound > MAX_STRANGER_PERCENT else ""
        return (
            f"A match is a distance below {distance:.4g}. In calibration, that accepted up to {far:g}% of "
            f"the pairs of two people, and rejected {frr:.1f}% of the pairs of one.\n"
            f"Against {self.gallery_sequences:,} gallery sequences, up to {bound:.3g}% of strangers match "
            f"someone.{advice}"
        )


def _format_answer(answer: Answer) -> str:
    def flag(is_short: bool) -> str:
        return "  [too short to show a step]" if is_short else ""

    mirrored = "  [mirrored]" if answer.mirrored else ""
    verdict = f"match: {answer.match}" if answer.verdict == MATCH else answer.verdict
    times = "" if answer.start is None else f" ({answer.start:.2f} s to {answer.end:.2f} s)"
    lines = [f"{answer.probe}{times}: {verdict}{flag(answer.too_short)}{mirrored}"]
    if answer.in_gallery:
        lines.append("  This probe is also in the gallery, so it has found itself. That tests nothing.")
    rows = [["Rank", "Person", "Distance", "Nearest sequence"]]
    for rank, x in enumerate(answer.ranking, start=1):
        rows.append(
            [str(rank), printable(x.subject), f"{x.distance:.4f}", printable(x.nearest) + flag(x.too_short)]
        )
    return "\n".join([*map(printable, lines), indent(format_columns(rows, left=(1, 3), gap="  "), " ")])
