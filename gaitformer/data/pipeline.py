"""From the decoded frames of one walk to aligned ones: levels, then clean-up, then alignment."""

from collections import Counter
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitformer.data import alignment
from gaitformer.data.alignment import ALIGNED_SHAPES, BLANK_SUM, Frames
from gaitformer.data.cleaning import Masks, clean, roughness
from gaitformer.data.clips import Clip
from gaitformer.data.files import NotAWalk
from gaitformer.data.images import NOT_SILHOUETTES
from gaitformer.data.levels import Levels, judge
from gaitformer.data.sequence import SIZE, Drop

_NOISE = 0.15  # in roughness


class Method(NamedTuple):
    """How masks become aligned frames."""

    align: bool = False  # also those that look aligned
    clean: bool = True
    published: bool = (
        False  # a public dataset: no clean-up, and frames of the model's height stay as they are
    )


class Reading(NamedTuple):
    frames: Frames  # there may be none
    numbers: NDArray[np.int64]
    drops: list[Drop]  # their paths are within the sequence's folder
    cleaned: int = 0  # the number of its frames from which clean-up removed something
    plain: bool = True  # whether the input held masks, and not labels or scores from which they were made


def process(clip: Clip, method: Method) -> Reading:
    # Among crops of many sizes, one may have an aligned frame's size by chance.
    shape, count = (Counter(clip.shapes).most_common(1) or [((), 0)])[0]
    one_size = not method.align and 2 * count > len(clip.shapes)
    levels = judge(clip.counts, clip.sample, clip.lossy, one_size and shape in ALIGNED_SHAPES)
    aligned = one_size and (
        (method.published and shape in ALIGNED_SHAPES and shape[0] == SIZE)
        or _are_aligned(clip, levels, shape)
    )
    fitted = ALIGNED_SHAPES if aligned and shape in ALIGNED_SHAPES else ()
    if fitted and levels.table is None and isinstance(array := clip.frames(), np.ndarray):
        return _fit_whole(array, clip.names)

    def to_mask(frame: Frames) -> Frames:
        frame = levels.apply(frame)
        if levels.two_valued or frame.shape in fitted:
            return frame
        return alignment.threshold(frame) if clip.lossy else alignment.remove_noise(frame)

    if clip.sample and roughness(levels.apply(clip.sample[len(clip.sample) // 2])) > _NOISE:
        raise NotAWalk(f"is noise, without any solid shape: {NOT_SILHOUETTES}")
    if method.clean and not (method.published or aligned):
        masks = clean(clip, to_mask)
    else:
        masks = ((to_mask(frame), False) for frame in clip.frames())
    return _align(clip, masks, fitted)._replace(plain=not levels.labelled)


def _are_aligned(clip: Clip, levels: Levels, shape: tuple[int, ...]) -> bool:
    sample = [levels.apply(frame) for frame in clip.sample if frame.shape == shape]
    sample = [frame for frame in sample if not alignment.is_blank(frame)]
    return bool(sample) and not levels.bordered and alignment.are_aligned(sample)


def _fit_whole(array: Frames, names: list[str]) -> Reading:
    """The usual pickle of aligned frames needs no work on each frame."""
    sums = cv2.reduce(array.reshape(len(array), -1), 1, cv2.REDUCE_SUM, dtype=cv2.CV_32S).ravel()
    kept = np.flatnonzero(sums > BLANK_SUM)
    drops = [Drop("frame", "blank", names[index]) for index in np.flatnonzero(sums <= BLANK_SUM)]
    return Reading(alignment.fit(array)[kept], kept - kept[:1], drops)


def _align(clip: Clip, masks: Masks, fitted: tuple) -> Reading:
    """Masks with a shape in `fitted` are aligned already."""
    results = np.empty((len(clip.names), SIZE, SIZE), np.uint8)
    kept, drops, cleaned = list[int](), list(clip.drops), 0
    for name, number, (mask, changed) in zip(clip.names, clip.numbers, masks, strict=True):
        if mask is None:
            drops.append(Drop("frame", "the walker is not in it", name))
        elif alignment.is_blank(mask):
            drops.append(Drop("frame", "blank", name))
        elif (
            result := alignment.fit(mask[None])[0] if mask.shape in fitted else alignment.align(mask)
        ) is None:
            drops.append(Drop("frame", "too thin to align", name))
        else:
            results[len(kept)], cleaned = result, cleaned + changed
            kept.append(number)
    numbers = np.array(kept, np.int64)
    return Reading(results[: len(kept)], numbers - numbers[:1], drops, cleaned)
