"""Decodes videos with PyAV, frame by frame, and tells a video of masks from footage."""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import chain, groupby, islice
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitformer.errors import needs_extra
from gaitformer.masks.files import DamagedFile, NotAWalk, UnusableFile
from gaitformer.masks.images import check_sides
from gaitformer.masks.levels import FAINT
from gaitformer.masks.numbering import check_frame_count

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream

RATE = 25  # frames a second, as in CASIA-B and OU-MVLP, for whose gait cycles the presets are made

# FFmpeg goes by a file's content, and some of its other formats are playlists that would open further files.
_CONTAINERS = "mov,avi,matroska,mpeg,mpegts,asf,ogg"
_ASF_PROPERTIES, _MPEG_VIDEO_PACKET = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365"), b"\0\0\1\xe0"
_PACKET_BYTES = 2**17
_GREY = 0.19, 0.81  # of the range of levels: what lies between is neither black nor white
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
        """Return the pixels as a player shows them. A phone saves a matrix to turn or mirror them by."""
        pixels: Any = self.frame.to_ndarray(format=colours, interpolation="AREA", **size)  # type: ignore[arg-type]
        if matrix := self.frame.side_data.get("DISPLAYMATRIX"):
            (x_from_x, y_from_x), (x_from_y, y_from_y) = np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2]
            across, down = x_from_x, y_from_y
            if abs(y_from_x) > abs(x_from_x):
                pixels, across, down = pixels.swapaxes(0, 1), x_from_y, y_from_x
            pixels = pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
        return np.array(pixels, np.uint8, order="C")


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
                longest = max(longest, float((packet.duration or 0) * (stream.time_base or 0)))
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
            if _ends_early(file, video.format.name):
                raise DamagedFile("truncated")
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


def _ends_early(file: IO[bytes], container: str) -> bool:
    """Whether a WMV file is shorter than its header says, or an MPEG file than its last packet says."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0 if container == "asf" else max(0, size - _PACKET_BYTES))
    content = file.read(_PACKET_BYTES)
    if container == "asf" and (start := content.find(_ASF_PROPERTIES)) >= 0:
        return int.from_bytes(content[start + 40 : start + 48], "little") > size
    if container == "mpeg" and (start := content.rfind(_MPEG_VIDEO_PACKET)) >= 0:
        return start + 6 + int.from_bytes(content[start + 4 : start + 6]) > len(content)
    return False


def by_the_clock(frames: Iterator[Decoded]) -> Iterator[tuple[int, Decoded]]:
    """Yield each 25th of a second's number with the frame nearest to it. A slower camera leaves gaps."""
    for number, near in groupby(frames, lambda x: int(RATE * x.time + 0.501)):
        yield number, min(near, key=lambda x: abs(RATE * x.time - number))


def decode_masks(content: bytes) -> Iterator[tuple[Decimal, NDArray[np.uint8]]]:
    """Yield the time and the grey image of each frame, at most 25 a second. Footage is refused early."""
    return _masks(decode(io.BytesIO(content)))


def is_footage(file: IO[bytes]) -> bool:
    """Tell footage from masks by its first seconds. Damage is left for the reading of masks to name."""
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
        raise IsFootage("is footage, and not masks; `gaitformer segment` finds the walks in it")


def _grey_share(frame: NDArray[np.uint8]) -> float:
    """Return the share of the pixels that are neither black nor white, also in the frame's own range.

    Snow or night is nearly white or black too. Unlike a mask's background, it is not of one level.
    """
    shares = cv2.calcHist([frame], [0], None, [256], [0, 256]).ravel() / frame.size
    usual, (low, high) = int(shares.argmax()), shares.cumsum().searchsorted([0.001, 0.999])
    if 4 < usual < 251 and shares[usual - 2 : usual + 3].sum() < 0.4:
        return 1.0
    ranges = [(0, 255), (low, high)] if high - low >= FAINT // 2 else [(0, 255)]
    bands = (slice(*(round(a + x * (b - a)) + 1 for x in _GREY)) for a, b in ranges)
    return max(float(shares[band].sum()) for band in bands)
