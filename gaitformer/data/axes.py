"""Tells which axis of an array of masks is time, which height and which width."""

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitformer.data.alignment import ALIGNED_SHAPES, Frames, are_aligned
from gaitformer.data.blobs import MAX_BULK, MIN_BULK, figures_in, weight
from gaitformer.data.borders import picture_in
from gaitformer.data.images import MAX_SIDE, MIN_SIDE

# The axes of time, height and width, with the commonest orders first
_USUAL = (0, 1, 2)
_ORDERS = (_USUAL, (2, 0, 1), (0, 2, 1), (2, 1, 0), (1, 0, 2), (1, 2, 0))
_MIN_FRAMES = 5  # a shorter axis, anywhere but first, holds colours or coordinates
_SAMPLED_FRAMES = 9
_ENOUGH = 3  # people in a row settle it for the usual order
_LANDSCAPE = 1.2

_MIN_HEIGHT = 16  # pixels
_LINES = 0.05  # a white line across the picture covers at most this share of its rows
_MIN_LIKENESS = 0.3


def in_time_order(array: Frames) -> Frames | None:
    """[T, H, W], in the first order of the axes whose frames show an upright person.

    If none does, the axes stay as they are. None if that gives frames beyond the limits.
    """
    if array.shape[1:] in ALIGNED_SHAPES and _looks_aligned(array):
        return array
    best, best_share = array, 0.0
    for order in _ORDERS:
        frames = array.transpose(order)
        if not _fits(frames) or (order != _USUAL and len(frames) < _MIN_FRAMES):
            continue
        share = float(np.mean(_likenesses(frames, usual=order == _USUAL) > 0))
        if share >= (1 / 2 if order == _USUAL else 2 / 3):
            return _across_the_picture(frames)
        if order == _USUAL or share >= best_share + 1 / 3:
            best, best_share = frames, share
    return best if _fits(best) else None


def _looks_aligned(array: Frames) -> bool:
    return are_aligned(array[:: 1 + len(array) // 8])


def _fits(frames: Frames) -> bool:
    return MIN_SIDE <= min(frames.shape[1:]) <= max(frames.shape[1:]) <= MAX_SIDE


def _across_the_picture(frames: Frames) -> Frames:
    """One column of a slow walk, taken over time, looks like a person too. Pictures are usually landscape."""
    count, height, width = frames.shape
    if _MIN_FRAMES <= width < height <= count / _LANDSCAPE and _fits(swapped := frames.transpose()):
        ours, theirs = (np.median(_likenesses(x)) for x in (frames, swapped))
        return swapped if theirs > ours else frames
    return frames


def _likenesses(frames: Frames, usual: bool = False) -> NDArray[np.float64]:
    """For some of the frames that show anything, how like a person that is; 0 where it is none."""
    pictures = [picture_in(np.ascontiguousarray(frame)) for frame in frames[:: 1 + len(frames) // 4]]
    bordered = len({picture.shape for picture in pictures}) == 1 and pictures[0].shape != frames.shape[1:]
    background = np.median(np.concatenate([picture[::4, ::4].ravel() for picture in pictures]))
    scores: list[float] = []
    for count in (_SAMPLED_FRAMES, 8 * _SAMPLED_FRAMES):  # more of them, where most are empty
        for frame in frames[len(frames) // (2 * count) :: max(1, len(frames) // count)]:
            picture = picture_in(np.ascontiguousarray(frame)) if bordered else np.ascontiguousarray(frame)
            distance = cv2.absdiff(picture, np.full_like(picture, background))
            if strongest := distance.max():
                # Noise lies near the background's level, and so do the labels inside a bright outline.
                first = _likeness((distance > strongest // 2).view(np.uint8), usual)
                scores.append(first or _likeness((distance > 0).view(np.uint8), usual))
            if usual and len(scores) == _ENOUGH and all(scores):
                return np.array(scores)
        if 2 * len(scores) >= _SAMPLED_FRAMES:
            break
    return np.array(scores or [0.0])


def _likeness(mask: Frames, usual: bool) -> float:
    """One row of a walk, taken over time, is a stripe: it runs from side to side, or it has no head.

    The usual order has the benefit of the doubt, since a clock or a poor mask can hide the head.
    """
    if 0 < (lines := mask.min(axis=1) > 0).sum() <= _LINES * len(mask):
        mask = mask * ~lines[:, None]
    figures = figures_in(mask)
    for figure in figures:
        _, _, width, height = figure.box
        if height < _MIN_HEIGHT or width == mask.shape[1] or not MIN_BULK <= figure.bulk <= MAX_BULK:
            continue
        leading, headed = 2 * weight(figure) >= weight(figures[0]), figure.has_head()
        fits = headed or (leading and height < len(mask)) if usual else headed and leading
        if fits and (likeness := figure.likeness()) >= _MIN_LIKENESS:
            return likeness
    return 0.0
