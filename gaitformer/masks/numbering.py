"""Works out frame numbers from file names, or from a video's timestamps."""

import re
from collections.abc import Sequence
from decimal import Decimal
from itertools import accumulate, pairwise
from statistics import median, median_low

from gaitformer.errors import InputError

MAX_FRAMES = 100_000
_HALF_A_PERIOD = 15
_MAX_SPAN = 2**31

_DIGITS = re.compile(r"\d{1,40}")
_CLOCK = re.compile(r"(\d\d?)[-_:.h]?([0-5]\d)[-_:.m]?([0-5]\d)[-_:.,s](\d{2,9})\D*$")
_DECIMAL = re.compile(r"(?<!\d)(\d{1,20})(?:[.,](\d{1,20}))?")

Position = int | Decimal  # of a frame in its walk: a count, or a time in seconds


def check_frame_count(where: str, count: int) -> None:
    if count > MAX_FRAMES:
        raise InputError(f"{where} has {count:,} frames, over the limit of {MAX_FRAMES:,} for one sequence")


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def numbers_in(name: str) -> list[int]:
    return list(map(int, _DIGITS.findall(_stem(name))))


def number_files(names: list[str]) -> Sequence[Position]:
    """The position of each file in its walk. Every name must have a number in it."""
    columns = _varying([numbers_in(name) for name in names])
    positions: Sequence[Position] = [0] * len(names)
    if columns:
        positions = _seconds(names) or _counter(names, columns)
    seen: dict[Position, str] = {}
    for name, position in zip(names, positions, strict=True):
        if (twin := seen.setdefault(position, name)) != name:
            raise InputError(f"{twin} and {name} have the same frame number; a folder is one sequence")
    return positions


def _varying(rows: list[list]) -> list[tuple]:
    """The columns of `rows` that are not constant, from the last to the first."""
    return [column for column in zip(*map(reversed, rows), strict=False) if len(set(column)) > 1]


def _steps(positions: Sequence[Position]) -> list:
    return [later - earlier for earlier, later in pairwise(sorted(positions))]


def _is_regular(column: Sequence[int]) -> bool:
    steps = _steps(column)
    return min(steps) > 0 and 2 * steps.count(median_low(steps)) > len(steps)


def _counter(names: list[str], columns: list[tuple[int, ...]]) -> Sequence[Position]:
    """Choose which of the numbers that vary between the names counts the frames. Usually it is the last."""
    last = columns[0]
    by_last = [row[:0:-1] for row in sorted(zip(*columns, strict=True))]
    if _is_regular(last) or (by_last == sorted(by_last) and (len(columns) == 1 or min(_steps(last)) > 0)):
        return last
    if all(clocks := [_CLOCK.search(_stem(name)) for name in names]):
        times = [clock.groups() for clock in clocks if clock]
        if len({len(time[-1]) for time in times}) == 1:
            return [3600 * int(h) + 60 * int(m) + Decimal(f"{s}.{part}") for h, m, s, part in times]
    if counters := list(filter(_is_regular, columns)):  # as in frame7_score93.png
        return counters[0]
    if min(_steps(last)) == 0:
        return last
    raise InputError(
        f"several numbers change between names such as {names[0]} and {names[-1]}, so the order of the "
        "frames is unclear; name each by its frame number"
    )


def _seconds(names: list[str]) -> list[Decimal]:
    """Read times from names such as 0.96.png, 1.png and 1.04.png. Empty if the names are not times."""
    if not any(re.search(r"\d[.,]\d", _stem(name)) for name in names[:2] + names[-2:]):
        return []
    columns = _varying([_DECIMAL.findall(_stem(name)) for name in names])
    if len(columns) != 1 or not any(part for _, part in columns[0]):
        return []
    wholes, parts = zip(*columns[0], strict=True)
    if len(set(wholes)) == 1 and all(parts) and min(steps := _steps(list(map(int, parts)))) > 0:
        # The dot may only stand before a count, as in walk1.9.png and walk1.10.png.
        in_a_word = int(wholes[0]) and re.search(rf"[^\W\d_]{wholes[0]}[.,]", names[0])
        unpadded = len(set(map(len, parts))) > 1 and any(part.endswith("0") and int(part) for part in parts)
        if in_a_word or unpadded or median(steps) == 1:
            return []
    return [Decimal(f"{whole}.{part}") for whole, part in columns[0]]


def frame_numbers(positions: Sequence[Position]) -> list[int]:
    """Turn rising positions into frame numbers from 0. Gaps are kept, unless the steps are irregular."""
    if not (steps := _steps(positions)):
        return [0] * len(positions)
    if isinstance(positions[0], Decimal):
        frames = [step / (median_low(steps) or 1) for step in steps]
        steps = list(map(round, frames))
        regular = min(steps) > 0 and all(4 * abs(a - b) < 1 for a, b in zip(frames, steps, strict=True))
    else:
        regular = median(steps) <= _HALF_A_PERIOD
    return [0, *accumulate(steps)] if regular and sum(steps) <= _MAX_SPAN else list(range(len(positions)))
