"""Follows the walker through the blobs of all frames, so that clean-up can remove everything else.

Figures are linked from frame to frame into tracks, and the heaviest track is the walker. The whole walk then
decides which loose blobs belong to the walker, where one frame cannot tell.
"""

from math import hypot, log, sqrt
from statistics import median

import numpy as np

from gaitformer.errors import InputError
from gaitformer.masks.blobs import MIN_BULK, SPECK, Blob, Figure, figure_of, gather, weight

_MIN_HEIGHT = 0.3  # of the usual largest figure: anything lower is no walker
_MAX_GROWTH = log(2)  # of a track's weight from one frame to the next
_MAX_PAUSE = 15  # frames
_RIVAL = 0.8  # a second track with this share of the walker's weight could be the walker too
_FLASH = 4  # times the usual area

_NEIGHBOURS = 4  # the frames on each side that give the walker's usual height
_SLIM, _STOUT, _VERY_STOUT = 0.09, 0.2, 0.3  # in bulk
_STEADY = 1.04  # the height stays within this factor of the usual one

Track = dict[int, Figure]  # by the index of the frame
Shape = tuple[int, ...]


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
    """How unlike two figures are: the distance between them in body heights, plus their change in size."""
    across = a.box.left - b.box.left + (a.box.width - b.box.width) / 2
    moved = hypot(across, a.box.top - b.box.top) / max(a.box.height, b.box.height)
    return moved + 2 * abs(log(weight(a) / weight(b)))


def _link(figures: list[list[Figure]]) -> list[Track]:
    """Link figures into tracks. Each continues the nearest track of about its size, or starts a new one."""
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
    """Take the heaviest track as the walker, and extend it with tracks that hardly overlap it in time."""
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
    """Add low figures that touch the walker of the frame before or after, as when entering the picture."""
    for step in (1, -1):
        for index in range(len(figures))[::step]:
            if index not in walker and (beside := walker.get(index - step)):
                near = (
                    x for x in figures[index] if x.box.height < lowest and max(x.box.gaps(beside.box)) < 0
                )
                if glimpse := next(near, None):
                    walker[index] = glimpse


def _without_flashes(walker: Track) -> Track:
    """Drop frames in which much of the picture turned white, as when the light changes."""
    suspect = _FLASH * median(figure.area for figure in walker.values())
    return {
        index: figure
        for index, figure in walker.items()
        if figure.area < suspect or figure.area < _FLASH * median(x.area for x in around(walker, index))
    }


def with_halves_joined(figures: list[list[Figure]]) -> list[list[Figure]]:
    """Join two large figures that are one above the other in most frames: a body cut by its coat."""
    wholes = {}
    for index, own in enumerate(figures):
        if len(own) > 1 and own[0].box.gaps(own[1].box)[0] < 0 and 4 * weight(own[1]) >= weight(own[0]):
            whole = figure_of(own[0].blobs + own[1].blobs)
            if whole.bulk >= _SLIM and whole.box.width < whole.box.height:
                wholes[index] = whole
    if 2 * len(wholes) < sum(map(bool, figures)):
        return figures
    return [[wholes[index], *own[2:]] if index in wholes else own for index, own in enumerate(figures)]


def _beside(figure: Figure, blobs: list[Blob]) -> list[Blob]:
    taken = set(map(id, figure.blobs))
    return [blob for blob in blobs if id(blob) not in taken]


def without_clutter(walker: Track, blobs: list[list[Blob]], shape: Shape) -> Track:
    """Drop loose blobs that lie where something else is often seen, such as a clock that is passed."""
    loose = {index: figure for index, figure in walker.items() if len(figure.blobs) > 1}
    if not loose:
        return walker
    often, seen = max(3, len(blobs) / 5), np.zeros(shape, np.int32)
    for index, own in enumerate(blobs):
        for blob in _beside(walker[index], own) if index in walker else own:
            seen[blob.box.region] += 1
    if seen.max() < often:
        return walker
    for index, figure in loose.items():
        parts = [blob for blob in figure.blobs[1:] if seen[blob.box.region].mean() < often]
        if len(parts) < len(figure.blobs) - 1:
            loose[index] = gather([figure.blobs[0], *parts])[0]
    return walker | loose


def around(walker: Track, index: int) -> list[Figure]:
    return [walker[i] for i in range(index - _NEIGHBOURS, index + _NEIGHBOURS + 1) if i in walker]


def with_far_feet(walker: Track, blobs: list[list[Blob]]) -> Track:
    """Add blobs that move along below a stout figure: the shoes, when the mask lacks the trousers."""
    figures = list(walker.values())
    lefts = [figure.box.left for figure in figures]
    travels = max(lefts) - min(lefts) > median(figure.box.height for figure in figures)
    if median(figure.bulk for figure in figures) < (_STOUT if travels else _VERY_STOUT):
        return walker
    others = {index: _beside(figure, blobs[index]) for index, figure in walker.items()}
    feet = {index: [x for x in own if _could_be_a_foot(x, walker[index])] for index, own in others.items()}
    often = 3 * sum(map(bool, feet.values())) >= len(walker)
    if not often or 2 * sum(map(len, feet.values())) < sum(map(len, others.values())):
        return walker
    return {index: figure_of([*figure.blobs, *feet[index]]) for index, figure in walker.items()}


def _could_be_a_foot(blob: Blob, figure: Figure) -> bool:
    tallest, depth = sqrt(figure.area / MIN_BULK), blob.box.top + blob.box.height - figure.box.top
    below = figure.box.height < depth <= 1.2 * tallest and blob.box.gaps(figure.box)[0] < tallest / 5
    return below and SPECK / 2 <= blob.area / figure.area <= 1 / 2


def of_usual_height(walker: Track, index: int, blobs: list[Blob]) -> Figure:
    """Add or drop loose blobs in one frame, so that the walker is as tall as in the frames around it."""
    figure = walker[index]
    if len(blobs) == 1:
        return figure
    usual = median(other.box.height for other in around(walker, index))
    if figure.box.height < usual / _STEADY:
        return _completed(figure, blobs, usual)
    return _trimmed(figure, usual)


def _completed(figure: Figure, blobs: list[Blob], usual: float) -> Figure:
    """Add a figure far above or below, if that restores the usual height."""
    for other in gather(_beside(figure, blobs)):
        whole = figure_of([*figure.blobs, *other.blobs])
        in_line = other.box.gaps(figure.box)[0] < 0 and other.area >= SPECK / 2 * figure.area
        if in_line and abs(whole.box.height - usual) < (usual - figure.box.height) / 3:
            return whole
    return figure


def _trimmed(figure: Figure, usual: float) -> Figure:
    """Drop the loose blobs that make the figure too tall, such as a speck just above the head."""
    trimmed = figure
    while trimmed.box.height > _STEADY * usual:
        top, bottom = trimmed.box.top, trimmed.box.top + trimmed.box.height
        outermost = [x for x in trimmed.blobs[1:] if x.box.top == top or x.box.top + x.box.height == bottom]
        if not outermost:
            return figure
        smallest = min(outermost, key=lambda blob: blob.area)
        trimmed = gather([blob for blob in trimmed.blobs if blob is not smallest])[0]
    return trimmed if trimmed.box.height >= usual / _STEADY else figure
