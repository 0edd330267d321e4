"""Works out which axis of an array of masks is time, which is height and which is width.

Each possible order is judged by whether its frames show an upright person.
"""

from collections.abc import Iterator
from fractions import Fraction
from itertools import islice, permutations
from typing import NamedTuple

import cv2
import numpy as np

from gaitformer.data.alignment import ALIGNED_SHAPES, Frames, are_aligned
from gaitformer.data.blobs import MAX_BULK, MIN_BULK, Figure, figures_in, has_head, picture_in, weight
from gaitformer.data.images import sides_fit
from gaitformer.errors import InputError

_MIN_FRAMES = 5  # a shorter axis, anywhere but first, holds colours or coordinates
_SAMPLED_FRAMES = 24
_ENOUGH = 3  # frames with a person settle it for a short walk in the usual order
_CAMERAS = {Fraction(x) for x in ("1", "4/3", "3/2", "5/4", "16/9", "16/10", "352/240", "352/288", "854/480")}

_MIN_HEIGHT = 12  # pixels
_LINES = 0.05  # a line across the picture, or a pole, covers at most this share of its rows or columns
_MIN_LIKENESS = 0.3
# The feet's share of the body varies by 0.1 to 0.25 of itself between real frames, and by over 0.4 between
# columns taken over time, since a foot stands still in some columns and swings past the others.
_STEADY_FEET, _FEET_MARGIN = 0.25, 0.2


class _Sighting(NamedTuple):
    """What one frame shows."""

    upright: bool = False  # a figure of a person's build, whose head a clock or a poor mask may hide
    person: bool = False  # the largest figure is upright and has a head
    feet: float | None = None  # the share of the largest figure in its lowest sixth, if it is in full view


class _Order(NamedTuple):
    """The array in one order of its axes, and what its frames then show."""

    frames: Frames
    upright: float = 0.0  # a share of the frames
    people: float = 0.0
    feet_spread: float = np.nan  # NaN, which fails every comparison, if too few frames show the feet

    @property
    def is_filmed(self) -> bool:
        """Whether the frames have a camera's proportions, and some show an upright figure."""
        short, long = sorted(self.frames.shape[1:])
        return self.upright >= 1 / 4 and Fraction(long, short) in _CAMERAS

    def has_steadier_feet(self, other: "_Order") -> bool:
        return self.feet_spread < _STEADY_FEET and other.feet_spread > self.feet_spread + _FEET_MARGIN


def in_time_order(array: Frames) -> Frames | None:
    """Transpose the array to [T, H, W]: to the order whose frames show a person, if any does.

    Return None if the frames are then too small or too large. Raise InputError if two unusual orders are
    equally likely.
    """
    if (aligned := as_aligned_walk(array)) is not None:
        return aligned
    count, height, width = array.shape
    # So few frames cannot be a picture's columns, which saves most walks the slower tests below.
    if sides_fit(height, width) and count < (height if width >= height else height / 2):
        people = (sighting for sighting in _sightings(array, _ENOUGH + 1) if sighting.person)
        if len(list(islice(people, _ENOUGH))) == _ENOUGH:
            return array

    usual = _look_at(array, min_frames=1)
    pair = usual, _look_at(array.T)
    if usual.people < 5 / 6:
        others = [(_look_at(x), _look_at(x.T)) for x in (array.transpose(2, 0, 1), array.transpose(0, 2, 1))]
        best = max(others, key=_merit)
        needed = 2 / 3 if usual.upright >= 1 / 2 or array.shape[1:] in ALIGNED_SHAPES else 1 / 3
        if _merit(best) >= max(needed, _merit(pair) + 1 / 6):
            pair = best
    frames = _time_or_width(*pair, first_is_usual=pair[0] is usual)
    if frames is None:
        raise InputError(
            f"has shape {list(array.shape)}, and its content leaves it unclear which axis is time; "
            "save it as [T, height, width]"
        )
    return frames if sides_fit(*frames.shape[1:]) else None


def as_aligned_walk(array: Frames) -> Frames | None:
    """If some order of the axes gives aligned frames, return the array in that order. Otherwise None."""
    orders = [array, *map(array.transpose, list(permutations(range(3)))[1:])]
    fitting = [x for x in orders if x.shape[1:] in ALIGNED_SHAPES and (x is array or len(x) >= _MIN_FRAMES)]
    aligned = [x for x in fitting if are_aligned(x[:: 1 + len(x) // 8])]
    usual = array if aligned and aligned[0] is array else None
    if usual is not None and len(aligned) == 1:
        return usual
    return next(filter(_adds_up_to_a_person, aligned), usual)


def _adds_up_to_a_person(frames: Frames) -> bool:
    """Whether the frames have a steady area, and their sum has a head. A wrong order gives a stripe."""
    areas, total = np.count_nonzero(frames, axis=(1, 2)), frames.sum(axis=0, dtype=np.int64)
    steady = np.median(abs(areas - np.median(areas))) < np.median(areas) / 6
    columns, side = total.sum(axis=0), frames.shape[2] // 8
    free_sides = 4 * columns[np.r_[:side, -side:0]].mean() < columns.max()
    return bool(steady and free_sides) and has_head(total.sum(axis=1))


def _merit(pair: tuple[_Order, _Order]) -> float:
    """Score a pair of orders by the share of frames with a person, plus a bonus for camera proportions."""
    return max(order.people + order.is_filmed / 2 for order in pair)


def _time_or_width(first: _Order, second: _Order, first_is_usual: bool) -> Frames | None:
    """Choose between two orders that have time and width swapped. None if that is unclear.

    This is the hard case: when someone walks across the picture, one column over time looks like a person
    too.
    """
    if first.has_steadier_feet(second):
        return first.frames
    # Where the largest figure is often no person, but scenery, its unsteady "feet" prove nothing.
    if second.has_steadier_feet(first) and (first.people >= 2 / 3 or not first_is_usual):
        return second.frames
    lead = (first.upright if first_is_usual else first.people) - second.people
    if lead >= 1 / 2 or first.is_filmed > second.is_filmed:
        return first.frames
    if second.is_filmed > first.is_filmed or (lead <= -1 / 2 and first.upright < 1 / 3):
        return second.frames
    landscape = [order.frames for order in (first, second) if order.frames.shape[2] > order.frames.shape[1]]
    if len(landscape) == 1 and min(first.people, second.people) >= 1 / 2:
        return landscape[0]
    return first.frames if first_is_usual or lead > 0 else None


def _look_at(frames: Frames, min_frames: int = _MIN_FRAMES) -> _Order:
    if len(frames) < min_frames or not sides_fit(*frames.shape[1:]):
        return _Order(frames)
    seen = list(_sightings(frames, _SAMPLED_FRAMES))
    if 2 * len(seen) < _SAMPLED_FRAMES < len(frames) / 2:  # most frames are empty
        seen = list(_sightings(frames, 4 * _SAMPLED_FRAMES))
    if not seen:
        return _Order(frames)
    upright, people = np.mean([sighting[:2] for sighting in seen], axis=0)
    feet = np.array([sighting.feet for sighting in seen if sighting.feet])
    spread = abs(feet - np.median(feet)).mean() / feet.mean() if 3 * len(feet) >= len(seen) > 8 else np.nan
    return _Order(frames, upright, people, spread)


def _sightings(frames: Frames, count: int) -> Iterator[_Sighting]:
    """Look at about `count` frames from all over the array, and pass over the empty ones."""
    pictures = [picture_in(np.ascontiguousarray(frame)) for frame in frames[:: 1 + len(frames) // 4]]
    bordered = len({picture.shape for picture in pictures}) == 1 and pictures[0].shape != frames.shape[1:]
    background = np.median(np.concatenate([picture[::4, ::4].ravel() for picture in pictures]))
    for frame in frames[len(frames) // (2 * count) :: max(1, len(frames) // count)]:
        picture = picture_in(np.ascontiguousarray(frame)) if bordered else np.ascontiguousarray(frame)
        distance = cv2.absdiff(picture, np.full_like(picture, background))
        if strongest := distance.max():
            # Noise lies near the background's level, and so do the labels inside a bright outline.
            sighting = _sighting((distance > strongest // 2).view(np.uint8))
            if not sighting.person and ((distance > 0) & (distance <= strongest // 2)).any():
                sighting = max(sighting, _sighting((distance > 0).view(np.uint8)), key=lambda x: x[:2])
            yield sighting


def _sighting(mask: Frames) -> _Sighting:
    """Look for a person in one mask. In a wrong order of axes, the shape is a stripe without a head."""
    for axis in (1, 0):
        if 0 < (lines := mask.min(axis, keepdims=True)).mean() <= _LINES:
            mask = mask & ~lines
    if not (figures := figures_in(mask)):
        return _Sighting()
    left, _, width, height = figures[0].box
    rows = np.count_nonzero(figures[0].drawn(), axis=1)
    whole = height >= _MIN_HEIGHT and 0 < left < mask.shape[1] - width
    feet = float(rows[-(height // 6) :].sum() / rows.sum()) if whole else None
    upright = False
    for figure in figures:
        leading = 2 * weight(figure) >= weight(figures[0])
        if _is_upright(figure, mask.shape[1]):
            if (headed := figure.has_head()) and leading:
                return _Sighting(True, True, feet)
            upright = upright or headed or (leading and figure.box.height < len(mask))
    return _Sighting(upright, False, feet)


def _is_upright(figure: Figure, picture_width: int) -> bool:
    fits = figure.box.height >= _MIN_HEIGHT and figure.box.width < picture_width
    return fits and MIN_BULK <= figure.bulk <= MAX_BULK and figure.likeness() >= _MIN_LIKENESS
