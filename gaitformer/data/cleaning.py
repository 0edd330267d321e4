"""Clean-up: leaves only the walker in each of a walk's masks."""

from collections.abc import Callable, Iterator

import cv2
import numpy as np

from gaitformer.data.alignment import Frames, is_blank
from gaitformer.data.blobs import blobs_in
from gaitformer.data.borders import remove_border
from gaitformer.data.clips import Clip
from gaitformer.data.scenery import find_scenery, remove_scenery
from gaitformer.data.tracking import find_walker

_SPECKLED = 0.015  # in roughness

Masks = Iterator[tuple[Frames | None, bool]]  # None where the walker is absent; whether anything was removed


def roughness(mask: Frames) -> float:
    """The share of the pixels that differ from both neighbours in their row. A clean mask has hardly any."""
    changes = np.diff(mask > 127, axis=1)
    return int(np.count_nonzero(changes[:, 1:] & changes[:, :-1])) / mask.size


def clean(clip: Clip, to_mask: Callable[[Frames], Frames]) -> Masks:
    """`to_mask` brings one of the clip's frames to white on black."""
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
