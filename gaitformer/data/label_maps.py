"""Label maps, as human parsing and semantic segmentation give them: which labels are the walker's."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitformer.data.alignment import Frames
from gaitformer.data.blobs import figures_in
from gaitformer.errors import InputError

FAINT = 32  # grey levels: what differs by less from the background is a label or noise, and no grey edge
_SHADOW = 127  # what OpenCV's background subtractors mark shadows with
_NEIGHBOURS = np.ones((3, 3), np.uint8)

Chosen = NDArray[np.bool_]  # for each of the 256 levels


class Labels(NamedTuple):
    body: Chosen
    void: int | None  # Pascal VOC draws a band of this along each outline

    def mask(self, frame: Frames) -> Frames:
        """The half of the void that is nearer to the body than to the background goes with the body."""
        body = np.asarray(cv2.LUT(frame, self.body * np.uint8(255)), np.uint8)
        if self.void is None:
            return body
        void = frame == self.void
        to_body = cv2.distanceTransform(cv2.bitwise_not(body), cv2.DIST_C, 3)
        to_background = cv2.distanceTransform(body | void, cv2.DIST_C, 3)
        return body | (void & (to_body < to_background)) * np.uint8(255)


def find_labels(used: Chosen, sample: list[Frames], sides: Frames) -> Labels | None:
    """None if the levels are no labels, but grey edges or noise. `sides` are the sample's outer columns."""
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
    """Whether the label stands between the background and the other labels nearly everywhere."""
    outside = background[frame]
    edge = (cv2.dilate(outside.view(np.uint8), _NEIGHBOURS) > 0) & ~outside
    others = ~outside & (frame != label)
    enclosed = np.count_nonzero(others & edge) <= 0.1 * np.count_nonzero(edge)
    return bool(enclosed and np.count_nonzero(others) > np.count_nonzero(edge) / 2)


def _likeness(mask: NDArray[np.bool_]) -> float:
    return max((figure.likeness() for figure in figures_in(mask.view(np.uint8))[:1]), default=0.0)
