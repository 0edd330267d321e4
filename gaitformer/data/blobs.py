"""Splits one mask into its connected blobs, and gathers those into figures: a body with its loose parts."""

from math import hypot, sqrt
from typing import NamedTuple

import cv2
import numpy as np
from cv2.typing import MatLike

from gaitformer.data.alignment import BLANK_SUM, Frames, align
from gaitformer.data.sequence import SIZE

LIKE_A_PERSON = 0.4  # real silhouettes have a likeness of about 0.65

_MAX_BLOBS = 64  # beyond these, a mask has only specks
_MAX_FIGURES = 4
_AREA_OF_A_BODY = 0.15  # times its height squared
# How far a loose part may lie from the rest of the body:
_REACH_BY_SIZE = 2  # times the square root of its own area
_REACH_BY_HEIGHT = 0.2  # times the body's height
_REACH_OF_A_NEIGHBOUR = 0.05  # the same, for something beside the body that is nearly as tall
_SIDEWAYS = 1.3  # a gap to the side counts so much more than one above or below

# A rough person, by half its width at each share of its height: head, neck, shoulders, hips, feet.
_HALF_WIDTHS = np.interp(np.linspace(0, 1, SIZE), [0, 0.07, 0.14, 0.22, 0.5, 1], [2, 4, 3, 7, 7, 6])
_PERSON = abs(np.arange(SIZE) - (SIZE - 1) / 2) <= _HALF_WIDTHS[:, None]


class Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int

    @property
    def region(self) -> tuple[slice, slice]:
        return np.s_[self.top : self.top + self.height, self.left : self.left + self.width]

    def gaps(self, other: "Box") -> tuple[int, int]:
        """The columns and the rows between two boxes; below zero where they overlap."""
        return (
            max(self.left - other.left - other.width, other.left - self.left - self.width),
            max(self.top - other.top - other.height, other.top - self.top - self.height),
        )


class Blob(NamedTuple):
    outline: MatLike  # [points, 1, 2], as x and y
    box: Box
    area: float


class Figure(NamedTuple):
    blobs: list[Blob]  # the largest first
    box: Box
    area: float

    @property
    def is_seen(self) -> bool:
        """Whether a frame with only this in it would count as not blank."""
        return 255 * self.area > BLANK_SUM

    def drawn(self) -> Frames:
        """White within its outlines, in an image the size of its box."""
        image = np.zeros((self.box.height, self.box.width), np.uint8)
        for blob in self.blobs:
            cv2.drawContours(image, [blob.outline], 0, (255,), -1, offset=(-self.box.left, -self.box.top))
        return image

    def cut_from(self, frame: Frames) -> Frames:
        alone = np.zeros_like(frame)
        alone[self.box.region] = frame[self.box.region] & self.drawn()
        return alone

    def likeness(self) -> float:
        """Its overlap with a rough upright person of its height, from 0 to 1."""
        if self.box.width > 2 * self.box.height or (aligned := align(self.drawn())) is None:
            return 0.0
        return np.count_nonzero((aligned > 127) & _PERSON) / np.count_nonzero((aligned > 127) | _PERSON)


def figure_of(blobs: list[Blob]) -> Figure:
    if len(blobs) == 1:
        return Figure(blobs, blobs[0].box, blobs[0].area)
    box = Box(*cv2.boundingRect(np.concatenate([blob.outline for blob in blobs])))
    return Figure(blobs, box, sum(blob.area for blob in blobs))


def blobs_in(frame: Frames) -> list[Blob]:
    """The largest first."""
    outlines, family = cv2.findContours(frame, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE)
    parents = family[0, :, 3].tolist() if outlines else []
    outer = sorted((i for i, parent in enumerate(parents) if parent < 0), key=lambda i: -len(outlines[i]))
    # An outline runs through the centres of the pixels at the edge, so half of each lies beyond it.
    areas = {i: cv2.contourArea(outlines[i]) + len(outlines[i]) / 2 + 1 for i in outer[:_MAX_BLOBS]}
    for hole, parent in zip(outlines, parents, strict=True):
        if parent in areas:
            areas[parent] -= cv2.contourArea(hole) - len(hole) / 2 + 1
    blobs = [Blob(outlines[i], Box(*cv2.boundingRect(outlines[i])), area) for i, area in areas.items()]
    return sorted(blobs, key=lambda blob: -blob.area)


def figures_in(frame: Frames) -> list[Figure]:
    return gather(blobs_in(frame))


def gather(blobs: list[Blob]) -> list[Figure]:
    """The few largest figures. Each grows from the largest blob that is left, by what lies within reach."""
    figures: list[Figure] = []
    while blobs and len(figures) < _MAX_FIGURES:
        figure, blobs, tried = figure_of(blobs[:1]), blobs[1:], 0
        while blobs and tried < len(figure.blobs):
            anchor, tried, left = figure.blobs[tried], tried + 1, []
            for blob in blobs:
                if _is_near(blob, anchor, _reach(blob, anchor, figure)):
                    figure = figure_of([*figure.blobs, blob])
                else:
                    left.append(blob)
            blobs = left
        figures.append(figure)
    return figures


def _reach(blob: Blob, anchor: Blob, figure: Figure) -> float:
    """A head or a bag may lie well apart from the body. A speck may not, and nor may a second person."""
    height = max(figure.box.height, sqrt((figure.area + blob.area) / _AREA_OF_A_BODY))
    shared_rows = min(-blob.box.gaps(figure.box)[1], blob.box.height)
    share = _REACH_OF_A_NEIGHBOUR if shared_rows > 0.6 * height else _REACH_BY_HEIGHT
    return min(_REACH_BY_SIZE * sqrt(min(blob.area, anchor.area)), share * height) + 0.5


def _is_near(blob: Blob, anchor: Blob, reach: float) -> bool:
    columns, rows = blob.box.gaps(anchor.box)
    if hypot(_SIDEWAYS * max(columns, 0), max(rows, 0)) > reach:
        return False
    step = 1 + int(reach / 8)  # far parts need no precision
    ours, theirs = (x.outline[::step, 0] @ np.array([_SIDEWAYS, 1j]) for x in (blob, anchor))
    return bool(abs(ours[:, None] - theirs).min() <= reach)
