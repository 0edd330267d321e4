"""A `Clip` holds one walk's decoded frames. It can be read several times, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from itertools import islice

import cv2
import numpy as np

from gaitformer.masks.alignment import Frames
from gaitformer.masks.arrays import decode_npy
from gaitformer.masks.files import DamagedFile, File, is_array, naming
from gaitformer.masks.images import decode, is_lossy
from gaitformer.masks.levels import SAMPLED_FRAMES, Counts, count_levels
from gaitformer.masks.numbering import check_frame_count, frame_numbers, number_files, numbers_in
from gaitformer.masks.sequence import Drop, clean_name

_HELD_BYTES = 2**27  # of decoded frames; the rest are decoded again
_LARGE = 2**18  # pixels

Timed = Iterator[tuple[Decimal, Frames]]


@dataclass
class Clip:
    frames: Callable[[], Iterable[Frames]]
    shapes: list[tuple[int, ...]]
    counts: Counts
    sample: list[Frames]  # frames that are not black, from all over the walk
    names: list[str] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    lossy: bool = False
    drops: list[Drop] = field(default_factory=list)


def frame_name(file_name: str, index: int) -> str:
    return f"{clean_name(file_name)}[{index}]"


def _numbered(name: str, count: int) -> list[str]:
    return [frame_name(name, index) for index in range(count)]


def from_array(name: str, array: Frames) -> Clip:
    check_frame_count("the array", count := len(array))
    shown = np.flatnonzero(array.max(axis=(1, 2)))
    sample = [array[index] for index in shown[:: 1 + len(shown) // SAMPLED_FRAMES]]
    counts = count_levels(array)
    shapes = [array.shape[1:]] * count
    return Clip(lambda: array, shapes, counts, sample, _numbered(name, count), list(range(count)))


def from_masks(numbers: list[int], mask: Callable[[int], Frames]) -> Clip:
    """Make a clip from a segmenter's masks. `mask(n)` returns that of the n-th of the frames `numbers`."""
    clip = _hold(map(mask, range(len(numbers))), lambda start: map(mask, range(start, len(numbers))))
    clip.names, clip.numbers = [f"frame {number}" for number in numbers], frame_numbers(numbers)
    return clip


def from_pages(name: str, decode_all: Callable[[], Timed], lossy: bool) -> Clip:
    """Make a clip from a video or an animation, which can only be decoded from its start."""
    times: list[Decimal] = []

    def first_pass() -> Iterator[Frames]:
        for time, frame in decode_all():
            times.append(time)
            yield frame

    clip = _hold(first_pass(), lambda start: (frame for _, frame in islice(decode_all(), start, None)))
    clip.names, clip.numbers, clip.lossy = _numbered(name, len(times)), frame_numbers(times), lossy
    return clip


def from_files(where: str, files: list[File]) -> Clip:
    """Make a clip from a file for each frame. Damaged files and files without a number are dropped."""
    numbered, drops, lossy = [], [], False
    for file in files:
        if numbers_in(file.name):
            numbered.append(file)
        else:
            drops.append(Drop("file", "no frame number in its name", clean_name(file.name)))
    with naming(where):
        positions = number_files([file.name for file in numbered])
    in_order = [file for _, file in sorted(zip(positions, numbered, strict=True), key=lambda pair: pair[0])]
    good: dict[int, File] = {}

    def first_pass() -> Iterator[Frames]:
        nonlocal lossy
        for number, file in zip(frame_numbers(positions), in_order, strict=True):
            try:
                with naming(f"{where}/{file.name}"):
                    frame = _decode(file, content := file.read())
            except DamagedFile as error:
                drops.append(Drop("file", error.reason, clean_name(file.name)))
                continue
            good[number], lossy = file, lossy or is_lossy(content)
            yield frame

    clip = _hold(
        first_pass(), lambda start: (_decode(x, x.read()) for x in islice(good.values(), start, None))
    )
    clip.names = [clean_name(file.name) for file in good.values()]
    clip.numbers, clip.lossy, clip.drops = list(good), lossy, drops
    return clip


def _decode(file: File, content: bytes) -> Frames:
    return decode_npy(content) if is_array(file.name) else decode(content)


def _hold(frames: Iterator[Frames], again: Callable[[int], Iterator[Frames]]) -> Clip:
    """Read `frames` once, keeping as many as fit. `again(n)` decodes them again from the n-th on."""
    held: list[Callable[[], Frames]] = []
    shapes, counts, sample, size, shown, stride = [], np.zeros(256), [], 0, 0, 1
    for frame in frames:
        shapes.append(frame.shape)
        counts += (own := count_levels(frame))
        if size <= _HELD_BYTES:
            unpack, packed_bytes = _packed(frame)
            held.append(unpack)
            size += packed_bytes
        if own[0] < frame.size:
            if shown % stride == 0:
                sample.append(frame)
            shown += 1
        if len(sample) > SAMPLED_FRAMES:
            sample, stride = sample[::2], 2 * stride

    def replay() -> Iterator[Frames]:
        yield from (unpack() for unpack in held)
        if len(held) < len(shapes):
            yield from again(len(held))

    return Clip(replay, shapes, counts, sample)


def _packed(frame: Frames) -> tuple[Callable[[], Frames], int]:
    """Return a function that gives the frame back, and its size in bytes. Large masks are kept cropped."""
    if frame.size <= _LARGE:
        return lambda: frame, frame.size
    left, top, width, height = cv2.boundingRect(frame)
    content = frame[top : top + height, left : left + width].copy()
    margins = (top, frame.shape[0] - top - height), (left, frame.shape[1] - left - width)
    return partial(np.pad, content, margins), content.size
