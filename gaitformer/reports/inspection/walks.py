"""Measures a walk's gait cycle, and says what is suspect about it."""

from collections import Counter
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitformer.masks.alignment import Frames
from gaitformer.masks.blobs import LIKE_A_PERSON, likeness
from gaitformer.masks.reading import Reading
from gaitformer.masks.sequence import SIZE

_MEASURED = 200  # frames from the walk's start
_STEPS = 6, 45  # the shortest and the longest time after which a pose is looked for again, in frames
_LONGEST_STEP = 18  # frames, at 25 a second
_STRIDE = 17  # pixels by which the feet's spread varies in a side view
_JUMP = 0.55  # neighbouring frames overlap by about 0.85


class Finding(NamedTuple):
    text: str
    weight: float  # from 1 for a doubt to 10 for a walk that is lost


def cycle_length(frames: Frames, numbers: NDArray[np.int64]) -> float | None:
    """The frames that two steps take, from the time after which the legs repeat. None if they never do."""
    frames, numbers = frames[:_MEASURED], numbers[:_MEASURED]
    legs = frames[:, SIZE // 2 :: 2, ::2].reshape(len(frames), -1).astype(np.float32)
    legs -= legs.mean(axis=0)
    energy, lags = np.square(legs).sum(axis=1), np.minimum(abs(numbers[:, None] - numbers), 2 * _STEPS[1])
    distances = energy[:, None] + energy - 2 * legs @ legs.T
    pairs = np.bincount(lags.ravel(), minlength=_STEPS[1] + 2)
    curve = np.bincount(lags.ravel(), distances.ravel(), len(pairs)) / np.where(pairs >= 8, pairs, np.nan)
    for lag in range(*_STEPS):
        before, least, after = curve[lag - 1 : lag + 2]
        if before > least <= after and least < 0.8 * np.nanmax(curve[:lag]):
            exact = lag + (before - after) / (2 * (before + after - 2 * least))
            return float(exact * (2 if lag < _LONGEST_STEP or _is_one_step(frames, lags == lag // 2) else 1))
    return None


def _is_one_step(frames: Frames, halfway: NDArray[np.bool_]) -> bool:
    """Whether the feet open only once before the legs repeat, as from the side, where both steps look alike.

    `halfway` [T, T] marks the pairs of frames that lie half of that time apart.
    """
    feet = frames[:, -SIZE // 6 :].max(axis=1) > 127
    spread = SIZE - feet.argmax(axis=1) - feet[:, ::-1].argmax(axis=1)
    swing = spread - spread.mean()
    is_opposed = swing @ halfway @ swing < -0.6 * swing.var() * halfway.sum()
    return bool(is_opposed and np.ptp(np.percentile(spread, [10, 90])) > _STRIDE)


def findings(reading: Reading, cycle: float | None, period: int, left_out: Counter[str]) -> list[Finding]:
    """List what is suspect about a walk, the worst first. `period` is the model's gait cycle."""
    frames, found = reading.frames, []
    count, lost = len(frames), left_out.total()
    if 2 * count < period:
        found.append(Finding("too short to show a step", 8 - 4 * count / period))
    elif count < period:
        found.append(Finding("shorter than a gait cycle", 2))
    sample = frames[:: 1 + count // 12]
    if (odd := np.mean([likeness(frame) < LIKE_A_PERSON for frame in sample])) > 0.15:
        found.append(Finding(f"{odd:.0%} of the frames do not look like an upright person", 2 + 6 * odd))

    shapes = frames[:_MEASURED].reshape(min(count, _MEASURED), -1)
    pairs = pairwise(shapes)
    overlaps = np.array(
        [cv2.sumElems(cv2.min(a, b))[0] / (cv2.sumElems(cv2.max(a, b))[0] or 1) for a, b in pairs]
    )
    overlaps = overlaps[np.diff(reading.numbers[:_MEASURED]) == 1]
    if len(overlaps) and (jumps := np.mean(overlaps < _JUMP)) > 0.05:
        found.append(Finding(f"the shape jumps between {jumps:.0%} of the frames", 2 + 5 * jumps))
    if len(overlaps) and (still := np.mean(overlaps > 0.995)) > 0.3:
        found.append(Finding(f"{still:.0%} of the frames repeat the one before", 2 + 5 * still))
    if cycle is None and count >= 1.5 * period:
        found.append(Finding("no gait cycle shows", 1.5))
    if cycle and not period / 1.7 < cycle < 1.5 * period:
        found.append(
            Finding(f"its cycle is far from the model's {period} frames: is the frame rate right?", 3)
        )

    if lost > 0.1 * (count + lost):
        found.append(
            Finding(f"{lost / (count + lost):.0%} of the frames are left out", 1 + 6 * lost / (count + lost))
        )
    if damaged := sum(drop.number for drop in reading.drops if drop.what == "file"):
        found.append(Finding(f"{damaged:,} of its files cannot be used", 3))
    if 2 * reading.cleaned > count:
        found.append(Finding("clean-up has changed most frames", 1))
    return sorted(found, key=lambda finding: -finding.weight)
