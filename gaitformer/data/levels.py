"""Brings a sequence to white on black and 0..255, judging levels and polarity once for all its frames."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitformer.data.images import NOT_SILHOUETTES
from gaitformer.errors import InputError

_FAINT = 32  # a range below this is a pair of labels, or noise
_NEAR = 24  # of 255: a mask has most of its pixels this near to one of its two levels


@dataclass(frozen=True)
class Levels:
    table: NDArray[np.uint8] | None  # None where nothing changes
    two_valued: bool
    inverted: bool

    def apply(self, frame: NDArray[np.uint8]) -> NDArray[np.uint8]:
        if self.table is None:
            return frame
        if self.inverted and frame.min() == frame.max():  # a blank frame may be black even so
            return np.zeros_like(frame)
        return np.asarray(cv2.LUT(frame, self.table), np.uint8)


class Survey:
    """Gathers a sequence's grey levels, a frame or a stack of frames at a time."""

    def __init__(self) -> None:
        self._counts, self._edge_sum, self._edge_count = np.zeros(256), 0.0, 0

    def add(self, frames: NDArray[np.uint8]) -> None:
        rows = frames.reshape(-1, frames.shape[-1])
        total, lit = cv2.sumElems(rows)[0], cv2.countNonZero(rows)
        high = 255 if total == 255 * lit else int(rows.max())
        if total == high * lit:  # a clean mask, which is far quicker to count so
            self._counts[0] += rows.size - lit
            self._counts[high] += lit
        else:
            self._counts += cv2.calcHist([rows], [0], None, [256], [0, 256]).ravel()
        self._edge_sum += int(rows[:, :: rows.shape[1] - 1].sum())
        self._edge_count += 2 * len(rows)

    def judge(self, aligned: bool, lossy: bool = False) -> Levels:
        used, total = np.flatnonzero(self._counts), self._counts.sum()
        low, high = (int(used[0]), int(used[-1])) if len(used) else (0, 0)
        if high - low < _FAINT and len(used) > 2:
            if lossy or self._counts[low] > 0.99 * total:
                return Levels(np.zeros(256, np.uint8), two_valued=True, inverted=False)
            raise InputError(
                f"has {len(used)} levels from {low} to {high}; a mask has two, such as 0 and 255"
            )
        if lossy and low < high:  # JPEG overshoots at edges, so the extremes are not the two levels
            middle = (low + high) // 2 + 1
            low, high = _median(self._counts[:middle]), middle + _median(self._counts[middle:])
        scale = 255 / max(high - low, 1)
        stretched = (np.arange(256) - low) * scale
        table = np.rint(stretched).clip(0, 255).astype(np.uint8)
        near = self._counts[(abs(stretched) <= _NEAR) | (abs(stretched - 255) <= _NEAR)].sum()
        # A person cut out of a photograph is grey within. So is a speck that alignment has blown up.
        dark, grey, light = np.bincount(np.digitize(table, [64, 192]), self._counts, 3)
        if near < total / 2 or (not aligned and grey > max(min(dark, light), 0.01 * total)):
            raise InputError(f"is mostly grey, like a photograph: {NOT_SILHOUETTES}")
        # The body is seldom at the frame's left and right edges.
        inverted = (self._edge_sum / max(self._edge_count, 1) - low) * scale > 0.75 * 255
        unchanged = (low, high, inverted) == (0, 255, False)
        return Levels(None if unchanged else 255 - table if inverted else table, len(used) <= 2, inverted)


def _median(counts: NDArray[np.float64]) -> int:
    return int(counts.cumsum().searchsorted(counts.sum() / 2))
