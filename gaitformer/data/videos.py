"""Decodes videos with PyAV, frame by frame, and tells a video of masks from footage."""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import chain, groupby, islice
from typing import IO, TYPE_CHECKING, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitformer.data.images import check_sides
from gaitformer.data.numbering import check_frame_count
from gaitformer.data.walk_files import DamagedFile, NotAWalk, UnusableFile
from gaitformer.errors import needs_extra

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream

RATE = 25  # frames a second, as in CASIA-B and OU-MVLP, for whose gait cycles the presets are made

# FFmpeg goes by a file's content, and some of its other formats are playlists that would open further files.
_CONTAINERS = "mov,avi,matroska,mpeg,mpegts,asf,ogg"
_GREY = slice(49, 207)  # the levels that are neither black nor white
_MAX_GREY_SHARE = 0.15  # masks have grey only at their edges
_LAST_FRAME = 0.05  # seconds for which it may be shown longer than the others
_FIRST_FRAMES, _FADE_IN = 25, 100  # the first are enough to tell footage by, unless it fades in


class IsFootage(NotAWalk):
    """The video shows a scene, and not masks."""


class Decoded(NamedTuple):
    time: float  # in seconds from the first frame
    frame: "VideoFrame"
    aspect: float  # a pixel's width over its height
    rate: float  # the video's usual frames a second

    def upright(self, colours: str, **size: int) -> NDArray[np.uint8]:
        """The pixels as a player shows them. A phone saves them lying down, with the angle to turn by."""
        pixels = self.frame.to_ndarray(format=colours, interpolation="AREA", **size)  # type: ignore[arg-type]
        return np.array(np.rot90(pixels, round(self.frame.rotation / 90)), np.uint8, order="C")


def decode(file: IO[bytes]) -> Iterator[Decoded]:
    """Yield each frame. A damaged video raises DamagedFile; one that was cut short, after its last frame."""
    with needs_extra("video"):
        import av

    options = {"format_whitelist": _CONTAINERS}
    try:
        with av.open(file, "r", container_options=options, metadata_errors="ignore") as video:
            if not video.streams.video:
                raise NotAWalk("has no picture in it")
            stream = video.streams.video[0]
            stream.thread_type, rate = "AUTO", float(stream.guessed_rate or RATE)
            clock, elapsed, longest = None, 0.0, 1 / rate
            for packet in video.demux(stream):
                if packet.is_corrupt:
                    raise DamagedFile("truncated or corrupt")
                for frame in packet.decode():
                    check_sides(frame.width, frame.height)
                    # An AVI file records only decoding times, and FFmpeg's guesses at others are unordered.
                    stamp = frame.dts if video.format.name == "avi" else frame.pts
                    now = (clock or 0) + 1 / rate if stamp is None else float(stamp * (stream.time_base or 1))
                    step = 0 if clock is None else now - clock if now > clock else 1 / rate  # it may restart
                    clock, elapsed, longest = now, elapsed + step, max(longest, step)
                    yield Decoded(elapsed, frame, float(stream.sample_aspect_ratio or 1), rate)
            if clock is None or max(clock, elapsed) + 1.5 * longest < _promised_end(stream) - _LAST_FRAME:
                raise DamagedFile("truncated or corrupt")
    except av.FFmpegError:
        raise DamagedFile("truncated, corrupt or not a video" if file.seek(0, 2) else "empty") from None


def _promised_end(stream: "VideoStream") -> float:
    """The length in seconds by the file's header, since a cut between two frames gives no error."""
    container, unit = stream.container, float(stream.time_base or 0)
    if container.format.name == "avi":
        return stream.frames * unit
    if "matroska" not in container.format.name:
        return (stream.duration or 0) * unit if "mov" in container.format.name else 0
    if clock := re.fullmatch(r"(\d+):(\d+):(\d+\.\d+)", stream.metadata.get("DURATION", "")):
        return 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3])
    return (getattr(container, "duration", 0) or 0) / 1e6 if len(container.streams) == 1 else 0


def by_the_clock(frames: Iterator[Decoded]) -> Iterator[tuple[int, Decoded]]:
    """Yield each 25th of a second's number with the frame nearest to it. A slower camera leaves gaps."""
    for number, near in groupby(frames, lambda x: int(RATE * x.time + 0.501)):
        yield number, min(near, key=lambda x: abs(RATE * x.time - number))


def decode_masks(content: bytes) -> Iterator[tuple[Decimal, NDArray[np.uint8]]]:
    """Yield the time and the grey image of each frame, at most 25 a second. Footage is refused early."""
    return _masks(decode(io.BytesIO(content)))


def is_footage(file: IO[bytes]) -> bool:
    """By its first seconds. A damaged video is none, and reading it as masks names the damage."""
    with suppress(UnusableFile):
        try:
            for _ in _masks(islice(decode(file), _FADE_IN)):
                pass
        except IsFootage:
            return True
    return False


def _masks(frames: Iterator[Decoded]) -> Iterator[tuple[Decimal, NDArray[np.uint8]]]:
    first = next(frames)
    frames = chain([first], frames)
    if first.rate > RATE + 0.5:
        timed = ((Decimal(number) / RATE, x) for number, x in by_the_clock(frames))
    else:
        timed = ((Decimal(x.time), x) for x in frames)
    grey, count = 0.0, 0
    for count, (time, decoded) in enumerate(timed, 1):
        check_frame_count("it", count)
        grey += _grey_share(frame := decoded.upright("gray"))
        if grey > _MAX_GREY_SHARE * max(count, _FIRST_FRAMES):
            break
        yield time, frame
    if grey > _MAX_GREY_SHARE * count:
        raise IsFootage("is footage, and not masks; `gaitformer segment` and `prepare` find the walks in it")


def _grey_share(frame: NDArray[np.uint8]) -> float:
    """Snow or night is nearly white or black too. Unlike a mask's background, it is not of one level."""
    shares = cv2.calcHist([frame], [0], None, [256], [0, 256]).ravel() / frame.size
    usual = int(shares.argmax())
    flat = shares[max(usual - 2, 0) : usual + 3].sum()
    return 1.0 if 4 < usual < 251 and flat < 0.4 else float(shares[_GREY].sum())
