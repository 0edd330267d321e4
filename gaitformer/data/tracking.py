"""Follows the walker through the blobs of all frames, so that everything else can be removed."""

from math import hypot, log
from statistics import median

from gaitformer.data.blobs import Blob, Figure, gather, weight
from gaitformer.data.loose_parts import (
    Shape,
    Track,
    around,
    of_usual_height,
    with_far_feet,
    with_halves_joined,
    without_clutter,
)
from gaitformer.errors import InputError

_MIN_HEIGHT = 0.3  # of the usual largest figure: anything lower is no walker
_MAX_GROWTH = log(2)  # of a track's weight from one frame to the next
_MAX_PAUSE = 15  # frames
_RIVAL = 0.8  # a second track with this share of the walker's weight could be the walker too
_FLASH = 4  # times the usual area


def find_walker(blobs: list[list[Blob]], shapes: list[Shape]) -> list[Figure | None]:
    """The walker in each frame, given each frame's blobs and size. None where the walker is not seen."""
    figures = [[figure for figure in gather(own) if figure.is_seen] for own in blobs]
    if not any(figures):
        return [None] * len(blobs)
    if len(set(shapes)) > 1:  # crops: neither places nor sizes can be compared between frames
        return [max(own, key=weight, default=None) for own in figures]
    figures = with_halves_joined(figures)
    heights = sorted(own[0].box.height for own in figures if own)
    lowest = _MIN_HEIGHT * heights[3 * len(heights) // 4]
    walker = _choose([[figure for figure in own if figure.box.height >= lowest] for own in figures])
    _add_glimpses(walker, figures, lowest)
    walker = without_clutter(walker, blobs, shapes[0])
    walker = with_far_feet(_without_flashes(walker), blobs)
    return [of_usual_height(walker, i, own) if i in walker else None for i, own in enumerate(blobs)]


def _distance(a: Figure, b: Figure) -> float:
    """In heights, with a change of size counted in."""
    across = a.box.left - b.box.left + (a.box.width - b.box.width) / 2
    moved = hypot(across, a.box.top - b.box.top) / max(a.box.height, b.box.height)
    return moved + 2 * abs(log(weight(a) / weight(b)))


def _link(figures: list[list[Figure]]) -> list[Track]:
    """Each figure continues the nearest track of about its size, or starts a new one."""
    tracks: list[Track] = []
    ends: dict[int, int] = {}  # the last frame of each track that may go on
    for index, own in enumerate(figures):
        ends = {track: end for track, end in ends.items() if index - end <= _MAX_PAUSE}
        pairs = sorted(
            (_distance(figure, tracks[track][end]), track, number)
            for track, end in ends.items()
            for number, figure in enumerate(own)
            if abs(log(weight(figure) / weight(tracks[track][end]))) <= _MAX_GROWTH
        )
        free = dict(enumerate(own))
        for _, track, number in pairs:
            if number in free and ends[track] != index:
                tracks[track][index], ends[track] = free.pop(number), index
        for figure in free.values():
            ends[len(tracks)] = index
            tracks.append({index: figure})
    return tracks


def _choose(figures: list[list[Figure]]) -> Track:
    """The weightiest track, continued by those that are never seen together with it for long."""
    if all(len(own) <= 1 for own in figures):
        return {index: own[0] for index, own in enumerate(figures) if own}
    first, *others = sorted(_link(figures), key=lambda track: -sum(weight(x) ** 2 for x in track.values()))
    walker = dict(first)
    for track in others:
        together = track.keys() & first.keys()
        if 2 * len(together) > len(first) and (
            median(weight(track[index]) / weight(first[index]) for index in together) >= _RIVAL
        ):
            raise InputError(
                "shows two figures of about the same size, so it is unclear which is the walker; "
                "keep one person in each walk's masks"
            )
        if len(track.keys() & walker.keys()) <= min(2, len(track) / 2):
            walker = track | walker
    return walker


def _add_glimpses(walker: Track, figures: list[list[Figure]], lowest: float) -> None:
    """A low figure is the walker only where it touches the walker of the frame before or after."""
    for step in (1, -1):
        for index in range(len(figures))[::step]:
            if index not in walker and (beside := walker.get(index - step)):
                near = (
                    x for x in figures[index] if x.box.height < lowest and max(x.box.gaps(beside.box)) < 0
                )
                if glimpse := next(near, None):
                    walker[index] = glimpse


def _without_flashes(walker: Track) -> Track:
    """A background subtractor turns much of the picture white at its start, or when the light changes."""
    suspect = _FLASH * median(figure.area for figure in walker.values())
    return {
        index: figure
        for index, figure in walker.items()
        if figure.area < suspect or figure.area < _FLASH * median(x.area for x in around(walker, index))
    }
