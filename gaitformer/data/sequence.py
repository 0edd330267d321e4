"""One walk, and how already aligned frames are brought to its form."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitformer.configs.schema import FRAME_HEIGHT, FRAME_WIDTH
from gaitformer.errors import InputError

SIZE = FRAME_HEIGHT
MARGIN = (SIZE - FRAME_WIDTH) // 2  # the columns on each side that the model does not see

_ALIGNED_SHAPES = ((64, 64), (64, 44), (128, 128), (128, 88))
_BLANK_SUM = 10_000


@dataclass(frozen=True)
class Sequence:
    subject: str
    condition: str
    view: str
    frames: NDArray[np.uint8]  # [T, 64, 64], white on black
    frame_numbers: NDArray[np.int64]  # [T], rising from 0; a dropped frame leaves a gap


def clean_aligned(frames: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Aligned frames as white on black, 0..255 and 64x64, without the blank ones; and their numbers."""
    if frames.size == 0:
        return np.zeros((0, SIZE, SIZE), np.uint8), np.zeros(0, np.int64)
    if frames.shape[1:] not in _ALIGNED_SHAPES:
        sizes = ", ".join(f"{height}x{width}" for height, width in _ALIGNED_SHAPES)
        raise InputError(f"has shape {list(frames.shape)}; expected [T, height, width], aligned at {sizes}")
    frames = _white_on_black(frames)
    kept = np.flatnonzero(frames.sum(axis=(1, 2), dtype=np.uint32) > _BLANK_SUM)
    if frames.shape[1] != SIZE:
        half = (frames.shape[2] // 2, SIZE)
        frames = np.stack([cv2.resize(frame, half, interpolation=cv2.INTER_AREA) for frame in frames])
    if frames.shape[2] != SIZE:
        frames = np.pad(frames, ((0, 0), (0, 0), (MARGIN, MARGIN)))
    return frames[kept], kept - kept[:1]


def _white_on_black(frames: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Judge levels and polarity once for the whole sequence."""
    low, high = int(frames.min()), int(frames.max())
    if (low, high) != (0, 255):
        frames = np.rint((frames - low) * (255 / max(high - low, 1))).astype(np.uint8)
    # An aligned body is centred, so the frame's left and right edges are background.
    return 255 - frames if frames[:, :, [0, -1]].mean() > 0.75 * 255 else frames
