"""Follows each figure through a video's masks, also behind a pillar or another person."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import hypot, log
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitformer.masks.blobs import Box, Figure, blobs_in, gather, inside_border
from gaitformer.masks.videos import RATE
from gaitformer.video.camera import Picture

MIN_HEIGHT = 24  # pixels
AT_THE_EDGE, OVERLAPPING = "cut by the picture's edge", "overlapping another person"

_MAX_FIGURES = 16
_BLACK = 12  # grey levels
_BULKY = 0.23  # area over height squared: most people have less
_MAX_SIGHTINGS = 40 * RATE  # a longer track is handed on in pieces, so that memory stays bounded
_PATIENCE, _PATIENCE_AT_THE_EDGE, _PATIENCE_IN_OVERLAP = RATE, 4, 3 * RATE  # frames without a sighting
_RECENT = 16  # sightings
_SETTLED = 5  # sightings, before which a figure may be a flicker
_LIKE_SIZED = 0.5  # of another's height
_MORE_THAN_ONE = 1.3  # times a person's area over their height squared
_SAME_PACE = 0.015  # heights a frame
OTHER_LOOK = 0.22


class Sighting(NamedTuple):
    """A figure in one frame."""

    number: int
    box: Box
    area: float
    centre: float  # the column of its trunk
    bits: NDArray[np.uint8]  # its mask within the box, packed
    look: NDArray[np.float32]  # the colours of its trunk and its legs, over the picture's brightness
    likeness: float  # to an upright person
    problem: str
    company: bool = False  # whether another figure of about its size is in view

    @property
    def bulk(self) -> float:
        return self.area / self.box.height**2

    def mask(self) -> NDArray[np.uint8]:
        return np.unpackbits(self.bits, axis=1, count=self.box.width) * np.uint8(255)


@dataclass(eq=False)
class Track:
    sightings: list[Sighting] = field(default_factory=list)
    overlapped: list[int] = field(default_factory=list)  # the numbers of frames without a sighting
    lost: bool = False  # it has met someone from whom it could not be told apart afterwards
    most_bulk: float = np.inf  # finite if it began where two people were one figure: more is still both
    height: float = 0.0
    pace: float = 0.0  # pixels a frame, to the right

    def add(self, sighting: Sighting) -> "Track":
        both = sighting.bulk > self.most_bulk
        self.sightings.append(sighting._replace(problem=OVERLAPPING) if both else sighting)
        recent = self.sightings[-_RECENT:]
        self.height = float(np.median([x.box.height for x in recent]))
        self.pace = (sighting.centre - recent[0].centre) / max(sighting.number - recent[0].number, 3)
        return self

    def expected(self, number: int) -> Box:
        last = self.sightings[-1]
        return last.box._replace(left=last.box.left + round(self.pace * (number - last.number)))

    def cost(self, sighting: Sighting) -> float:
        """Return how badly a sighting would continue this track: infinite if it cannot."""
        last, box = self.sightings[-1], self.expected(sighting.number)
        columns, rows = box.gaps(sighting.box)
        if rows >= 0 or columns > 0.15 * self.height:
            return np.inf
        resized = abs(log(sighting.box.height / self.height))
        if sighting.number - last.number > _SETTLED:  # after a time out of sight, it may be someone else
            look = np.median([x.look for x in self.sightings[-2 * _RECENT :]], axis=0)
            if resized > 0.25 or look_distance(look, sighting.look) > OTHER_LOOK:
                return np.inf
        across = sighting.centre - last.centre - box.left + last.box.left
        return hypot(across, sighting.box.top - box.top) / self.height + resized

    def is_over(self, number: int) -> bool:
        last = self.sightings[-1]
        patience = _PATIENCE_AT_THE_EDGE if last.problem == AT_THE_EDGE else _PATIENCE
        return (
            self.lost or number - self.last_noticed > patience or number - last.number > _PATIENCE_IN_OVERLAP
        )

    @property
    def bulk_of_one(self) -> float:
        return min(
            _MORE_THAN_ONE * float(np.median([x.bulk for x in self.sightings[-RATE:]])), self.most_bulk
        )

    @property
    def last_noticed(self) -> int:
        return max([self.sightings[-1].number, *self.overlapped[-1:]])


def look_distance(first: NDArray[Any], second: NDArray[Any]) -> float:
    """Compare the colours of two figures: under 0.1 for one person, and more for other clothes."""
    return float((abs(first - second) / (0.8 + (first + second) / 2)).max())


def follow(frames: Iterator[tuple[int, Picture, NDArray[Any] | None]]) -> Iterator[Track]:
    """Link the figures in each frame's mask into tracks, and yield each track once it has ended."""
    live: list[Track] = []
    for number, picture, mask in frames:
        yield from (track for track in live if track.is_over(number))
        live = [track for track in live if not track.is_over(number)]
        live += _continue(live, [] if mask is None else _sightings(number, picture, mask))
        for index, track in enumerate(live):
            if len(track.sightings) > _MAX_SIGHTINGS:
                live[index] = Track(most_bulk=track.most_bulk).add(track.sightings.pop())
                yield track
    yield from live


def _continue(tracks: list[Track], seen: list[Sighting]) -> list[Track]:
    """Add each sighting to its track, and return the new tracks of those that have none."""
    costs = {(track, index): track.cost(x) for track in tracks for index, x in enumerate(seen)}
    free, waiting = dict(enumerate(seen)), set(tracks)
    for index, sighting in enumerate(seen):
        if len(inside := _hidden_in(sighting, tracks, seen)) > 1:
            waiting -= set(inside)
            # People who cross come out as they went in. Those who go on together may change places.
            together = bool(np.diff(sorted(x.pace / x.height for x in inside)).min() < _SAME_PACE)
            for track in inside:
                track.overlapped.append(sighting.number)
                track.lost = together
            if not together:
                del free[index]
    for track in tracks:
        if track.most_bulk < np.inf and sum(costs[track, x] < 0.6 for x in free) > 1:
            track.lost = True  # the two have parted
    # One who comes out from behind a pillar is a sliver at first, which starts a track of its own.
    for track, index in sorted(costs, key=lambda x: (len(x[0].sightings) < _SETTLED, costs[x])):
        if costs[track, index] < np.inf and track in waiting and index in free and not track.lost:
            waiting.remove(track.add(free.pop(index)))
    new = []
    for sighting in free.values():
        met = [x for x in tracks if x.overlapped or x.most_bulk < np.inf]
        bulks = [x.bulk_of_one for x in met if _share(x.expected(sighting.number), sighting.box) > 0.3]
        new.append(Track(most_bulk=min(bulks, default=np.inf)).add(sighting))
    return new


def _hidden_in(sighting: Sighting, tracks: list[Track], seen: list[Sighting]) -> list[Track]:
    """The people who are expected within this figure more than within any other."""
    inside = []
    for track in tracks:
        is_there = len(track.sightings) >= _SETTLED and sighting.number - track.last_noticed <= _SETTLED
        shares = [_share(track.expected(sighting.number), other.box) for other in seen]
        is_within = max(shares) > 0.3 and seen[int(np.argmax(shares))] is sighting
        if is_there and is_within and track.height >= 0.3 * sighting.box.height:
            inside.append(track)
    # If none is about as tall as the figure, they are the halves of one body that had come apart.
    return inside if any(track.height > 0.7 * sighting.box.height for track in inside) else []


def _share(box: Box, within: Box) -> float:
    columns, rows = box.gaps(within)
    return min(max(-columns, 0) / box.width, 1) * min(max(-rows, 0) / box.height, 1)


def _sightings(number: int, picture: Picture, mask: NDArray[Any]) -> list[Sighting]:
    pixels = (mask != 0).view(np.uint8)
    figures = [x for x in gather(blobs_in(pixels), _MAX_FIGURES) if x.box.height >= MIN_HEIGHT]
    brightness = float(np.median(picture[::8, ::8])) + 10 if figures else 1
    shown = _within_bars(picture) if figures else Box(0, 0, 0, 0)
    return [
        _sighting(
            number, figure, pixels, shown, picture[figure.box.region] / np.float32(brightness)
        )._replace(company=sum(x.box.height >= _LIKE_SIZED * figure.box.height for x in figures) > 1)
        for figure in figures
    ]


def _within_bars(picture: Picture) -> Box:
    """The picture without the black bars that pad it to another shape. They hide a body as its edge does."""
    height, width, _ = picture.shape
    padded = not (picture[0, 0] > _BLACK).any() and not (picture[-1, -1] > _BLACK).any()
    if not (padded and (inner := inside_border(np.ascontiguousarray(picture[..., 1]), 0, _BLACK))):
        return Box(0, 0, width, height)
    rows, columns = inner
    return Box(
        columns.start + 1, rows.start + 1, columns.stop - columns.start - 2, rows.stop - rows.start - 2
    )


def _sighting(
    number: int, figure: Figure, pixels: NDArray[np.uint8], shown: Box, colours: NDArray[Any]
) -> Sighting:
    left, top, width, height = figure.box
    body = pixels[figure.box.region] & figure.drawn()
    trunk, legs = (np.s_[round(a * height) : round(b * height)] for a, b in ((0.18, 0.45), (0.58, 0.85)))
    look = np.array([cv2.mean(colours[rows], body[rows])[:3] for rows in (trunk, legs)], np.float32)
    centre = left + float(np.nonzero(body[: height // 2])[1].mean())
    cut = (
        min(
            left - shown.left,
            top - shown.top,
            shown.left + shown.width - left - width,
            shown.top + shown.height - top - height,
        )
        <= 0
    )
    problem = AT_THE_EDGE if cut else OVERLAPPING * (figure.bulk > _BULKY and _has_two_heads(body))
    bits = np.packbits(body, axis=1)
    return Sighting(number, figure.box, figure.area, centre, bits, look, figure.likeness(), problem)


def _has_two_heads(body: NDArray[np.uint8]) -> bool:
    """Whether a row near the top has two runs, each as wide as a head."""
    height = len(body)
    rows = cv2.erode(body[: height // 6], np.ones((1, max(height // 14, 2)), np.uint8), borderValue=(0,))
    return bool((np.diff(np.pad(rows, ((0, 0), (1, 0))).astype(int)) > 0).sum(axis=1).max() > 1)
