"""Cuts a track into walks: stretches in one direction, of the frames that show one whole body."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from gaitformer.masks.blobs import LIKE_A_PERSON
from gaitformer.masks.videos import RATE
from gaitformer.video.tracks import OVERLAPPING, Sighting, Track

MISSHAPEN, STANDING = "incomplete or misshapen", "standing or turning"
MIN_SPAN, MIN_FRAMES = 18, 8  # of a walk: more than a step, also from a slow camera

_MAX_BULK = 0.36  # area over height squared: one person has about 0.18
_MORE_BULK, _LESS_BULK, _OTHER_HEIGHT = 1.4, 0.55, 0.15  # than usual
_WINDOW = 10  # frames on either side
_DEPTH = 3  # a change of height by 1% counts as a way of 3% of the height
_MIN_SPEED = 0.2  # heights a second
_TURN = np.cos(np.radians(75))
_MIN_SWING = 0.3  # of the legs' area, which differs between frames
_RUNNING_SPEED, _RUNNING_STEPS = 1.12, 2.3  # heights and steps a second: about 1.9 m/s


class Pass(NamedTuple):
    """A stretch of one track."""

    sightings: list[Sighting]
    direction: str
    left_out: dict[str, int]  # frames, by their reason
    running: bool


def is_person(track: Track) -> bool:
    """Whether a track has a person's shape for some time, unlike a car, a dog or a change of light."""
    return 3 * sum(x.likeness >= LIKE_A_PERSON for x in track.sightings) > max(len(track.sightings), MIN_SPAN)


def passes(track: Track) -> tuple[list[Pass], Counter[str]]:
    """Cut a track into walks, and count the frames that are in none by their reason."""
    reasons = dict.fromkeys(track.overlapped, OVERLAPPING) | _unusable(track.sightings)
    whole = [x for x in track.sightings if x.number not in reasons]
    pieces = []
    for piece in _straight_pieces(whole) if len(whole) >= MIN_FRAMES else []:
        if len(piece) >= MIN_FRAMES and piece[-1].number - piece[0].number + 1 >= MIN_SPAN:
            pieces.append(piece)
        else:
            reasons |= dict.fromkeys((x.number for x in piece), "too short a walk")
    kept = {x.number for piece in pieces for x in piece}
    other = STANDING if len(whole) >= MIN_FRAMES else "too short a walk"
    reasons = {x.number: other for x in whole if x.number not in kept} | reasons
    middles = [(a[-1].number + b[0].number) / 2 for a, b in pairwise(pieces)]
    found = []
    for piece, (start, end) in zip(pieces, pairwise([-1, *middles, np.inf]), strict=False):
        left_out = Counter(reason for number, reason in reasons.items() if start < number <= end)
        found.append(Pass(piece, _direction(piece), dict(left_out), _is_running(piece)))
    return found, Counter(reasons.values())


def _unusable(sightings: list[Sighting]) -> dict[int, str]:
    reasons = {x.number: x.problem for x in sightings if x.problem}
    if not (rest := [x for x in sightings if not x.problem]):
        return reasons
    heights = np.array([x.box.height for x in rest])
    usual = _rolling(heights, 2 * _WINDOW, 50)
    bulks = np.array([x.area for x in rest]) / usual**2
    # Two who come in as one figure may stay one for most of the track. Once apart, they show a person's bulk.
    apart = bulks[[x.company for x in rest]]
    one = min(np.median(bulks), np.median(apart) if len(apart) >= MIN_FRAMES else np.inf)
    for sighting, bulk, change in zip(rest, bulks, heights / usual - 1, strict=True):
        if bulk > min(_MORE_BULK * one, _MAX_BULK):
            reasons[sighting.number] = OVERLAPPING
        elif bulk < _LESS_BULK * one or abs(change) > _OTHER_HEIGHT:
            reasons[sighting.number] = MISSHAPEN
    return reasons


def _rolling(values: NDArray[Any], reach: int, percentile: float) -> NDArray[np.float64]:
    windows = sliding_window_view(np.pad(values, reach, "symmetric"), 2 * reach + 1)
    return np.asarray(np.percentile(windows, percentile, axis=1))


def _velocities(sightings: list[Sighting]) -> NDArray[np.float64]:
    """Return velocities [N, 2] in body heights a second: to the right, and towards the camera."""
    numbers, centres = np.array([(x.number, x.centre) for x in sightings]).T
    heights = _rolling(np.array([x.box.height for x in sightings]), _WINDOW, 50)
    first = numbers.searchsorted(numbers - _WINDOW)
    last = numbers.searchsorted(numbers + _WINDOW, "right") - 1
    ways = (centres[last] - centres[first]) / heights, _DEPTH * np.log(heights[last] / heights[first])
    return np.stack(ways, axis=1) * RATE / np.maximum(numbers[last] - numbers[first], _WINDOW)[:, None]


def _straight_pieces(sightings: list[Sighting]) -> Iterator[list[Sighting]]:
    """Split a track where the person stops or turns. If the camera follows, only the legs move."""
    velocities = _velocities(sightings)
    speeds = np.linalg.norm(velocities, axis=1)
    if np.percentile(speeds, 80) < _MIN_SPEED:
        moving, velocities = _swing(sightings) > _MIN_SWING, 0 * velocities
    else:
        moving = speeds > max(_MIN_SPEED / 2, 0.22 * np.percentile(speeds, 80))
    for moves, group in groupby(range(len(sightings)), lambda index: moving[index]):
        piece: list[Sighting] = []
        heading = np.zeros(2)
        for index in group if moves else ():
            if heading @ velocities[index] < _TURN * np.linalg.norm(heading) * speeds[index]:
                yield piece
                piece, heading = [], np.zeros(2)
            piece.append(sightings[index])
            heading += velocities[index]
        yield piece


def _legs(sightings: list[Sighting]) -> NDArray[np.bool_]:
    """Return the lowest third of each body as [N, 12, 32], centred on its trunk."""
    legs = []
    for x in sightings:
        scale = 36 / x.box.height
        matrix = np.array([[scale, 0, 16 - scale * (x.centre - x.box.left)], [0, scale, -24]])
        legs.append(cv2.warpAffine(x.mask(), matrix, (32, 12)) > 127)
    return np.stack(legs)


def _swing(sightings: list[Sighting]) -> NDArray[np.float64]:
    legs = _legs(sightings)
    changes = (legs ^ np.roll(legs, 5, axis=0)).sum(axis=(1, 2)) / np.maximum(legs.sum(axis=(1, 2)), 1)
    return _rolling(changes, _WINDOW, 50)


def _is_running(sightings: list[Sighting]) -> bool:
    if np.median(abs(_velocities(sightings)[:, 0])) < _RUNNING_SPEED:
        return False
    spread = (_legs(sightings) * abs(np.arange(32) - 16)).sum(axis=(1, 2))
    seconds, rates = np.array([x.number for x in sightings]) / RATE, np.arange(1.2, 4, 0.05)
    strengths = abs(np.exp(2j * np.pi * rates[:, None] * seconds) @ (spread - spread.mean()))
    return bool(rates[strengths.argmax()] >= _RUNNING_STEPS)


def _direction(sightings: list[Sighting]) -> str:
    across, nearer = _velocities(sightings).mean(axis=0)
    if max(abs(across), abs(nearer)) < _MIN_SPEED / 2:
        return "in place"
    if abs(across) >= abs(nearer):
        return "to the right" if across > 0 else "to the left"
    return "towards the camera" if nearer > 0 else "away from the camera"
