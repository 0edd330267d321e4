"""Finds the padding, letterbox bars or line around a picture."""

import cv2
import numpy as np

from gaitformer.data.alignment import Frames

_MIN_PICTURE = 0.2  # of the frame's area; portrait video that is padded to landscape has 0.32
_SOLID = 0.75
_STROKE = np.ones((5, 5), np.uint8)

Region = tuple[slice, slice]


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
    """A frame of any levels, cut down to what lies within its border."""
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
