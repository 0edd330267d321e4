"""The distance below which two sequences are taken for one person, from an evaluation's error rates."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from gaitformer.console import some
from gaitformer.data.seen import Seen, names_of
from gaitformer.data.sequence import Label
from gaitformer.errors import InputError
from gaitformer.evaluation.report import read_results

# A stranger is compared with every gallery sequence, so a search accepts one more often than a pair does.
MAX_STRANGER_PERCENT = 5


class Origin(NamedTuple):
    """What made an embedding."""

    weights: str
    sampling: str


class Threshold(NamedTuple):
    distance: float
    far: float  # percent of the pairs of two people that it accepted
    frr: float  # percent of the pairs of one person that it rejected

    def stranger_bound(self, gallery_sequences: int) -> float:
        """At most this percent of strangers match someone, if they are like the people it was measured on."""
        return min(100, self.far * gallery_sequences)


def check_origin(name: object, weights: object, sampling: object, own: Origin, remedy: str) -> None:
    """Distances mean nothing between other weights, and shift with the sampling."""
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
    """Those for the false-accept rate `far`, or all, the loosest first."""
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
    """Training subjects are easier than others. `score` cannot leave them out if its file names none."""
    names = results.get("unchecked_subjects")
    labels = [Label(str(name), "", "") for name in names] if isinstance(names, list) else []
    if shared := names_of(seen.among(str(results.get("protocol")), labels), labels):
        raise InputError(f"{path} includes people that this run was trained on ({some(shared)}); {remedy}")
    by_old_score = "sequences_left_out" in results and "training_subjects" not in results  # release 0.3.0
    if by_old_score and results.get("test_subjects") == "all subjects" and not seen.only_public():
        raise InputError(f"{path} may include people that this run was trained on; {remedy}")


def choose_threshold(thresholds: list[Threshold], gallery_sequences: int) -> Threshold | None:
    """The loosest that keeps strangers out of a gallery of this size, if any does."""
    safe = [x for x in thresholds if x.stranger_bound(gallery_sequences) <= MAX_STRANGER_PERCENT]
    return safe[0] if safe else None
