"""Finds what one mask shows: a border around the picture, connected blobs, and figures.

A figure is a large blob together with the small ones near it, such as a body with a detached head or bag.
"""

from math import hypot, sqrt
from typing import NamedTuple

import cv2
import numpy as np
from cv2.typing import MatLike
from numpy.typing import NDArray

from gaitformer.masks.alignment import BLANK_SUM, Frames, align
from gaitformer.masks.sequence import SIZE

LIKE_A_PERSON = 0.4  # real silhouettes have a likeness of about 0.65
MIN_BULK, MAX_BULK = 0.07, 0.45  # real silhouettes have about 0.18
SPECK = 0.01  # a blob with less than this share of the body's area

_MAX_BLOBS = 64  # beyond these, a mask has only specks
_MAX_FIGURES = 4
_GLYPHS, _MIN_GLYPH_HEIGHT = 4, 6  # so many in a row, of so many pixels, are text
_UPRIGHT = 1.3  # height over width
_USUAL_BULK = 0.15
# How far a loose part may lie from the rest of the body:
_REACH_BY_SIZE = 4  # times the square root of its own area
_REACH_BY_HEIGHT = 0.2  # times the body's height
_REACH_OF_A_NEIGHBOUR = 0.05  # the same, for something too large to be a part of the body
_SIDEWAYS = 1.3  # a gap to the side counts so much more than one above or below

# A rough person, by half its width at each share of its height: head, neck, shoulders, hips, feet.
_HALF_WIDTHS = np.interp(np.linspace(0, 1, SIZE), [0, 0.07, 0.14, 0.22, 0.5, 1], [2, 4, 3, 7, 7, 6])
_PERSON = abs(np.arange(SIZE) - (SIZE - 1) / 2) <= _HALF_WIDTHS[:, None]
_CROWN, _CHEST = np.linspace(0, 0.05, 4), np.linspace(0.22, 0.4, 7)  # rows, as shares of the height
_CROWN_TO_CHEST = 0.7  # in width

_MIN_PICTURE = 0.2  # of the frame's area; portrait video that is padded to landscape has 0.32
_SOLID = 0.75
_STROKE = np.ones((5, 5), np.uint8)

Region = tuple[slice, slice]


class Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int

    @property
    def region(self) -> tuple[slice, slice]:
        return np.s_[self.top : self.top + self.height, self.left : self.left + self.width]

    def gaps(self, other: "Box") -> tuple[int, int]:
        """The number of columns and of rows between two boxes. It is negative where they overlap."""
        return (
            max(self.left - other.left - other.width, other.left - self.left - self.width),
            max(self.top - other.top - other.height, other.top - self.top - self.height),
        )


class Blob(NamedTuple):
    outline: MatLike  # [points, 1, 2], as x and y
    box: Box
    area: float


class Figure(NamedTuple):
    blobs: list[Blob]  # by falling `weight`
    box: Box
    area: float

    @property
    def is_seen(self) -> bool:
        """Whether it is large enough that a frame with nothing else would not count as blank."""
        return 255 * self.area > BLANK_SUM

    @property
    def bulk(self) -> float:
        """The figure's area divided by its height squared."""
        return self.area / self.box.height**2

    def drawn(self) -> Frames:
        """Draw its filled outlines in white, into an image the size of its box."""
        image = np.zeros((self.box.height, self.box.width), np.uint8)
        for blob in self.blobs:
            cv2.drawContours(image, [blob.outline], 0, (255,), -1, offset=(-self.box.left, -self.box.top))
        return image

    def cut_from(self, frame: Frames) -> Frames:
        """Return the frame with everything but this figure blackened."""
        alone = np.zeros_like(frame)
        alone[self.box.region] = frame[self.box.region] & self.drawn()
        return alone

    def likeness(self) -> float:
        """How much it looks like a person, from 0 to 1: its overlap with a rough upright body."""
        if self.box.width > 2 * self.box.height or (aligned := align(self.drawn())) is None:
            return 0.0
        return likeness(aligned)

    def has_head(self) -> bool:
        return has_head(np.count_nonzero(self.drawn(), axis=1))


def likeness(aligned: Frames) -> float:
    return np.count_nonzero((aligned > 127) & _PERSON) / np.count_nonzero((aligned > 127) | _PERSON)


def has_head(widths: NDArray[np.integer]) -> bool:
    """Whether a shape with these widths, one for each row, is narrower at the crown than at the chest."""
    height = len(widths)
    crown, chest = (np.interp(height * x, np.arange(height), widths).mean() for x in (_CROWN, _CHEST))
    return bool(crown <= _CROWN_TO_CHEST * chest)


def weight(shape: Blob | Figure) -> float:
    """How likely a shape is to be the walker: its area, reduced if it is flat like a car or a shadow."""
    return shape.area * min(1, shape.box.height / shape.box.width / _UPRIGHT) ** 2


def figure_of(blobs: list[Blob]) -> Figure:
    if len(blobs) == 1:
        return Figure(blobs, blobs[0].box, blobs[0].area)
    box = Box(*cv2.boundingRect(np.concatenate([blob.outline for blob in blobs])))
    return Figure(blobs, box, sum(blob.area for blob in blobs))


def blobs_in(frame: Frames) -> list[Blob]:
    """The connected white regions of a frame, by falling `weight`."""
    outlines, family = cv2.findContours(frame, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE)
    if len(outlines) == 1:
        return [_blob(outlines[0], _area(outlines[0]))]
    parents = family[0, :, 3].tolist() if outlines else []
    outer = sorted((i for i, parent in enumerate(parents) if parent < 0), key=lambda i: -len(outlines[i]))
    areas = {i: _area(outlines[i]) for i in outer[:_MAX_BLOBS]}
    for hole, parent in zip(outlines, parents, strict=True):
        if parent in areas:
            areas[parent] -= _area(hole) - len(hole)
    return sorted((_blob(outlines[i], area) for i, area in areas.items()), key=weight, reverse=True)


def _blob(outline: MatLike, area: float) -> Blob:
    return Blob(outline, Box(*cv2.boundingRect(outline)), area)


def _area(outline: MatLike) -> float:
    """The pixels inside an outline, which runs through the centres of the edge pixels."""
    return cv2.contourArea(outline) + len(outline) / 2 + 1


def figures_in(frame: Frames) -> list[Figure]:
    return gather(blobs_in(frame))


def gather(blobs: list[Blob], most: int = _MAX_FIGURES) -> list[Figure]:
    """Group blobs into up to `most` figures, each from the heaviest free blob and those near it."""
    if len(blobs) == 1:
        return [figure_of(blobs)]
    figures: list[Figure] = []
    blobs = _without_text(blobs)
    while blobs and len(figures) < most:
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


def _without_text(blobs: list[Blob]) -> list[Blob]:
    """Remove a burnt-in clock: its digits are low blobs that share their top and bottom rows."""
    if len(blobs) <= _GLYPHS:
        return blobs
    low = max(blob.box.height for blob in blobs) / 3
    glyphs = [blob.box for blob in blobs if _MIN_GLYPH_HEIGHT <= blob.box.height <= low]
    for top, height in {(box.top, box.height) for box in glyphs}:
        if sum(abs(box.top - top) <= 1 and abs(box.height - height) <= 1 for box in glyphs) >= _GLYPHS:
            blobs = [x for x in blobs if not top - 2 <= x.box.top <= top + height + 2 - x.box.height]
    return blobs


def _reach(blob: Blob, anchor: Blob, figure: Figure) -> float:
    """How far from `anchor` a blob may lie and still join the figure. Specks and people must be close."""
    height = max(figure.box.height, sqrt((figure.area + weight(blob)) / _USUAL_BULK))
    shared_rows = min(-blob.box.gaps(figure.box)[1], blob.box.height, figure.box.height)
    beside = shared_rows > 0.6 * figure.box.height and blob.area > figure.area / 4
    too_large = beside or blob.box.width > 0.8 * height or blob.box.height > 1.2 * height
    by_height = height * (_REACH_OF_A_NEIGHBOUR if too_large else _REACH_BY_HEIGHT)
    by_size = _REACH_BY_SIZE * sqrt(min(blob.area, anchor.area))
    # A speck above or below the body would spoil its height, so it must be nearer still.
    is_speck = blob.area < SPECK * figure.area and shared_rows < blob.box.height
    return min(by_size / 2 if is_speck else by_size, by_height) + 0.5


def _is_near(blob: Blob, anchor: Blob, reach: float) -> bool:
    columns, rows = blob.box.gaps(anchor.box)
    if hypot(_SIDEWAYS * max(columns, 0), max(rows, 0)) > reach:
        return False
    step = 1 + int(reach / 8)  # far parts need no precision
    ours, theirs = (x.outline[::step, 0] @ np.array([_SIDEWAYS, 1j]) for x in (blob, anchor))
    return bool(abs(ours[:, None] - theirs).min() <= reach)


def inside_border(frame: Frames, level: int, tolerance: int) -> Region | None:
    """The picture within a border of one grey level, on one side or on several. None if there is no border.

    The box around everything of another level has a solid rim if it is a picture, and not if it is a person.
    """
    same = cv2.inRange(frame, np.array(level - tolerance), np.array(level + tolerance))
    if frame.size - cv2.countNonZero(same) < _MIN_PICTURE * frame.size:
        return None
    other = cv2.morphologyEx(cv2.bitwise_not(same), cv2.MORPH_OPEN, _STROKE)  # text may lie on the border
    left, top, width, height = cv2.boundingRect(other)
    if not 0 < width * height < frame.size:
        return None
    region = np.s_[top : top + height, left : left + width]
    inner = other[region]
    rim = np.concatenate([inner[0], inner[-1], inner[:, 0], inner[:, -1]])
    return region if np.count_nonzero(rim) >= _SOLID * len(rim) else None


def picture_in(frame: Frames) -> Frames:
    """Crop a frame to the picture inside its border. Without a border, return the frame itself."""
    tolerance = (int(frame.max()) - int(frame.min())) // 5
    for level in sorted({int(frame[0, 0]), int(frame[-1, -1])}, reverse=True):
        if region := inside_border(frame, level, tolerance):
            return frame[region]
    return frame


def remove_border(frame: Frames) -> Frames:
    """Blacken the border of a white-on-black mask, also where the walker touches it."""
    level = int(max(frame[0, 0], frame[-1, -1]))
    if level == 0 or not (region := inside_border(frame, level, level // 2)):
        return frame
    cleared = np.zeros_like(frame)
    cleared[region] = frame[region]
    return cleared
