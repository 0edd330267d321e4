"""The scene without its people, estimated for each frame from the seconds before and after it."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitformer.video.camera import Camera, Edges, Picture, Pose, travel

# In frames, of which there are 25 a second:
_STRETCH = 20  # so many share one estimate
_REACH = 70  # on either side of them
_SAMPLE_EVERY = 10

_MARGIN = 0.04  # of the longer side, around the estimate, for the camera to shake in
_MAX_TRAVEL = 0.3  # of the longer side, within the reach on both sides
_MAX_JERK = 0.12  # the same, within a stretch
_EXPOSURE_SAMPLES = 48  # pixels along the longer side
_WELL_INSIDE, _NEAR = np.ones((13, 13), np.uint8), np.ones((3, 3), np.uint8)
RIM = 2  # pixels at the picture's edge, which many cameras leave dark
_NEW_SCENE = 0.3  # of the picture: more than people cover, so the video has cut to another scene
_REPLACED = 12  # grey levels


class Shot(NamedTuple):
    picture: Picture
    pose: Pose


class View(NamedTuple):
    """A frame, and the empty scene as that frame would show it."""

    picture: Picture
    empty: Picture
    noise: NDArray[np.uint8]  # [height, width]: how much each pixel usually differs, in 1/8 grey levels


class Scene:
    """The empty scene: the median of frames that are laid over each other at one exposure."""

    def __init__(self, shots: list[Shot], middle: Shot) -> None:
        height, width, _ = middle.picture.shape
        margin = round(_MARGIN * max(height, width))
        self._size = width + 2 * margin, height + 2 * margin
        self._from_world = np.array([[1, 0, margin], [0, 1, margin], [0, 0, 1]]) @ np.linalg.inv(middle.pose)
        like = self._lay(middle.picture, middle.pose)
        layers = [_exposed(self._lay(_without_rim(shot.picture), shot.pose), like) for shot in shots]
        whole = np.pad(np.ones((height - 2 * RIM, width - 2 * RIM), np.uint8), RIM)
        seen = np.stack([self._lay(whole, shot.pose, cv2.BORDER_CONSTANT) for shot in shots]) > 0
        alike = [np.mean(_change(x[::4, ::4], like[::4, ::4]) > 2 * _REPLACED) < _NEW_SCENE for x in layers]
        seen &= np.array(alike)[:, None, None] | (sum(alike) < len(alike) / 3)  # not those across a cut
        seen |= ~seen.any(axis=0)  # there, the frames' edges are drawn out
        self._empty = _median(layers, seen)
        self._inside = cv2.erode(self._lay(whole, middle.pose, cv2.BORDER_CONSTANT), _WELL_INSIDE) > 0
        self._correction = np.eye(3)
        usual = _median([_change(layer, self._empty) for layer in layers], seen)
        self._noise = cv2.blur(cv2.convertScaleAbs(usual, alpha=8), (7, 7))

    def view(self, shot: Shot) -> View:
        """Return the next frame of the stretch, with the empty scene as that frame would show it."""
        height, width, _ = shot.picture.shape
        rough = self._from_world @ shot.pose
        matrix = self._edges.refine(shot.picture, self._correction @ rough)
        self._correction = matrix @ np.linalg.inv(rough)
        flags = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
        empty, noise = (
            np.asarray(
                cv2.warpAffine(x, matrix[:2], (width, height), None, flags, cv2.BORDER_REPLICATE), np.uint8
            )
            for x in (self._empty, self._noise)
        )
        return View(shot.picture, _exposed(empty, shot.picture), noise)

    def correct(self, earlier: View, pose: Pose, people: NDArray[np.uint8]) -> None:
        """Keep the scene of the frame before where that frame showed it, and behind the `people` in it.

        Someone who walks towards the camera covers the same pixels for so long that the median shows them.
        """
        empty = _exposed(self._lay(earlier.empty, pose), self._empty)
        shown = (_change(earlier.picture, earlier.empty) < _REPLACED / 2).view(np.uint8)
        sure = self._lay(shown | people, pose, cv2.BORDER_CONSTANT) > 0
        wrong = cv2.dilate((sure & (_change(empty, self._empty) > _REPLACED)).view(np.uint8), _NEAR) > 0
        if wrong.mean() > _NEW_SCENE:
            return
        self._empty[wrong & sure] = empty[wrong & sure]
        covered = wrong | (self._lay(people, pose, cv2.BORDER_CONSTANT) > 0)
        self._noise[covered] = np.minimum(self._noise, self._lay(earlier.noise, pose))[covered]

    @cached_property
    def _edges(self) -> Edges:
        return Edges(self._empty, self._inside)

    def _lay(self, image: Picture, pose: Pose, border: int = cv2.BORDER_REPLICATE) -> Picture:
        matrix = (self._from_world @ pose)[:2]
        return np.asarray(cv2.warpAffine(image, matrix, self._size, borderMode=border))


def stretches(pictures: Iterable[Picture]) -> Iterator[tuple[list[Shot], Scene | None]]:
    """The frames, a stretch at a time, with its scene. None where the camera moves too far to have one."""
    camera = Camera()
    shots = (Shot(picture, camera.pose_of(picture)) for picture in pictures)
    ahead = deque(islice(shots, _STRETCH + _REACH))
    past: deque[Shot] = deque(maxlen=(_STRETCH + 2 * _REACH) // _SAMPLE_EVERY)
    while ahead:
        future = list(ahead)[:: _SAMPLE_EVERY if past else max(1, len(ahead) // (past.maxlen or 1))]
        samples = [*past, *future][-(past.maxlen or 1) :]
        own = [ahead.popleft() for _ in range(min(_STRETCH, len(ahead)))]
        shape = own[0].picture.shape
        moves = travel(samples[0].pose, samples[-1].pose, shape) > _MAX_TRAVEL
        jerks = travel(own[0].pose, own[-1].pose, shape) > _MAX_JERK
        yield own, None if moves or jerks else Scene(samples, own[len(own) // 2])
        past.extend(own[::_SAMPLE_EVERY])
        ahead.extend(islice(shots, _STRETCH))


def _without_rim(picture: Picture) -> Picture:
    return np.asarray(
        cv2.copyMakeBorder(picture[RIM:-RIM, RIM:-RIM], RIM, RIM, RIM, RIM, cv2.BORDER_REPLICATE), np.uint8
    )


def _change(first: Picture, second: Picture) -> NDArray[np.uint8]:
    first, second = (np.asarray(cv2.GaussianBlur(x, (3, 3), 0), np.uint8) for x in (first, second))
    return np.asarray(cv2.cvtColor(cv2.absdiff(first, second), cv2.COLOR_RGB2GRAY))


def _exposed(picture: Picture, like: Picture) -> Picture:
    """Adjust a picture to the exposure and the white balance of `like`."""
    step = max(1, max(picture.shape) // _EXPOSURE_SAMPLES)
    ours, theirs = (x[::step, ::step].reshape(-1, 3).astype(np.float32) + 1 for x in (picture, like))
    gains = np.median(theirs / ours, axis=0)
    return np.asarray(cv2.transform(picture, np.diag(gains)))


def _median(layers: list[Picture], seen: NDArray[np.bool_]) -> Picture:
    """Each pixel's median over the layers that have `seen` [N, height, width] it.

    It is found bit by bit, which is much quicker than sorting.
    """
    channels = layers[0].size // seen[0].size
    unseen = (np.asarray(cv2.merge([x] * channels), np.uint8) for x in ~seen * np.uint8(255))
    layers = [layer | white for layer, white in zip(layers, unseen, strict=True)]
    half = np.asarray(cv2.merge([seen.view(np.uint8).sum(axis=0, dtype=np.uint8) // 2] * channels))
    median = np.zeros_like(layers[0])
    for bit in reversed(range(8)):
        trial, below = median | 1 << bit, np.zeros_like(median)
        for layer in layers:
            below += (layer < trial).view(np.uint8)
        median |= (below <= half).view(np.uint8) << bit
    return median
