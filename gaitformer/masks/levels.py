"""Converts a walk's frames to white on black, from whatever grey levels or labels they were saved with.

The levels and the polarity are judged once for the whole walk, so that all its frames are treated alike.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitformer.errors import InputError
from gaitformer.masks.alignment import Frames
from gaitformer.masks.blobs import figures_in, picture_in
from gaitformer.masks.files import NotAWalk
from gaitformer.masks.images import MAX_LABELS, NOT_SILHOUETTES

SAMPLED_FRAMES = 16  # at most, and at least half as many
_NEAR = 24  # of 255: a mask has most of its pixels this near to one of its two levels

Counts = NDArray[np.float64]  # of pixels, for each grey level

FAINT = 32  # grey levels: what differs by less from the background is a label or noise, and no grey edge
_SHADOW = 127  # what OpenCV's background subtractors mark shadows with
_NEIGHBOURS = np.ones((3, 3), np.uint8)

Chosen = NDArray[np.bool_]  # for each of the 256 levels


class Labels(NamedTuple):
    """For label maps, as human parsing gives them: which labels belong to the walker."""

    body: Chosen
    void: int | None  # Pascal VOC draws a band of this along each outline

    def mask(self, frame: Frames) -> Frames:
        """The mask of the body. A void pixel joins it if it is nearer to the body than to the background."""
        body = np.asarray(cv2.LUT(frame, self.body * np.uint8(255)), np.uint8)
        if self.void is None:
            return body
        void = frame == self.void
        to_body = cv2.distanceTransform(cv2.bitwise_not(body), cv2.DIST_C, 3)
        to_background = cv2.distanceTransform(body | void, cv2.DIST_C, 3)
        return body | (void & (to_body < to_background)) * np.uint8(255)


@dataclass(frozen=True)
class Levels:
    """How to convert the frames of one walk."""

    table: NDArray[np.uint8] | None  # None where nothing changes
    two_valued: bool
    inverted: bool = False
    labels: Labels | None = None  # in place of a table, where the frames are label maps
    bordered: bool = False

    def apply(self, frame: Frames) -> Frames:
        if self.labels:
            return self.labels.mask(frame)
        if self.table is None:
            return frame
        if self.inverted and frame.min() == frame.max():  # a blank frame may be black even so
            return np.zeros_like(frame)
        return np.asarray(cv2.LUT(frame, self.table), np.uint8)


def count_levels(frames: Frames) -> Counts:
    """The histogram of grey levels."""
    if frames.size == 0:
        return np.zeros(256)
    rows = frames.reshape(-1, frames.shape[-1])
    total, lit = cv2.sumElems(rows)[0], cv2.countNonZero(rows)
    high = 255 if total == 255 * lit else int(rows.max())
    if total != high * lit:
        return cv2.calcHist([rows], [0], None, [256], [0, 256]).ravel().astype(np.float64)
    counts = np.zeros(256)  # a clean mask is far quicker to count so
    counts[0] = rows.size - lit
    counts[high] += lit
    return counts


def judge(counts: Counts, sample: list[Frames], lossy: bool, aligned_size: bool) -> Levels:
    """Decide the conversion from the whole walk's histogram `counts`, and a `sample` of its frames."""
    two_valued = int(np.count_nonzero(counts)) <= 2
    if not sample:
        return Levels(np.zeros(256, np.uint8), two_valued=True)
    bordered = any(_has_border(frame) for frame in (sample[len(sample) // 3], sample[-1 - len(sample) // 3]))
    if bordered:  # its level says nothing about the mask's
        sample = [picture for picture in map(picture_in, sample) if picture.min() < picture.max()]
        counts = np.sum([count_levels(picture) for picture in sample], axis=0)
    sides = np.concatenate([frame[:, :: max(1, frame.shape[1] - 1)].ravel() for frame in sample])
    used = np.flatnonzero(counts)
    low, high = int(used[0]), int(used[-1])
    if not lossy and 2 < len(used) <= MAX_LABELS and (labels := find_labels(counts > 0, sample, sides)):
        return Levels(None, two_valued=True, labels=labels, bordered=bordered)
    if high - low < FAINT and len(used) > 2:
        if lossy or counts[low] > 0.99 * counts.sum():
            return Levels(np.zeros(256, np.uint8), two_valued=True)
        raise NotAWalk(f"has {len(used)} levels from {low} to {high} that form no regions: {NOT_SILHOUETTES}")
    if lossy and low < high:  # compression overshoots at edges, so the extremes are not the two levels
        middle = (low + high) // 2 + 1
        low, high = _median(counts[:middle]), middle + _median(counts[middle:])
    scale = 255 / max(high - low, 1)
    stretched = (np.arange(256) - low) * scale
    table = np.rint(stretched).clip(0, 255).astype(np.uint8)
    if len(used) > 2:
        near = counts[(abs(stretched) <= _NEAR) | (abs(stretched - 255) <= _NEAR)].sum()
        # A person cut out of a photograph is grey within. So is a speck that alignment has blown up.
        dark, grey, light = np.bincount(np.digitize(table, [64, 192]), counts, 3)
        blurred = near < counts.sum() / 2 and grey > min(dark, light) / 2
        if blurred or (not aligned_size and grey > max(min(dark, light), counts.sum() / 100)):
            raise NotAWalk(f"is mostly grey, like a photograph: {NOT_SILHOUETTES}")
    # The body is seldom at the picture's left and right edges, and leaves much of even a tight crop free.
    inverted = bool((sides.mean() - low) * scale > 0.75 * 255 and counts @ table > 0.4 * 255 * counts.sum())
    unchanged = (low, high, inverted) == (0, 255, False)
    return Levels(
        None if unchanged else 255 - table if inverted else table, two_valued, inverted, bordered=bordered
    )


def _has_border(frame: Frames) -> bool:
    """Whether a border surrounds a picture. A plain box with nothing in it does not count."""
    picture = picture_in(frame)
    return picture is not frame and bool(picture.min() < picture.max())


def _median(counts: Counts) -> int:
    return int(counts.cumsum().searchsorted(counts.sum() / 2))


def find_labels(used: Chosen, sample: list[Frames], sides: Frames) -> Labels | None:
    """Tell which levels are the walker's labels. None if they are grey edges or noise, and not labels.

    `used` marks the levels that occur, and `sides` holds the leftmost and rightmost pixels of the sample.
    """
    at_sides = np.bincount(sides, minlength=256)
    background = at_sides >= len(sides) / 4
    body, level = used & ~background, int(at_sides.argmax())
    labels = np.flatnonzero(body)
    if not background.any() or len(labels) < 2:
        return None
    # A label covers a region, so most of its pixels are among their own kind. A grey edge is a thin line.
    seen, inner = np.zeros(256), np.zeros(256)
    for frame in sample[::2]:
        shown = body[frame]
        flat = cv2.morphologyEx(frame, cv2.MORPH_GRADIENT, _NEIGHBOURS) == 0
        seen += np.bincount(frame[shown], minlength=256)
        inner += np.bincount(frame[shown & flat], minlength=256)
    strongest = int(labels[abs(labels - level).argmax()])
    others, faint = labels[labels != strongest], abs(strongest - level) < FAINT
    needed = 0.1 if faint or seen[strongest] < seen[others].sum() else 0.5
    if inner[others].sum() < needed * max(seen[others].sum(), 1):
        return None
    middle = sample[len(sample) // 2]
    if middle.shape[1] > len(middle) and body[middle].all(axis=1).mean() > 0.05:
        raise InputError("labels a whole scene, so it is unclear which label is the walker's; keep only that")
    void = strongest if not faint and _is_outline(strongest, background, middle) else None
    if void is not None:
        body[void] = False
    elif labels.tolist() == [_SHADOW, 255] and _likeness(middle == 255) > _likeness(body[middle]) - 0.1:
        body[_SHADOW] = False
    return Labels(body, void)


def _is_outline(label: int, background: Chosen, frame: Frames) -> bool:
    """Whether the label forms an outline: it separates the other labels from the background."""
    outside = background[frame]
    edge = (cv2.dilate(outside.view(np.uint8), _NEIGHBOURS) > 0) & ~outside
    others = ~outside & (frame != label)
    enclosed = np.count_nonzero(others & edge) <= 0.1 * np.count_nonzero(edge)
    return bool(enclosed and np.count_nonzero(others) > np.count_nonzero(edge) / 2)


def _likeness(mask: NDArray[np.bool_]) -> float:
    return max((figure.likeness() for figure in figures_in(mask.view(np.uint8))[:1]), default=0.0)
