"""A video's frames as a segmenter gets them: upright, of one size, and 25 a second."""

from collections.abc import Iterator
from typing import IO

import numpy as np

from gaitformer.masks.files import NotAWalk
from gaitformer.masks.videos import Decoded, by_the_clock, decode
from gaitformer.video.camera import Picture

MIN_SIDE = 32


def pictures(file: IO[bytes], side: int) -> Iterator[tuple[int, Picture]]:
    """Yield each frame's number and picture, reduced until its shorter side is no longer than `side`."""
    size = None
    for number, decoded in by_the_clock(decode(file)):
        size = size or _size(decoded, side)
        yield number, decoded.upright("rgb24", **size)


def _size(decoded: Decoded, side: int) -> dict[str, int]:
    """Return the reduced size of a frame, with square pixels."""
    shown = np.array([decoded.frame.width * decoded.aspect, decoded.frame.height])
    width, height = np.rint(shown * min(1, side / shown.min(), 4 * side / shown.max())).astype(int).tolist()
    if min(width, height) < MIN_SIDE:
        raise NotAWalk(f"is too small to show a person: under {MIN_SIDE} pixels wide or high")
    return {"width": width, "height": height}
