"""Turns one walk's decoded frames into aligned ones, in three steps: levels, clean-up and alignment."""

import math
from collections import Counter
from contextlib import nullcontext
from threading import Lock
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitformer.masks import alignment
from gaitformer.masks.alignment import ALIGNED_SHAPES, BLANK_SUM, Frames
from gaitformer.masks.arrays import as_frames
from gaitformer.masks.axes import is_aligned_walk
from gaitformer.masks.cleaning import Masks, clean, roughness
from gaitformer.masks.clips import Clip, frame_name, from_array
from gaitformer.masks.files import NotAWalk
from gaitformer.masks.images import NOT_SILHOUETTES, are_logits
from gaitformer.masks.levels import Levels, judge
from gaitformer.masks.numbering import check_frame_count
from gaitformer.masks.sequence import SIZE, Drop

_NOISE = 0.15  # in roughness
# Small frames take many short calls. Threads that pass the GIL at each are slower than one thread alone.
_SMALL, _small_walks = 2**16, Lock()

Shapes = tuple[tuple[int, int], ...]


class Method(NamedTuple):
    """How masks become aligned frames."""

    align: bool = False  # align even frames that look aligned
    clean: bool = True
    axes: str = ""  # the order of an array's axes, such as "HWT"; by default THW or HWT, whichever fits
    trusted: bool = False  # a public benchmark: its frames of 64x64 or 64x44 are aligned already
    keep: bool = False  # keep the frames as they were given too, to show them

    def describe(self) -> str:
        """Return a sentence on the choices of `prepare` that are not the default, or nothing."""
        options = [name for name, given in (("--align", self.align), ("--no-clean", not self.clean)) if given]
        return f"Masks are prepared with {' and '.join(options)}, as in training." if options else ""


class Reading(NamedTuple):
    """The result of reading one walk."""

    frames: Frames  # there may be none
    numbers: NDArray[np.int64]
    drops: list[Drop]  # their paths are within the sequence's folder
    cleaned: int = 0  # the number of its frames from which clean-up removed something
    plain: bool = True  # whether the input held masks, and not labels or scores from which they were made
    losses: tuple[str, ...] = ()  # what the input had that aligned silhouettes lack, for a message
    given: Clip | None = None  # with `Method.keep`


def process_array(name: str, array: NDArray[Any], method: Method) -> Reading:
    """Align a walk that is an array of any numbers. `name` is the name of its file."""
    if not _is_ready(array, method):
        with _small_walks if math.prod(sorted(array.shape)[-2:]) <= _SMALL else nullcontext():
            reading = process(from_array(name, as_frames(array, method.axes, method.trusted)), method)
        scores = array.size > 0 and (array.squeeze().ndim > 3 or are_logits(array))
        return reading._replace(plain=reading.plain and not scores)
    check_frame_count("the array", len(array := np.ascontiguousarray(array)))
    sums = cv2.reduce(array.reshape(len(array), -1), 1, cv2.REDUCE_SUM, dtype=cv2.CV_32S).ravel()
    kept, blank = np.flatnonzero(sums > BLANK_SUM), np.flatnonzero(sums <= BLANK_SUM)
    drops = [Drop("frame", "blank", frame_name(name, int(index))) for index in blank]
    return Reading(alignment.fit(array)[kept], kept - kept[:1], drops, losses=_losses(array.shape[1]))


def _is_ready(array: NDArray[Any], method: Method) -> bool:
    """Whether the array is aligned and white on black already, as a usual pickle is, and needs no work."""
    if (
        method.align
        or method.axes not in ("", "THW")
        or array.dtype != np.uint8
        or array.shape[1:] not in ALIGNED_SHAPES
    ):
        return False
    sample = array[:: 1 + len(array) // 8]
    lit, white = np.count_nonzero(sample), np.count_nonzero(sample == 255)
    if not (3 * white > 2 * lit and 2 * lit < sample.size and not sample[:, 0, [0, -1]].any()):
        return False
    return _is_trusted(array.shape[1:], method) or is_aligned_walk(array)


def _is_trusted(shape: tuple[int, ...], method: Method) -> bool:
    """Whether these are a public benchmark's frames of 64 rows, which count as aligned."""
    return method.trusted and shape in ALIGNED_SHAPES and shape[0] == SIZE


def process(clip: Clip, method: Method) -> Reading:
    """Convert the frames to white on black, clean them if `method` says so, and align them."""
    # Among crops of many sizes, one may have an aligned frame's size by chance.
    shape, count = (Counter(clip.shapes).most_common(1) or [((), 0)])[0]
    one_size = not method.align and 2 * count > len(clip.shapes)
    levels = judge(clip.counts, clip.sample, clip.lossy, one_size and shape in ALIGNED_SHAPES)
    aligned = one_size and (_is_trusted(shape, method) or _are_aligned(clip, levels, shape))
    fitted = ALIGNED_SHAPES if aligned and shape in ALIGNED_SHAPES else ()

    def to_mask(frame: Frames) -> Frames:
        frame = levels.apply(frame)
        if levels.two_valued or frame.shape in fitted:
            return frame
        return alignment.threshold(frame) if clip.lossy else alignment.remove_noise(frame)

    if clip.sample and all(roughness(levels.apply(frame)) > _NOISE for frame in clip.sample):
        raise NotAWalk(f"is noise, without any solid shape: {NOT_SILHOUETTES}")
    if method.clean and not aligned:
        masks = clean(clip, to_mask)
    else:
        masks = ((to_mask(frame), False) for frame in clip.frames())
    return _align(clip, masks, fitted)._replace(
        plain=levels.labels is None,
        losses=_losses(shape[0] if fitted else SIZE, levels),
        given=clip if method.keep else None,
    )


def _losses(height: int, levels: Levels | None = None) -> tuple[str, ...]:
    losses = {
        "labels, such as body parts, which were merged into one silhouette": levels and levels.labels,
        f"aligned frames {height} pixels high, which were reduced to {SIZE}": height > SIZE,
    }
    return tuple(text for text, applies in losses.items() if applies)


def _are_aligned(clip: Clip, levels: Levels, shape: tuple[int, ...]) -> bool:
    sample = [levels.apply(frame) for frame in clip.sample if frame.shape == shape]
    sample = [frame for frame in sample if not alignment.is_blank(frame)]
    if levels.bordered or 2 * sum(map(alignment.reaches_the_top, sample)) < max(len(sample), 1):
        return False  # nearly every camera's picture, which is large, ends here
    return alignment.are_aligned(np.stack(sample))


def _to_size(mask: Frames, fitted: Shapes) -> Frames | None:
    """Align a mask. One whose shape is in `fitted` is aligned already, and only resized."""
    return alignment.fit(mask[None])[0] if mask.shape in fitted else alignment.align(mask)


def _align(clip: Clip, masks: Masks, fitted: Shapes) -> Reading:
    results = np.empty((len(clip.names), SIZE, SIZE), np.uint8)
    kept, drops, cleaned = list[int](), list(clip.drops), 0
    for name, number, (mask, changed) in zip(clip.names, clip.numbers, masks, strict=True):
        if mask is None:
            drops.append(Drop("frame", "the walker is not in it", name))
        elif alignment.is_blank(mask):
            drops.append(Drop("frame", "blank", name))
        elif (result := _to_size(mask, fitted)) is None:
            drops.append(Drop("frame", "too thin to align", name))
        else:
            results[len(kept)], cleaned = result, cleaned + changed
            kept.append(number)
    numbers = np.array(kept, np.int64)
    return Reading(results[: len(kept)], numbers - numbers[:1], drops, cleaned)
