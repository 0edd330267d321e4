"""Puts an array of masks into the order [T, H, W].

Only that order and MATLAB's [H, W, T] are read without being told, and only if just one of them shows someone
walking upright. The user names any other order with --axes.
"""

from collections.abc import Iterator
from fractions import Fraction
from itertools import islice, permutations
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitformer.errors import InputError
from gaitformer.masks.alignment import ALIGNED_SHAPES, Frames, are_aligned
from gaitformer.masks.blobs import MAX_BULK, MIN_BULK, Figure, figures_in, has_head, picture_in, weight
from gaitformer.masks.files import NotAWalk, UnclearAxes
from gaitformer.masks.images import sides_fit

_MIN_FRAMES = 5  # a shorter axis, anywhere but first, holds colours or coordinates
_MAX_ASPECT = 8  # a longer strip is no picture
_SAMPLED_FRAMES = 24
_ENOUGH = 2  # frames with a person settle it for a short walk in the usual order
_CAMERAS = {Fraction(x) for x in ("1", "4/3", "3/2", "5/4", "16/9", "16/10", "352/240", "352/288", "854/480")}
_ALIGNED_SIDES = {side for shape in ALIGNED_SHAPES for side in shape}

_MIN_HEIGHT = 12  # pixels
_LINES = 0.05  # a line across the picture, or a pole, covers at most this share of its rows or columns
_MIN_LIKENESS = 0.3
# The feet's share of the body varies by 0.1 to 0.25 of itself between real frames, and by over 0.4 between
# columns taken over time, since a foot stands still in some columns and swings past the others.
_STEADY_FEET, _FEET_MARGIN = 0.25, 0.2


def check_axes(axes: str) -> None:
    if axes and sorted(axes) not in (["H", "T", "W"], ["C", "H", "T", "W"]):
        raise InputError(f"--axes must name T, H, W and perhaps C once each, as in HWT or TCHW; got {axes!r}")


class _Sighting(NamedTuple):
    """What one frame shows."""

    upright: bool = False  # a figure of a person's build, whose head a clock or a poor mask may hide
    person: bool = False  # the largest figure is upright and has a head
    feet: float | None = None  # the share of the largest figure in its lowest sixth, if it is in full view


class _Order(NamedTuple):
    """What the frames show with the axes in one order."""

    upright: float = 0.0  # a share of the frames
    people: float = 0.0
    feet_spread: float = np.nan  # NaN, which fails every comparison, if too few frames show the feet
    like_a_camera: bool = False  # in its proportions
    area_spread: float = np.nan  # of the frames that are not empty

    def has_steadier_feet(self, other: "_Order") -> bool:
        return self.feet_spread < _STEADY_FEET and other.feet_spread > self.feet_spread + _FEET_MARGIN


def in_time_order(array: Frames) -> Frames | None:
    """Return the array as [T, H, W], or None if its frames are too small or too large in both orders."""
    matlab = array.transpose(2, 0, 1)
    orders = [
        x for x in ([array, matlab] if len(matlab) >= _MIN_FRAMES else [array]) if sides_fit(*x.shape[1:])
    ]
    if not orders:
        return None
    if aligned := [x for x in orders if is_aligned_walk(x)]:
        return aligned[0]
    if any(is_aligned_walk(array.transpose(order)) for order in permutations(range(3))):
        raise UnclearAxes(_question(array, "is in neither of the orders THW and HWT"))
    if orders[0] is array and (_is_short_walk(array) or array.min() == array.max()):
        return array
    looks = [(_look_at(x), x) for x in orders]
    upright = [(look, x) for look, x in looks if look.upright >= 1 / 4]
    likely = [(look, x) for look, x in upright if look.people > max(y.people for y, _ in upright) - 1 / 3]
    if len(likely) == 1 and _is_clear(*likely[0]):
        return likely[0][1]
    problem = "could be read in several orders" if upright else "shows no upright person as THW or as HWT"
    has_background = np.bincount(array.ravel()[::7]).max() > 0.6 * array.size / 7
    raise (UnclearAxes if upright or has_background else NotAWalk)(_question(array, problem))


def _question(array: Frames, problem: str) -> str:
    return (
        f"has shape {list(array.shape)}, and {problem}. If it holds silhouettes, give the order of time, "
        "height and width, as in --axes THW"
    )


def is_aligned_walk(frames: Frames) -> bool:
    """Whether [T, H, W] holds aligned frames. If T could be a frame's side too, that takes a closer look."""
    if frames.shape[1:] not in ALIGNED_SHAPES:
        return False
    sample = frames[:: 1 + len(frames) // 8]
    sample = sample if sample.max() > 127 else np.sign(sample) * 255  # masks of 0 and 1, or labels
    if not are_aligned(sample):
        return False
    if len(frames) not in _ALIGNED_SIDES:
        return True
    # The frames must have a steady area, and their sum a head. A wrong order gives a stripe.
    areas, total = np.count_nonzero(frames, axis=(1, 2)), frames.sum(axis=0, dtype=np.int64)
    steady = np.median(abs(areas - np.median(areas))) < np.median(areas) / 6
    columns, side = total.sum(axis=0), frames.shape[2] // 8
    free_sides = 4 * columns[np.r_[:side, -side:0]].mean() < columns.max()
    return bool(steady and free_sides) and has_head(total.sum(axis=1))


def _is_short_walk(array: Frames) -> bool:
    """Whether the array shows a person, and its first axis is too short to be a side of the picture."""
    count, height, width = array.shape
    people = (sighting for sighting in _sightings(array, _ENOUGH + 1) if sighting.person)
    return count < (height if width >= height else height / 2) and len([*islice(people, _ENOUGH)]) == _ENOUGH


def _is_clear(look: _Order, frames: Frames) -> bool:
    """Whether no other order of the axes shows a walk as well as `frames` does, or better."""
    others = (frames.transpose(order) for order in permutations(range(3)) if order != (0, 1, 2))
    if look.people < 3 / 4 and any(_look_at(x).people > look.people + 1 / 4 for x in others):
        return False
    return _shows_time(look, _look_at(frames.T))


def _shows_time(order: _Order, swapped: _Order) -> bool:
    """Whether `order` has time first, rather than the width, as `swapped` would.

    When someone walks across the picture, one column over time looks like a person too.
    """
    if order.has_steadier_feet(swapped) or swapped.has_steadier_feet(order):
        return order.has_steadier_feet(swapped)
    return (
        swapped.upright < 1 / 4
        or 3 * order.area_spread < swapped.area_spread > 0.5  # in a crop, the columns differ far more
        or order.like_a_camera > swapped.like_a_camera
        or order.people > swapped.people + 1 / 2
    )


def _look_at(frames: Frames) -> _Order:
    if not sides_fit(*frames.shape[1:]) or max(frames.shape[1:]) > _MAX_ASPECT * min(frames.shape[1:]):
        return _Order()
    seen = list(_sightings(frames, _SAMPLED_FRAMES))
    if 2 * len(seen) < _SAMPLED_FRAMES < len(frames) / 2:  # most frames are empty
        seen = list(_sightings(frames, 4 * _SAMPLED_FRAMES))
    if not seen:
        return _Order()
    upright, people = np.mean([sighting[:2] for sighting in seen], axis=0)
    feet = np.array([sighting.feet for sighting in seen if sighting.feet])
    spread = _spread(feet) if 3 * len(feet) >= len(seen) > 8 else np.nan
    like_a_camera = Fraction(max(frames.shape[1:]), min(frames.shape[1:])) in _CAMERAS
    areas = np.count_nonzero(frames[:: 1 + len(frames) // 64] != np.median(frames[0]), axis=(1, 2))
    return _Order(upright, people, spread, like_a_camera, _spread(areas[areas > 0]))


def _spread(values: NDArray[Any]) -> float:
    """Return the mean distance of the values from their median, as a share of their mean."""
    return float(abs(values - np.median(values)).mean() / values.mean()) if len(values) else np.nan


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
