"""Frame numbers, from the names of files."""

import re
from itertools import pairwise
from statistics import median

import numpy as np
from numpy.typing import NDArray

from gaitformer.errors import InputError

MAX_FRAMES = 100_000
_HALF_A_PERIOD = 15
_MAX_SPAN = 2**31


def check_frame_count(where: str, count: int) -> None:
    if count > MAX_FRAMES:
        raise InputError(f"{where} has {count:,} frames, over the limit of {MAX_FRAMES:,} for one sequence")


def numbers_in(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d{1,40}", name.rpartition(".")[0])]


def number_files(where: str, names: list[str]) -> list[int]:
    """The last number in each name; or, where all names end alike (7_cam2.png), the last that differs."""
    numbers = [numbers_in(name) for name in names]
    place = -1
    while len(names) > 1 and len({own[place] for own in numbers}) == 1 and min(map(len, numbers)) > -place:
        place -= 1
    seen: dict[int, str] = {}
    for name, own in zip(names, numbers, strict=True):
        if (twin := seen.setdefault(own[place], name)) != name:
            raise InputError(
                f"{where}: {twin} and {name} have the same frame number; a folder is one sequence"
            )
    return list(seen)


def from_zero(kept: list[int], every: list[int]) -> NDArray[np.int64]:
    """Count `kept`, some of the rising numbers `every`, from their first. Time stamps give only the order."""
    steps = [b - a for a, b in pairwise(every)]
    if steps and (median(steps) > _HALF_A_PERIOD or sum(steps) > _MAX_SPAN):
        order = {number: index for index, number in enumerate(every)}
        kept = [order[number] for number in kept]
    return np.array([number - kept[0] for number in kept], np.int64)
