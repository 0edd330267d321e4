"""From a white-on-black mask to a 64x64 frame that the body fills from top to bottom, centred."""

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitformer.data.sequence import MARGIN, SIZE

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
    """Threshold a frame that has anything but black away from the body. A soft edge alone is kept."""
    body = threshold(frame)
    return body if cv2.countNonZero(cv2.subtract(frame, cv2.dilate(body, _NEAR))) else frame


def is_blank(frame: Frames) -> bool:
    return cv2.sumElems(frame)[0] <= BLANK_SUM


def are_aligned(sample: list[Frames]) -> bool:
    """Whether the body spans the height and is centred, in frames of one size that are not blank."""
    height, width = sample[0].shape
    slack, off_centre, middle = max(1, round(_SLACK * height)), round(_OFF_CENTRE * height), width // 2
    reaches = np.array([frame[:slack].max() > 63 and frame[-slack:].max() > 63 for frame in sample])
    if reaches.mean() < 0.5:
        return False
    lit = np.stack(sample) > 63
    columns = lit.sum(axis=1, dtype=np.int32).cumsum(axis=1)
    offsets = abs((2 * columns < columns[:, -1:]).sum(axis=1) - middle)
    # Specks can reach the top and the bottom too, but they leave rows without two pixels side by side.
    body = lit[reaches, :, max(0, middle - height // 3) : middle + height // 3]
    filled = (body[:, :, 1:] & body[:, :, :-1]).any(axis=2).sum(axis=1) >= _FILLED_ROWS * height
    rows = body.sum(axis=2, dtype=np.int32)
    ends = np.minimum(rows[:, : height // 4].sum(axis=1), rows[:, -height // 4 :].sum(axis=1))
    filled &= ends >= _AT_EACH_END * rows.sum(axis=1)  # and a pole has too little of the mass
    # Alignment without clean-up shrinks the body in some frames, but then it has centred them exactly.
    centred = (reaches & (offsets <= off_centre)).mean() >= _MOST or (offsets <= 1).mean() >= 0.9
    return bool(centred and filled.mean() >= 0.5)


def align(frame: Frames) -> Frames | None:
    """Keep the body's rows, scale them to 64, and cut 64 columns around its middle. None for a sliver."""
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
    """Frames [T, H, W] of one of the aligned shapes -> [T, 64, 64]."""
    if frames.shape[1] != SIZE:
        half = (frames.shape[2] // 2, SIZE * len(frames))
        rows = cv2.resize(frames.reshape(-1, frames.shape[2]), half, interpolation=cv2.INTER_AREA)
        frames = np.asarray(rows, np.uint8).reshape(len(frames), SIZE, -1)
    return frames if frames.shape[2] == SIZE else np.pad(frames, ((0, 0), (0, 0), (MARGIN, MARGIN)))
