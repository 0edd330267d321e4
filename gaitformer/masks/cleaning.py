"""Clean-up: removes everything but the walker from a walk's masks, such as specks, borders and scenery."""

from collections.abc import Callable, Iterator

import cv2
import numpy as np

from gaitformer.masks.alignment import Frames, is_blank
from gaitformer.masks.blobs import LIKE_A_PERSON, Figure, blobs_in, figures_in, remove_border
from gaitformer.masks.clips import Clip
from gaitformer.masks.tracking import find_walker

_SPECKLED = 0.015  # in roughness

Masks = Iterator[tuple[Frames | None, bool]]  # None where the walker is absent; whether anything was removed

_MIN_FRAMES = 4
_STILL = 0.9  # the share of the frames in which a still pixel is white
_RIGID = 0.96  # the share of still pixels in scenery whose edge flickers
_MEND = np.ones((5, 5), np.uint8)


def roughness(mask: Frames) -> float:
    """The share of the pixels that differ from both neighbours in their row. A clean mask has hardly any."""
    changes = np.diff(mask > 127, axis=1)
    return int(np.count_nonzero(changes[:, 1:] & changes[:, :-1])) / mask.size


def clean(clip: Clip, to_mask: Callable[[Frames], Frames]) -> Masks:
    """Yield each frame with only the walker left. `to_mask` converts a frame to white on black."""
    sample = [remove_border(to_mask(frame)) for frame in clip.sample]
    scenery = find_scenery(sample) if len(set(clip.shapes)) == 1 else None
    # Dense noise touches the body in many places, where it forms no blobs of its own.
    speckled = bool(sample) and roughness(sample[len(sample) // 2]) > _SPECKLED

    def foreground(mask: Frames) -> Frames:
        mask = remove_border(mask)
        mask = mask if scenery is None else remove_scenery(mask, scenery)
        return np.asarray(cv2.medianBlur(mask, 3), np.uint8) if speckled else mask

    blobs = [blobs_in(foreground(to_mask(frame))) for frame in clip.frames()]
    walkers = find_walker(blobs, clip.shapes)
    for mask, own, walker in zip(map(to_mask, clip.frames()), blobs, walkers, strict=True):
        if walker is None:
            yield mask if is_blank(mask) else None, False
            continue
        alone = foreground(mask) if len(walker.blobs) == len(own) else walker.cut_from(foreground(mask))
        yield alone, alone is not mask and not np.array_equal(alone, mask)


def find_scenery(sample: list[Frames]) -> Frames | None:
    """Return a mask of what stands still while the walker moves, such as a logo or a pole, or None.

    The trunk of someone who walks towards the camera is always white too. So a pixel counts as scenery only
    if it is also seen apart from every moving figure, or if its whole row is white.
    """
    if len(sample) < _MIN_FRAMES:
        return None
    lit = np.zeros_like(sample[0])
    for frame in sample:
        lit += frame > 0
    if not (still := lit >= _STILL * len(sample)).any():
        return None
    height, width = still.shape
    # In a tight crop, which is taller than wide, the body itself can fill a row.
    lines = still & (still.mean(axis=1, keepdims=True) >= 0.95) & (width >= height)

    def moves(figure: Figure) -> bool:
        share = float(still[figure.box.region][figure.drawn() > 0].mean())
        return share < _RIGID or (share < 1 and figure.has_head() and figure.likeness() >= LIKE_A_PERSON)

    apart, has_lines = np.zeros_like(lit), lines.any()
    for frame in sample:
        figures = figures_in(frame := frame * ~lines if has_lines else frame)
        moving = list(filter(moves, figures)) if len(figures) > 1 else []
        if any(figure.is_seen and figure.likeness() >= LIKE_A_PERSON for figure in moving):
            rest = frame > 0
            for figure in moving:
                rest[figure.box.region] &= figure.drawn() == 0
            apart += rest
    scenery = lines | (still & (apart >= len(sample) / 4))
    return scenery * np.uint8(255) if scenery.any() else None


def remove_scenery(frame: Frames, scenery: Frames) -> Frames:
    """Subtract the scenery, and close the cut that thin scenery leaves in the body."""
    without = cv2.subtract(frame, scenery)
    mended = cv2.morphologyEx(without, cv2.MORPH_CLOSE, _MEND, borderValue=(0,))
    return np.asarray(cv2.max(without, cv2.min(mended, cv2.min(frame, scenery))), np.uint8)
