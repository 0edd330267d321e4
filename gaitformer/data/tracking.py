"""Follows the walker through the blobs of all frames, so that everything else can be removed."""

from math import hypot, log
from statistics import median

import numpy as np

from gaitformer.data.blobs import Blob, Figure, gather
from gaitformer.errors import InputError

_MIN_HEIGHT = 0.3  # of the usual largest figure: anything lower is no walker
_UPRIGHT = 1.3  # a figure with less height to its width counts for less
_MAX_GROWTH = log(2)  # of a track's weight from one frame to the next
_MAX_PAUSE = 15  # frames
_RIVAL = 0.8  # a second track with this share of the walker's weight could be the walker too
_NEIGHBOURS = 4  # the frames on each side that give the walker's usual height
_TOO_TALL = 1.04

Track = dict[int, Figure]  # by the index of the frame
Shape = tuple[int, ...]


def find_walker(blobs: list[list[Blob]], shapes: list[Shape]) -> list[Figure | None]:
    """The walker in each frame, given each frame's blobs and size. None where the walker is not seen."""
    figures = [[figure for figure in gather(own) if figure.is_seen] for own in blobs]
    if not any(figures):
        return [None] * len(blobs)
    if len(set(shapes)) > 1:  # crops: neither places nor sizes can be compared between frames
        return [max(own, key=_weight, default=None) for own in figures]
    lowest = _MIN_HEIGHT * np.percentile([max(own, key=_weight).box.height for own in figures if own], 75)
    walker = _choose([[figure for figure in own if figure.box.height >= lowest] for own in figures])
    _add_glimpses(walker, figures, lowest)
    walker = _without_tall_outliers(_without_clutter(walker, blobs, shapes[0]))
    return [walker.get(index) for index in range(len(blobs))]


def _weight(figure: Figure) -> float:
    return figure.area * min(1, figure.box.height / figure.box.width / _UPRIGHT) ** 2


def _distance(a: Figure, b: Figure) -> float:
    """In heights, with a change of size counted in."""
    across = a.box.left - b.box.left + (a.box.width - b.box.width) / 2
    moved = hypot(across, a.box.top - b.box.top) / max(a.box.height, b.box.height)
    return moved + 2 * abs(log(_weight(a) / _weight(b)))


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
            if abs(log(_weight(figure) / _weight(tracks[track][end]))) <= _MAX_GROWTH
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
    first, *others = sorted(_link(figures), key=lambda track: -sum(_weight(x) ** 2 for x in track.values()))
    walker = dict(first)
    for track in others:
        together = track.keys() & first.keys()
        if 2 * len(together) > len(first) and (
            median(_weight(track[index]) / _weight(first[index]) for index in together) >= _RIVAL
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


def _without_clutter(walker: Track, blobs: list[list[Blob]], shape: Shape) -> Track:
    """Drop loose parts that lie where something else is often seen, as when the walker passes a clock."""
    loose = {index: figure for index, figure in walker.items() if len(figure.blobs) > 1}
    if not loose:
        return walker
    often, seen = max(3, len(blobs) / 5), np.zeros(shape, np.int32)
    for index, own in enumerate(blobs):
        taken = set(map(id, walker[index].blobs)) if index in walker else ()
        for blob in own:
            if id(blob) not in taken:
                seen[blob.box.region] += 1
    if seen.max() < often:
        return walker
    for index, figure in loose.items():
        parts = [blob for blob in figure.blobs[1:] if seen[blob.box.region].mean() < often]
        loose[index] = gather([figure.blobs[0], *parts])[0]
    return walker | loose


def _without_tall_outliers(walker: Track) -> Track:
    """Drop loose parts that make the walker taller than in the frames around, as a speck overhead does."""
    result = dict(walker)
    for index, figure in walker.items():
        if len(figure.blobs) == 1:
            continue
        around = range(index - _NEIGHBOURS, index + _NEIGHBOURS + 1)
        usual = median(walker[other].box.height for other in around if other in walker)
        parts = list(figure.blobs)
        while figure.box.height > _TOO_TALL * usual and len(parts) > 1:
            top, bottom = figure.box.top, figure.box.top + figure.box.height
            outermost = [
                number
                for number, (_, box, _) in enumerate(parts)
                if number and (box.top == top or box.top + box.height == bottom)
            ]
            if not outermost:
                break
            parts.pop(min(outermost, key=lambda number: parts[number].area))
            figure = gather(parts)[0]
            if usual / _TOO_TALL <= figure.box.height <= _TOO_TALL * usual:
                result[index] = figure
    return result
