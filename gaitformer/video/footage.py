"""Finds the walks in one video, and says who else is in it."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import combinations, pairwise
from typing import IO, Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from gaitformer.errors import InputError
from gaitformer.masks.files import NotAWalk
from gaitformer.masks.videos import RATE
from gaitformer.runtime.console import counting
from gaitformer.video.camera import Picture
from gaitformer.video.frames import pictures
from gaitformer.video.segmenters import Segmenter
from gaitformer.video.tracks import AT_THE_EDGE, OTHER_LOOK, OVERLAPPING, Sighting, follow, look_distance
from gaitformer.video.walks import MIN_SPAN, is_person, passes

Kept = TypeVar("Kept")


@dataclass
class Walk:
    """One person's way through the picture, in one direction."""

    number: int  # from 1, in the order of time
    start: float  # seconds from the video's first frame
    end: float
    frames: int
    direction: str
    left_out: dict[str, int]  # frames, by their reason

    @property
    def folder(self) -> str:
        return f"walk-{self.number:04d}"

    def __str__(self) -> str:
        return f"walk {self.number}: {self.start:.2f} s to {self.end:.2f} s, {self.direction}"


class Masks(NamedTuple):
    """One walk's masks. They are held cropped, at one bit a pixel."""

    shape: tuple[int, ...]
    sightings: list[Sighting]

    @property
    def numbers(self) -> list[int]:
        return [x.number for x in self.sightings]

    def frame(self, index: int) -> NDArray[np.uint8]:
        mask, sighting = np.zeros(self.shape, np.uint8), self.sightings[index]
        mask[sighting.box.region] = sighting.mask()
        return mask


@dataclass
class Footage(Generic[Kept]):
    walks: list[Walk]
    kept: list[Kept]  # for each walk
    several_people: str  # how that shows, or empty
    notes: list[str]
    video: str = ""  # its absolute path, if the walks were read from a record

    def describe(self) -> list[str]:
        several = [f"Several people are in it: {self.several_people}."] if self.several_people else []
        return [*(f"{walk}, {walk.frames} frames" for walk in self.walks), *self.notes, *several]


class _Found(NamedTuple):
    walk: Walk
    kept: Any
    look: NDArray[Any]
    running: bool


@dataclass
class _Watch:
    """Feeds frames to a segmenter, and pairs each mask that it returns with its frame."""

    advance: Callable[[int], None]
    shape: tuple[int, ...] = ()
    frames: int = 0
    unsteady: int = 0
    waiting: deque[tuple[int, Picture]] = field(default_factory=deque)

    def run(
        self, segmenter: Segmenter, frames: Iterator[tuple[int, Picture]]
    ) -> Iterator[tuple[int, Picture, NDArray[Any] | None]]:
        def feed() -> Iterator[Picture]:
            for number, picture in frames:
                self.waiting.append((number, picture))
                self.shape = picture.shape[:2]
                yield picture

        for result in segmenter.masks(feed()):
            mask = None if result is None else np.asarray(result)
            if not self.waiting or (mask is not None and mask.shape != self.shape):
                raise InputError(f"the segmenter must give one mask {list(self.shape)} for each frame")
            self.frames, self.unsteady = self.frames + 1, self.unsteady + (mask is None)
            self.advance(1)
            yield *self.waiting.popleft(), mask if mask is None or mask.dtype.kind != "f" else mask > 0.5
        if self.waiting or any(frames):
            raise InputError(f"the segmenter must give a mask for each frame, and stopped at {self.frames}")


def find_walks(file: IO[bytes], segmenter: Segmenter, keep: Callable[[Masks], Kept]) -> Footage[Kept]:
    """Find the walks in a video. If there is none, raise NotAWalk, which says why.

    `keep` gets each walk's masks as soon as the walk has ended. What it returns is held in their place, so
    memory need not grow with the video.
    """
    found: list[_Found] = []
    in_view: list[tuple[int, int]] = []
    with counting("Segmenting frames") as advance:
        watch, left_out = _Watch(advance), Counter[str]()
        for track in filter(is_person, follow(watch.run(segmenter, pictures(file, segmenter.resolution)))):
            own, reasons = passes(track)
            left_out += reasons
            inside = sum(x.problem != AT_THE_EDGE for x in track.sightings) + len(track.overlapped)
            moves = np.ptp([x.centre for x in track.sightings]) > track.height / 2
            if own or (moves and inside >= MIN_SPAN):  # no passing shadow, nor the place where someone stood
                in_view.append((track.sightings[0].number, track.last_noticed))
            if len(both := [x.number for x in track.sightings if x.problem == OVERLAPPING]) >= MIN_SPAN:
                in_view.append((both[0], both[-1]))  # two who never came apart
            for sightings, direction, lost, running in own:
                start, end = sightings[0].number / RATE, sightings[-1].number / RATE
                kept = keep(Masks(watch.shape, sightings))
                look = np.median([x.look for x in sightings], axis=0)
                found.append(
                    _Found(Walk(0, start, end, len(sightings), direction, lost), kept, look, running)
                )
    if not found:
        raise NotAWalk(_why_none(watch, left_out))

    found.sort(key=lambda x: (x.walk.start, x.walk.end))
    notes = [f"Left out {watch.unsteady / RATE:.1f} s in which the camera moves."] if watch.unsteady else []
    if all(x.running for x in found):  # a video that is played too fast is likelier than one of runners
        notes.append(
            "Everyone moves at a runner's pace. If the video is sped up, its gait cycles are too short."
        )
    else:
        notes += [
            f"Left out a run from {x.walk.start:.2f} s to {x.walk.end:.2f} s." for x in found if x.running
        ]
        found = [x for x in found if not x.running]
    for number, x in enumerate(found, 1):
        x.walk.number = number
    return Footage([x.walk for x in found], [x.kept for x in found], _several_people(found, in_view), notes)


def _several_people(found: list[_Found], in_view: list[tuple[int, int]]) -> str:
    for (_, end), (start, later_end) in pairwise(sorted(in_view)):
        if min(end, later_end) - start >= MIN_SPAN // 3:
            return f"two are in view at {start / RATE:.2f} s"
    for a, b in combinations(found, 2):
        if look_distance(a.look, b.look) > OTHER_LOOK:
            return f"the clothes of walks {a.walk.number} and {b.walk.number} differ"
    return ""


def _why_none(watch: _Watch, left_out: Counter[str]) -> str:
    if 4 * watch.unsteady > watch.frames:
        return (
            "the camera moves, and background subtraction needs one that stands still. "
            "Use a segmentation model: --segmenter model --segmenter.source NAME"
        )
    if not left_out:
        return "nobody walks in it"
    reasons = ", ".join(f"{reason} in {count:,} frames" for reason, count in left_out.most_common())
    return f"someone is in it, but there is no usable walk: {reasons}"
