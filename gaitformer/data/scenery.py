"""Finds what stands still in a walk's masks while the walker moves: stuck pixels, a logo, a pole, a line."""

import cv2
import numpy as np

from gaitformer.data.alignment import Frames
from gaitformer.data.blobs import LIKE_A_PERSON, Figure, figures_in

_MIN_FRAMES = 4
_STILL = 0.9  # the share of the frames in which a still pixel is white
_RIGID = 0.96  # the share of still pixels in scenery whose edge flickers
_MEND = np.ones((5, 5), np.uint8)


def find_scenery(sample: list[Frames]) -> Frames | None:
    """White where frames of one size, from all over a walk, show scenery. None if they show none.

    The trunk of someone who walks towards the camera is always white too. So a pixel is scenery only if
    it is also seen apart from anything that moves, or if its row is white from side to side.
    """
    if len(sample) < _MIN_FRAMES:
        return None
    lit = np.zeros_like(sample[0])
    for frame in sample:
        lit += frame > 0
    if not (still := lit >= _STILL * len(sample)).any():
        return None
    height, width = still.shape
    lines = (
        still & (still.mean(axis=1, keepdims=True) >= 0.95) & (width >= height)
    )  # a tight crop is narrower

    def moves(figure: Figure) -> bool:
        share = float(still[figure.box.region][figure.drawn() > 0].mean())
        return share < _RIGID or (share < 1 and figure.has_head() and figure.likeness() >= LIKE_A_PERSON)

    apart = np.zeros_like(lit)
    for frame in sample:
        figures = figures_in(frame := frame * ~lines)
        moving = list(filter(moves, figures)) if len(figures) > 1 else []
        if any(figure.is_seen and figure.likeness() >= LIKE_A_PERSON for figure in moving):
            rest = frame > 0
            for figure in moving:
                rest[figure.box.region] &= figure.drawn() == 0
            apart += rest
    scenery = lines | (still & (apart >= len(sample) / 4))
    return scenery * np.uint8(255) if scenery.any() else None


def remove_scenery(frame: Frames, scenery: Frames) -> Frames:
    """Where the walker passes over thin scenery, the cut in the body is closed again."""
    without = cv2.subtract(frame, scenery)
    mended = cv2.morphologyEx(without, cv2.MORPH_CLOSE, _MEND, borderValue=(0,))
    return np.asarray(cv2.max(without, cv2.min(mended, cv2.min(frame, scenery))), np.uint8)
