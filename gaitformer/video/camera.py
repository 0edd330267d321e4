"""Measures how the camera shakes and drifts, so that frames can be laid over each other."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

Picture = NDArray[np.uint8]  # [height, width, 3], RGB
Pose = NDArray[np.float64]  # [3, 3]: takes a frame's pixels to those of the video's first frame

_SIDE = 320  # pixels: larger pictures are reduced first
_GRID = 11  # points along each side
_FLOW: dict[str, Any] = {"winSize": (15, 15), "maxLevel": 3, "minEigThreshold": 1e-3}
_MIN_POINTS = 30
_MIN_SPREAD = 0.25  # of the picture's area. Points that agree within less may all lie on a person.
_EDGE_POINTS, _EDGE_STEPS, _EDGE_BLUR = 1500, 5, 1.0
_KEY_EVERY = 10  # frames. Measuring each against the one before would add up more errors.


class Camera:
    """Follows a grid of points, each with one vote, so that a person in view is outvoted by the scene."""

    def __init__(self) -> None:
        self._key: Picture | None = None
        self._key_pose = self._pose = np.eye(3)
        self._count = 0

    def pose_of(self, picture: Picture) -> Pose:
        """Return the camera's pose in the next frame. A scene without texture counts as not moving."""
        detail, enlarge = _detail(picture, _reduction(picture))
        if self._key is not None and (motion := _motion(detail, self._key)) is not None:
            self._pose = self._key_pose @ enlarge @ motion @ np.linalg.inv(enlarge)
        if self._count % _KEY_EVERY == 0:
            self._key, self._key_pose = detail, self._pose
        self._count += 1
        return self._pose


class Edges:
    """The strongest edges of an empty scene. They place a frame where too few points could be followed,
    as before a bare wall, and no person in the frame can pull them along.
    """

    def __init__(self, empty: Picture, inside: NDArray[np.bool_]) -> None:
        step = self._step = _reduction(empty)
        detail, self._enlarge = _detail(empty, step)
        smooth = cv2.GaussianBlur(detail.astype(np.float32), (0, 0), _EDGE_BLUR)
        down, across = np.gradient(smooth)
        strength = np.hypot(down, across) * inside[::step, ::step][: len(down), : down.shape[1]]
        y, x = np.unravel_index(np.argsort(strength, axis=None)[-_EDGE_POINTS:], strength.shape)
        self._points, self._levels = np.stack([x, y, np.ones_like(x)]), smooth[y, x]
        height, width = smooth.shape
        self._centred = np.array([[2 / width, 0, -1], [0, 2 / width, -height / width], [0, 0, 1]])
        places = self._centred @ self._points
        self._slopes = np.concatenate([across[y, x] * places, down[y, x] * places])

    def refine(self, picture: Picture, guess: Pose) -> Pose:
        """Refine `guess`, the map from the frame's pixels to the scene's, by Gauss-Newton steps."""
        detail, enlarge = _detail(picture, self._step)
        smooth = cv2.GaussianBlur(detail.astype(np.float32), (0, 0), _EDGE_BLUR)
        to_frame = np.linalg.solve(guess @ enlarge, self._enlarge)
        for _ in range(_EDGE_STEPS):
            x, y, _ = (to_frame @ self._points).astype(np.float32)[:, None]
            errors = self._levels - cv2.remap(smooth, x, y, cv2.INTER_LINEAR, borderValue=(1e4,))[0]
            weighted = self._slopes / (1 + (errors / (2 * np.median(abs(errors)) + 1)) ** 2) ** 2
            normal = weighted @ self._slopes.T
            # Damped, since a single straight edge says nothing of a shift along it.
            change = np.linalg.solve(normal + (0.02 * normal.trace() + 1) * np.eye(6), weighted @ errors)
            to_frame = to_frame @ (np.eye(3) + np.vstack([change.reshape(2, 3), [0, 0, 0]]) @ self._centred)
        return self._enlarge @ np.linalg.inv(enlarge @ to_frame)


def _reduction(picture: Picture) -> int:
    return max(1, round(max(picture.shape) / _SIDE))


def _detail(picture: Picture, step: int) -> tuple[Picture, Pose]:
    """Return a reduced high-pass image and the matrix that scales it back."""
    grey = cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)
    grey = cv2.resize(grey, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA)
    detail = cv2.addWeighted(cv2.GaussianBlur(grey, (3, 3), 0), 3, cv2.blur(grey, (9, 9)), -3, 128)
    return np.asarray(detail), np.array([[step, 0, (step - 1) / 2], [0, step, (step - 1) / 2], [0, 0, 1]])


def _motion(picture: Picture, key: Picture) -> Pose | None:
    """Estimate the camera's motion from `picture` to the frame `key`."""
    height, width = picture.shape
    shares = (np.arange(_GRID, dtype=np.float32) + 0.5) / _GRID
    points = np.stack(np.meshgrid(shares * width, shares * height), axis=-1).reshape(-1, 2)
    moved, found, _ = cv2.calcOpticalFlowPyrLK(picture, key, points, points.copy(), **_FLOW)
    points, moved = points[found.ravel() > 0], moved[found.ravel() > 0]
    if len(points) < _MIN_POINTS:
        return None
    motion, agree = cv2.estimateAffine2D(points, moved, ransacReprojThreshold=0.5, maxIters=200)
    agreeing = points[agree.ravel() > 0]
    if motion is None or len(agreeing) < _MIN_POINTS:
        return None
    spread = cv2.contourArea(cv2.convexHull(agreeing)) / picture.size
    return np.vstack([motion, [0, 0, 1]]) if spread >= _MIN_SPREAD else None


def travel(first: Pose, second: Pose, shape: tuple[int, ...]) -> float:
    """How far the picture's corners move between two poses, as a share of its longer side."""
    height, width = shape[:2]
    corners = np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])
    moves = np.linalg.solve(first, second) @ corners - corners
    return float(np.linalg.norm(moves, axis=0).mean()) / max(height, width)
