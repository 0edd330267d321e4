"""Tells the pixels of people from those of the scene and of shadows, given a frame and its empty scene.

Contrast is a pixel's change as a share of the scene's brightness there. A shadow darkens without changing
the colour, as grey clothes do too. It is told from them by its soft edges, by the texture that shows in it,
by lying flat on the ground, or by the better shape that a person has without it.
"""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitformer.masks.alignment import align
from gaitformer.masks.blobs import likeness
from gaitformer.video.camera import Picture
from gaitformer.video.scene import RIM, View

Pixels = NDArray[np.bool_]

_NOISES = 4.5  # a change counts from so many times the pixel's usual one
_LEAST_CHANGE, _SURE_CHANGE = 2, 30  # grey levels
_LEAST_CONTRAST = 0.035
_EDGE = 0.42  # a blurred outline lies where the contrast has fallen to this share of the highest nearby
_SHADE = 0.5  # the contrast of the darkest soft shadow
_PALE = 0.2  # clothes of less contrast show only in patches
_TINT = 0.12  # a shadow darkens the three colours alike, within this contrast
_SPECK, _SPECK_CONTRAST = 30, 0.12  # pixels; and the contrast that a smaller blob needs
_LOWEST_BODY = 20  # pixels
_MOVING = 0.05  # of a figure and its margin

# As shares of a body's height:
_NECK, _CHEST, _WAIST, _KNEES, _SHINS = 0.14, 0.23, 0.55, 0.62, 0.78  # from the top
_SEAM, _PATCH = 0.035, 0.14  # gaps are closed up to the first width, and in pale clothes up to the second
_TRUNK = 0.1  # no trunk is narrower
_LEG, _FOOT, _STRIDE = 0.1, 0.11, 0.24  # the last is how far a foot gets from under the trunk


class Evidence(NamedTuple):
    """Maps [height, width] of how a frame differs from its empty scene."""

    clear: Pixels  # changed, and no soft shadow
    changed: Pixels
    faint: Pixels  # changed at least on average with its neighbours, as pale clothes are
    contrast: NDArray[np.float32]
    dimmed: Pixels  # darker but of the same colour, as in a shadow
    green: NDArray[Any]  # [height, width, 2]: that of the picture and of the empty scene


def foreground(view: View, sensitivity: float = 1.0) -> Pixels:
    """The people in a frame. A higher `sensitivity` takes fainter changes for them."""
    people = np.zeros(view.noise.shape, bool)
    for columns in _changed_columns(view, sensitivity):
        people[:, columns] = _people(
            View._make(np.ascontiguousarray(x[:, columns]) for x in view), sensitivity
        )
    return people


def _changed_columns(view: View, sensitivity: float) -> list[slice]:
    """Find the columns that differ from the scene, so that the slow tests can skip the others."""
    height = len(view.noise)
    red, green, blue = cv2.split(cv2.absdiff(view.picture, view.empty))
    change = cv2.blur(cv2.max(cv2.max(red, green), blue), (3, 3))
    floor = cv2.convertScaleAbs(view.noise, alpha=_NOISES / 8, beta=2 * _LEAST_CHANGE)
    changed = change > cv2.convertScaleAbs(np.minimum(floor, _SURE_CHANGE), alpha=1 / sensitivity)
    upright = _morph(changed, cv2.MORPH_ERODE, _box(7, 3)).max(axis=0, keepdims=True)
    edges = np.diff(_morph(upright, cv2.MORPH_DILATE, _box(1, height / 4))[0], prepend=False, append=False)
    return [slice(*pair) for pair in np.flatnonzero(edges).reshape(-1, 2)]


def _people(view: View, sensitivity: float) -> Pixels:
    evidence = _weigh(view, sensitivity)
    dense = evidence.clear & (cv2.blur(255 * evidence.clear.view(np.uint8), (5, 5)) > 90)
    solid = _without_specks(_morph(dense, cv2.MORPH_OPEN, _box(3, 1)), evidence.contrast)
    # A head and legs belong together if anything at all shows between them.
    between = _morph(_morph(solid, cv2.MORPH_DILATE, _box(1, 5)), cv2.MORPH_CLOSE, _box(len(solid) / 2.5, 1))
    linked = _morph(solid | (between & evidence.faint), cv2.MORPH_CLOSE, _box(len(solid) / 10, 3))
    _, labels, boxes, _ = cv2.connectedComponentsWithStats(linked.view(np.uint8))
    people = np.zeros_like(solid)
    for label in np.flatnonzero(boxes[1:, cv2.CC_STAT_HEIGHT] >= _LOWEST_BODY / 2) + 1:
        left, top, width, height, _ = boxes[label]
        margin = height // 8
        region = np.s_[top : top + height, max(left - margin, 0) : left + width + margin]
        own = (labels[region] == label) & solid[region]
        people[region] |= _complete(own, Evidence._make(x[region] for x in evidence))
    # A figure that reaches the rim goes on through it where the picture has changed there.
    return people | (np.pad(people[RIM:-RIM, RIM:-RIM], RIM, "edge") & evidence.changed)


def _weigh(view: View, sensitivity: float) -> Evidence:
    picture, empty = (cv2.GaussianBlur(x, (3, 3), 0) for x in view[:2])
    ground = cv2.cvtColor(empty, cv2.COLOR_RGB2GRAY) + np.float32(10)
    changes = cv2.split(cv2.subtract(picture, empty, dtype=cv2.CV_32F))
    change = np.maximum(np.maximum(abs(changes[0]), abs(changes[1])), abs(changes[2]))
    noise = np.minimum(view.noise * np.float32(_NOISES / 8) + _LEAST_CHANGE, _SURE_CHANGE)
    floor = np.maximum(noise, _LEAST_CONTRAST * ground) / sensitivity
    contrast = change / ground
    changed = (change > floor) & (contrast > _EDGE * np.minimum(cv2.dilate(contrast, _box(5, 5)), 0.9))

    red, green, blue = (x / (y + np.float32(10)) for x, y in zip(changes, cv2.split(empty), strict=True))
    untinted = np.maximum(abs(red - green), abs(blue - green)) < _TINT
    steepness = cv2.morphologyEx(green, cv2.MORPH_GRADIENT, _box(5, 5))
    sharp = changed & ~(untinted & (contrast < _SHADE) & (steepness < 0.6 * contrast + 0.025))
    # Smooth clothes are sharp only at their outline, and have about its contrast within.
    outline = cv2.morphologyEx(
        cv2.convertScaleAbs(contrast * sharp, alpha=200), cv2.MORPH_CLOSE, _box(1, len(sharp) / 4)
    )
    clear = sharp | (changed & (outline > 0) & (200 / _EDGE * contrast > outline))

    apart = (cv2.dilate(contrast, _box(3, 3)) < _PALE).astype(np.float32)  # from the blur of strong changes
    faint = cv2.blur(change * apart, (5, 5)) > 0.4 * floor * cv2.blur(apart, (5, 5)) + 0.1
    greens = cv2.merge([cv2.extractChannel(x, 1) for x in (picture, empty)])
    clear = np.pad(clear[RIM:-RIM, RIM:-RIM], RIM)
    return Evidence(clear, changed, changed | (faint & (apart > 0)), contrast, untinted & (green < 0), greens)


def _complete(body: Pixels, evidence: Evidence) -> Pixels:
    """Grow a figure's clear pixels into its mask, removing its shadow and adding its pale parts."""
    _, top, _, height = cv2.boundingRect(body.view(np.uint8))
    if height < _LOWEST_BODY:
        return body
    if (lit := _without_shade(body, evidence)) is not body:
        return _complete(
            lit,
            evidence._replace(changed=lit, faint=lit, dimmed=evidence.dimmed & (evidence.contrast > _SHADE)),
        )
    depth = ((np.arange(len(body)) - top) / height)[:, None]
    seam = _disk(_SEAM * height)
    body = body | (_filled(_morph(body, cv2.MORPH_CLOSE, seam)) & evidence.changed)
    body = _with_pale_trunk(_without_shadow(body, evidence, depth, height), evidence, depth, height)
    body = _morph(body, cv2.MORPH_CLOSE, seam)
    body |= _filled(body & (depth < _WAIST))
    return cv2.medianBlur(body.view(np.uint8), 3) > 0


def _without_specks(pixels: Pixels, contrast: NDArray[np.float32]) -> Pixels:
    """Remove the small, faint marks that compression leaves where someone has passed."""
    count, labels, stats, _ = cv2.connectedComponentsWithStats(pixels.view(np.uint8))
    strong = np.bincount(labels[pixels & (contrast > _SPECK_CONTRAST)], minlength=count) > 0
    return pixels & np.take(strong | (stats[:, cv2.CC_STAT_AREA] > _SPECK), np.asarray(labels, np.intp))


def _without_shade(body: Pixels, evidence: Evidence) -> Pixels:
    """Drop all that could be shade, if the rest is more like a person or the scene shows through it all."""
    shade = body & evidence.dimmed & (evidence.contrast <= _SHADE)
    if (share := np.count_nonzero(shade) / np.count_nonzero(body)) < 0.15:
        return body
    if share > 0.9:
        texture = cv2.Laplacian(evidence.green, cv2.CV_32F)[_morph(shade, cv2.MORPH_ERODE, _box(5, 5))]
        (own, shared), (_, behind) = texture.T @ texture
        return body & ~shade if len(texture) > _SPECK and shared > 0.7 * np.sqrt(own * behind) else body
    lit = _morph(body & ~shade, cv2.MORPH_OPEN, _box(3, 3))
    if np.count_nonzero(lit.any(axis=1)) < 0.8 * np.count_nonzero(body.any(axis=1)):
        return body
    before, after = (align(255 * x.view(np.uint8)) for x in (body, lit))
    is_better = before is not None and after is not None and likeness(after) > likeness(before) + 0.08
    return lit if is_better else body


def _without_shadow(body: Pixels, evidence: Evidence, depth: NDArray[Any], height: int) -> Pixels:
    contrast, shade = evidence.contrast, evidence.dimmed & (depth > _SHINS)
    under = _morph(
        (body & (depth < _WAIST)).max(axis=0, keepdims=True), cv2.MORPH_DILATE, _box(1, 2 * _STRIDE * height)
    )
    thighs = (contrast * evidence.dimmed)[body & under & (depth > _KNEES) & (depth < _SHINS)]
    trousers = float(np.median(thighs)) if thighs.size else 0.0
    # What lies beyond the feet's reach is shadow for sure, and shows how dark the rest of it is.
    beyond = body & ~under & (depth > _WAIST)
    if np.count_nonzero(beyond & evidence.dimmed) > height / 4:
        darkness = np.percentile(contrast[beyond & evidence.dimmed], 70)
        if abs(trousers - darkness) > 0.2 * darkness:
            alike = evidence.dimmed & (depth > _KNEES) & (abs(contrast - darkness) < 0.16 * darkness)
            rest = body & ~alike
            body = rest & (_morph(rest, cv2.MORPH_OPEN, _disk(_SEAM * height)) | (depth <= _KNEES))
    body = _morph(body & ~beyond & ~(shade & (contrast < 0.5 * trousers)), cv2.MORPH_CLOSE, _box(3, 3))
    legs = _morph(body, cv2.MORPH_OPEN, _box(_LEG * height, 1))
    shoes = contrast > min(max(0.7 * trousers, 0.3), _SHADE)
    return body & (
        ~shade | legs | (shoes & _morph(legs, cv2.MORPH_DILATE, _box(_FOOT * height, 2 * _FOOT * height)))
    )


def _with_pale_trunk(body: Pixels, evidence: Evidence, depth: NDArray[Any], height: int) -> Pixels:
    """Fill in a trunk that has the scene's colour, only in the rows that lack a clear one."""
    strong = np.count_nonzero(body & (evidence.contrast > _PALE), axis=1)[:, None]
    pale = (strong < _TRUNK * height * np.where(depth < _CHEST, 0.4, 1)) & (depth < _SHINS)
    body = body | (pale & evidence.faint & _morph(body, cv2.MORPH_CLOSE, _box(1.5 * _PATCH * height, 1)))
    pale &= (depth > _NECK) & (depth < _KNEES)
    if (upper := cv2.findNonZero((body & (depth < _KNEES + 0.05)).view(np.uint8))) is None or not pale.any():
        return body
    hull = cv2.fillConvexPoly(np.zeros(body.shape, np.uint8), cv2.convexHull(upper), (1,)) > 0
    faint = _morph(evidence.faint, cv2.MORPH_OPEN, _box(3, 3))
    body |= pale & faint & _morph(hull, cv2.MORPH_DILATE, _box(1, _SEAM * height))
    weak = pale & (np.count_nonzero(body & evidence.changed, axis=1)[:, None] < _TRUNK * height)
    tall = _morph(body, cv2.MORPH_CLOSE, _box(2 * _PATCH * height, 1))
    return body | (weak & _morph(tall, cv2.MORPH_CLOSE, _box(_PATCH * height / 2, _PATCH * height)))


def _filled(pixels: Pixels) -> Pixels:
    """Fill the holes in a mask."""
    outlines, _ = cv2.findContours(pixels.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.drawContours(np.zeros(pixels.shape, np.uint8), outlines, -1, (1,), cv2.FILLED) > 0


def _morph(pixels: Pixels, operation: int, shape: NDArray[Any]) -> Pixels:
    """Open or close a mask, taking all beyond the edge for background."""
    margin = max(shape.shape) // 2 + 1
    padded = cv2.copyMakeBorder(pixels.view(np.uint8), margin, margin, margin, margin, cv2.BORDER_CONSTANT)
    return cv2.morphologyEx(padded, operation, shape)[margin:-margin, margin:-margin] > 0


def _box(height: float, width: float) -> NDArray[np.uint8]:
    return np.ones((int(height) | 1, int(width) | 1), np.uint8)


def _disk(width: float) -> NDArray[Any]:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (max(int(width) | 1, 3),) * 2)


def still_moving(people: Pixels, picture: Picture, earlier: Picture) -> NDArray[np.uint8]:
    """Keep the figures that differ from an `earlier` picture, which drops a car that has parked."""
    figures = _morph(people, cv2.MORPH_DILATE, _box(len(people) / 20, len(people) / 20))
    count, labels = cv2.connectedComponents(figures.view(np.uint8))
    moved = (
        cv2.blur(cv2.cvtColor(cv2.absdiff(picture, earlier), cv2.COLOR_RGB2GRAY), (3, 3)) > _SURE_CHANGE / 2
    )
    moves = np.bincount(labels[moved], minlength=count) > _MOVING * np.bincount(labels.ravel())
    return (moves[np.asarray(labels, np.intp)] & figures).view(np.uint8)
