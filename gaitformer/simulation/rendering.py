"""Synthetic footage, for the demo and the tests: drawn walkers in front of a drawn scene."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitformer.errors import needs_extra
from gaitformer.masks.videos import RATE
from gaitformer.simulation.walkers import film
from gaitformer.video.camera import Picture

Clothes = tuple[tuple[int, int, int], tuple[int, int, int]]  # above and below the waist, in RGB
DARK_CLOTHES: Clothes = (150, 40, 35), (30, 35, 70)


def draw_scene(size: tuple[int, int], rng: np.random.Generator) -> Picture:
    """A blotchy wall above a lawn. `size` is the height and the width."""
    height, width = size
    scene = np.where(np.arange(height)[:, None, None] < 0.55 * height, (170, 165, 150), (95, 135, 85))
    for cells, strength in ((6, 12), (50, 6)):
        scene = scene + cv2.resize(rng.normal(0, strength, (cells, cells)), (width, height))[..., None]
    return np.asarray(scene.clip(0, 255), np.uint8)


def draw_walker(picture: Picture, mask: NDArray[np.uint8], clothes: Clothes = DARK_CLOTHES) -> Picture:
    """The picture with a person in it, wherever `mask` [height, width] is not zero."""
    _, top, _, height = cv2.boundingRect(mask)
    colours = np.where(np.arange(len(mask))[:, None, None] < top + height / 2, *np.array(clothes, np.uint8))
    return np.where(mask[..., None] > 0, colours, picture)


def write_video(path: Path, pictures: Iterable[Picture], rate: int = RATE) -> None:
    with needs_extra("video"):
        import av

    first = next(pictures := iter(pictures))
    with av.open(str(path), "w") as video:
        stream = video.add_stream("mpeg4", rate=rate, options={"qmin": "2", "qmax": "3"})
        stream.height, stream.width, _ = first.shape
        for picture in chain([first], pictures):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        video.mux(stream.encode())


def film_walk(path: Path, walk: NDArray[np.uint8], rng: np.random.Generator) -> None:
    """Write a video in which the aligned silhouettes [T, 64, 44] cross a scene from the right to the left."""
    scene, masks = draw_scene((240, 240), rng), film(walk[::-1], (240, 240))[::-1]
    empty = [scene] * (RATE // 2)
    write_video(path, [*empty, *(draw_walker(scene, mask) for mask in masks), *empty])
