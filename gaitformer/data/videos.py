"""Decodes a video of masks into grey frames, with PyAV."""

import io
from collections.abc import Iterator
from decimal import Decimal

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitformer.data.files import DamagedFile, NotAWalk
from gaitformer.data.images import NOT_SILHOUETTES, check_sides
from gaitformer.data.numbering import check_frame_count
from gaitformer.errors import needs_extra

# FFmpeg goes by a file's content, and some of its other formats are playlists that would open further files.
_CONTAINERS = "mov,avi,matroska,mpeg,mpegts,asf,ogg"
_GREY = (49, 206)  # the levels that are neither black nor white
_MAX_GREY_SHARE = 0.15  # masks have grey only at their edges
_LAST_FRAME = 0.05  # seconds for which it may be shown longer than the others
_FIRST_FRAMES = 25  # enough to tell footage by


def decode_video(content: bytes) -> Iterator[tuple[Decimal, NDArray[np.uint8]]]:
    """Each frame with its time. Footage is refused as soon as it shows, and not decoded to its end."""
    grey, count = 0.0, 0
    for count, (time, frame) in enumerate(_decode(content), 1):
        check_frame_count("it", count)
        grey += cv2.countNonZero(cv2.inRange(frame, *map(np.array, _GREY))) / frame.size
        if grey > _MAX_GREY_SHARE * max(count, _FIRST_FRAMES):
            break
        yield time, frame
    if grey > _MAX_GREY_SHARE * count:
        raise NotAWalk(f"is footage, with more in it than black and white: {NOT_SILHOUETTES}")


def _decode(content: bytes) -> Iterator[tuple[Decimal, NDArray[np.uint8]]]:
    with needs_extra("video"):
        import av

    options = {"format_whitelist": _CONTAINERS}
    try:
        with av.open(io.BytesIO(content), "r", container_options=options, metadata_errors="ignore") as video:
            if not video.streams.video:
                raise NotAWalk("has no picture in it")
            stream, times = video.streams.video[0], []
            check_frame_count("it", stream.frames)
            for packet in video.demux(stream):
                if packet.is_corrupt:
                    raise DamagedFile("truncated or corrupt")
                for frame in packet.decode():
                    check_sides(frame.width, frame.height)
                    times.append(frame.time or 0)
                    upright = np.rot90(frame.to_ndarray(format="gray"), frame.rotation // 90)
                    yield Decimal(times[-1]), np.ascontiguousarray(upright, np.uint8)
            # A Matroska file that was cut short ends without any error, but its header has the whole length.
            checked = "matroska" in video.format.name and len(video.streams) == 1
            promised = (video.duration or 0) / av.time_base if checked else 0
            if not times or max(times) + 1.5 * np.diff(times).max(initial=0) < promised - _LAST_FRAME:
                raise DamagedFile("truncated or corrupt")
    except av.FFmpegError:
        raise DamagedFile("truncated, corrupt or not a video" if content else "empty") from None
