"""Aligns a white-on-black mask: scales the body to fill the height of a 64x64 frame, and centres it."""

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitformer.masks.sequence import MARGIN, SIZE

Frames = NDArray[np.uint8]

ALIGNED_SHAPES = ((64, 64), (64, 44), (128, 128), (128, 88))
BLANK_SUM = 10_000  # 39 white pixels are blank, and 40 are not
_NEAR = np.ones((5, 5), np.uint8)
_MOST = 0.75  # of a walk's frames
_AT_EACH_END = 0.07  # of an aligned body, in the top quarter of the frame and in the bottom one
# As shares of an aligned frame's height:
_SLACK = 3 / 64  # the body reaches into so many rows at the top and at the bottom
_FILLED_ROWS = 0.85
_OFF_CENTRE = 5 / 64  # the column that halves the body's mass is so near to the middle


def threshold(frame: Frames) -> Frames:
    return np.asarray(cv2.threshold(frame, 127, 255, cv2.THRESH_BINARY)[1], np.uint8)


def remove_noise(frame: Frames) -> Frames:
    """Threshold a frame if it has non-black pixels away from the body. A soft edge alone is kept."""
    body = threshold(frame)
    return body if cv2.countNonZero(cv2.subtract(frame, cv2.dilate(body, _NEAR))) else frame


def is_blank(frame: Frames) -> bool:
    return cv2.sumElems(frame)[0] <= BLANK_SUM


def _slack(height: int) -> int:
    return max(1, round(_SLACK * height))


def reaches_the_top(frame: Frames) -> bool:
    return cv2.countNonZero(frame[: _slack(len(frame))]) > 0


def are_aligned(sample: Frames) -> bool:
    """Whether some frames [T, H, W] of a walk are aligned already: the body fills the height, centred."""
    _, height, width = sample.shape
    quarter, middle = height // 4, width // 2
    lit = (sample > 63).astype(np.float32)  # sums of floats are the quickest, as matrix products
    rows = lit @ np.ones(width, np.float32)
    mass = rows.sum(axis=1)
    reaches = rows[:, : _slack(height)].any(axis=1) & rows[:, -_slack(height) :].any(axis=1)
    shown, reaching = np.count_nonzero(mass), np.count_nonzero(reaches)
    if not 0 < shown <= 2 * reaching:
        return False
    # Specks can reach the top and the bottom too, but they leave rows without two pixels side by side.
    # A pole has such rows, but too little of the mass.
    body = lit[:, :, max(0, middle - height // 3) : middle + height // 3]
    solid = np.count_nonzero(np.einsum("thw,thw->th", body[:, :, 1:], body[:, :, :-1]), axis=1)
    ends = np.minimum(rows[:, :quarter].sum(axis=1), rows[:, -quarter:].sum(axis=1))
    filled = reaches & (solid >= _FILLED_ROWS * height) & (ends >= _AT_EACH_END * mass)
    columns = (np.ones(height, np.float32) @ lit).cumsum(axis=1)
    offsets = abs(np.count_nonzero(2 * columns < mass[:, None], axis=1) - middle)
    roughly = np.count_nonzero(reaches & (offsets <= _OFF_CENTRE * height)) >= _MOST * shown
    # Alignment without clean-up shrinks the body in some frames, but then it has centred them exactly.
    exactly = np.count_nonzero(offsets <= 1) >= 0.9 * shown
    return bool((roughly or exactly) and 2 * np.count_nonzero(filled) >= reaching)


def align(frame: Frames) -> Frames | None:
    """Crop to the body's rows, scale them to 64, and keep 64 columns around it. None if it is too thin."""
    _, top, _, height = cv2.boundingRect(frame)
    if (width := SIZE * frame.shape[1] // height) == 0:
        return None
    scaled = cv2.resize(frame[top : top + height], (width, SIZE), interpolation=cv2.INTER_CUBIC)
    running = cv2.reduce(scaled, 0, cv2.REDUCE_SUM, dtype=cv2.CV_32S).ravel().cumsum()
    if running[-1] == 0:
        return None
    left = int(running.searchsorted(running[-1] // 2, side="right")) - SIZE // 2
    kept = scaled[:, max(left, 0) : left + SIZE]
    aligned = np.zeros((SIZE, SIZE), np.uint8)
    aligned[:, max(-left, 0) :][:, : kept.shape[1]] = kept
    return aligned


def fit(frames: Frames) -> Frames:
    """Resize or pad frames [T, H, W] that have one of the `ALIGNED_SHAPES` to [T, 64, 64]."""
    if frames.shape[1] != SIZE:
        half = (frames.shape[2] // 2, SIZE * len(frames))
        rows = cv2.resize(frames.reshape(-1, frames.shape[2]), half, interpolation=cv2.INTER_AREA)
        frames = np.asarray(rows, np.uint8).reshape(len(frames), SIZE, -1)
    if frames.shape[2] == SIZE:
        return frames
    padded = np.zeros((len(frames), SIZE, SIZE), np.uint8)  # np.pad would take most of a small walk's time
    padded[:, :, MARGIN:-MARGIN] = frames
    return padded
