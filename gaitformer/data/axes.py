"""Tells which axis of an array of masks is time, which height and which width."""

from statistics import median

import numpy as np

from gaitformer.data.alignment import ALIGNED_SHAPES, Frames
from gaitformer.data.blobs import LIKE_A_PERSON, figures_in
from gaitformer.data.images import MAX_SIDE, MIN_SIDE
from gaitformer.data.values import sample_of

_USUAL = (0, 1, 2)
# The axes of time, height and width, each order with its head start. One column of a walk across the
# picture, taken over time, looks rather like a person too, so a rare order must be clearly the best.
_ORDERS = {_USUAL: 0.1, (2, 0, 1): 0.05, (0, 2, 1): 0.05, (2, 1, 0): 0.0, (1, 0, 2): 0.0, (1, 2, 0): 0.0}
_BEYOND_DOUBT = 0.6
_MIN_FRAMES = 5  # a shorter axis, anywhere but first, holds colours or coordinates
_SAMPLED_FRAMES = 7
_ALIGNED_SIDES = {side for shape in ALIGNED_SHAPES for side in shape}


def in_time_order(array: Frames) -> Frames | None:
    """[T, H, W]: the order of the axes whose frames look most like an upright person.

    If none does, the axes stay as they are. None if that gives frames beyond the limits.
    """
    if array.shape[1:] in ALIGNED_SHAPES and len(array) not in _ALIGNED_SIDES:
        return array
    background, scores = float(np.median(sample_of(array[::3, ::3, ::3]))), {}
    for order, head_start in _ORDERS.items():
        frames = array.transpose(order)
        if _fits(frames) and (order == _USUAL or len(frames) >= _MIN_FRAMES):
            likeness = _likeness(frames, background)
            if order == _USUAL and likeness >= _BEYOND_DOUBT:
                return array
            if likeness >= LIKE_A_PERSON:
                scores[order] = likeness + head_start
    frames = array.transpose(max(scores, key=scores.__getitem__, default=_USUAL))
    return frames if _fits(frames) else None


def _fits(frames: Frames) -> bool:
    return MIN_SIDE <= min(frames.shape[1:]) <= max(frames.shape[1:]) <= MAX_SIDE


def _likeness(frames: Frames, background: float) -> float:
    """How like a person the frames are, over some of those that show anything."""
    scores = []
    for count in (_SAMPLED_FRAMES, 8 * _SAMPLED_FRAMES):  # more of them, where most are empty
        for frame in frames[len(frames) // (2 * count) :: max(1, len(frames) // count)]:
            distance = np.abs(frame.astype(np.int16) - round(background))
            # Noise lies near the background's level, and so do the labels of a map with a bright outline.
            shown = (distance > distance.max() // 2, distance > 0)
            if found := [
                x.likeness() for mask in shown for x in figures_in(mask.view(np.uint8)) if x.is_seen
            ]:
                scores.append(max(found))
        if 2 * len(scores) >= _SAMPLED_FRAMES:
            break
    return median(scores) if scores else 0.0
