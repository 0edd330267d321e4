"""What segmenters and cameras do to clean masks [T, H, W]. `rng` is a random generator."""

import cv2
import numpy as np

from gaitformer.masks.alignment import align


def overlap(frames, expected):
    assert frames.shape == expected.shape
    return ((frames > 127) & (expected > 127)).sum() / ((frames > 127) | (expected > 127)).sum()


def plainly_aligned(masks):
    return np.stack([align(mask) for mask in masks])


def _far_from(masks, share):
    """True where a pixel is further from the body than `share` of its height."""
    distances = [cv2.distanceTransform((mask == 0).view(np.uint8), cv2.DIST_L2, 3) for mask in masks]
    return np.stack(distances) > share * masks.any(axis=2).sum(axis=1)[:, None, None]


def stuck_pixels(masks, rng):
    stuck = rng.random(masks.shape[1:]) < 0.0005
    stuck[rng.choice([0, -1]), rng.choice([0, -1])] = True
    return np.where(stuck & _far_from(masks, 0.03).all(axis=0), 255, masks)


def salt(masks, rng):
    return np.where(
        (rng.random(masks.shape) < rng.uniform(0.0001, 0.01)) & _far_from(masks, 0.05), 255, masks
    )


def specks(masks, rng):
    seeds = (rng.random(masks.shape) < 0.0001) & _far_from(masks, 0.2)
    side = rng.integers(2, 6)
    return masks | np.stack([cv2.dilate(x * np.uint8(255), np.ones((side, side), np.uint8)) for x in seeds])


def border(masks, rng):
    """On one to four sides, white or grey, and as wide as the walker leaves room for."""
    rows, columns = np.flatnonzero(masks.any(axis=(0, 2))), np.flatnonzero(masks.any(axis=(0, 1)))
    room = [rows[0], masks.shape[1] - 1 - rows[-1], columns[0], masks.shape[2] - 1 - columns[-1]]
    top, bottom, left, right = rng.integers(1, np.maximum(room, 2)) * rng.permutation(
        [1, *rng.integers(2, size=3)]
    )
    inside = np.s_[:, top : masks.shape[1] - bottom, left : masks.shape[2] - right]
    spoiled = np.full_like(masks, rng.choice([255, 255, 114, 128]))
    spoiled[inside] = masks[inside]
    return spoiled


def clock(masks, rng):
    """Burnt in at the top or the bottom, with digits that change."""
    spoiled, first = masks.copy(), rng.integers(50)
    place = int(rng.integers(masks.shape[2] - 120)), int(rng.choice([14, masks.shape[1] - 4]))
    for number, mask in enumerate(spoiled):
        text = np.zeros_like(mask)
        cv2.putText(text, f"12:07:{(first + number) % 60:02d}.{number * 4 % 100:02d}", place, 0, 0.5, (255,))
        mask[text > 127] = 255
    return spoiled


def _free_place(masks, rng, height, width):
    """A corner for a box that is never near the walker."""
    free = cv2.erode(
        _far_from(masks, 0.25).all(axis=0).view(np.uint8), np.ones((height, width)), anchor=(0, 0)
    )
    places = np.argwhere(free[:-height, :-width])
    return places[rng.integers(len(places))]


def still_blob(masks, rng):
    """It may be larger than the walker."""
    height, width = rng.integers(10, 30), rng.integers(10, 200)
    top, left = _free_place(masks, rng, height, width)
    spoiled = masks.copy()
    spoiled[:, top : top + height, left : left + width] = 255
    return spoiled


def passing_blob(masks, rng):
    """Wide like a car, and in a few frames only."""
    top, left = _free_place(masks, rng, 28, 150)
    spoiled, first = masks.copy(), rng.integers(len(masks) - 4)
    for step in range(4):
        spoiled[first + step, top : top + 28, left + 5 * step : left + 130 + 5 * step] = 255
    return spoiled


def bystander(masks, rng):
    """A smaller walker at the back, who goes the other way. Frames where the two would meet stay clean."""
    scale = rng.uniform(0.3, 0.7)
    spoiled = masks.copy()
    for mask, other, far in zip(spoiled, masks[::-1], _far_from(masks, 0.3), strict=True):
        small = cv2.resize(other, None, fx=scale, fy=scale, interpolation=cv2.INTER_NEAREST)
        corner = np.s_[: small.shape[0], : small.shape[1]]
        if far[corner][small > 0].all():
            mask[corner] |= small
    return spoiled


SPOILERS = [stuck_pixels, salt, specks, border, clock, still_blob, passing_blob, bystander]
