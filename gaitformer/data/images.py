"""Decodes an image, or each page of one, into one grey plane, whatever its colour type and depth."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import TiffImageFile

from gaitformer.data.files import DamagedFile, NotAWalk
from gaitformer.data.numbering import check_frame_count
from gaitformer.data.values import MAX_LABELS, are_logits
from gaitformer.errors import InputError

MAX_SIDE = 4096
MIN_SIDE = 4
NOT_SILHOUETTES = "these are not silhouettes; segment the person first, and save white-on-black masks"

_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "PPM", "WEBP", "GIF")
_MAX_COLOUR_SPREAD = 6  # grey levels; JPEG's noise around a coloured mask stays below this
_TOO_LARGE = f"larger than the limit of {MAX_SIDE} pixels a side"

# Pillow warns of a huge image before `decode` can refuse it.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def decode(content: bytes) -> NDArray[np.uint8]:
    if _is_plain_png(content) and (plain := cv2.imdecode(np.frombuffer(content, np.uint8), 0)) is not None:
        return np.asarray(plain, np.uint8)
    with _opened(content) as image:
        if _is_paged(image):
            raise InputError("holds several pictures, but lies among single frames; move it elsewhere")
        if image.format == "JPEG":
            ImageOps.exif_transpose(image, in_place=True)
        return to_grey(image)


def decode_pages(content: bytes) -> Iterator[tuple[Decimal, NDArray[np.uint8]]]:
    """Each page of a TIFF or an animation, with the time at which it is shown (0 if there is none)."""
    with _opened(content) as image:
        check_frame_count("it", count := getattr(image, "n_frames", 1))
        time = Decimal(0)
        for index in range(count):
            image.seek(index)
            check_sides(*image.size)
            yield time, to_grey(image)
            time += Decimal(image.info.get("duration", 0))
        if isinstance(image, TiffImageFile) and image.tag_v2.next:  # the place of a page that is not there
            raise DamagedFile("truncated")


def has_pages(content: bytes) -> bool:
    with suppress(InputError), _opened(content) as image:
        return _is_paged(image)
    return False


def is_lossy(content: bytes) -> bool:
    return content.startswith(b"\xff\xd8") or (content[8:12] == b"WEBP" and b"VP8L" not in content)


def check_sides(width: int, height: int) -> None:
    if max(width, height) > MAX_SIDE:
        raise InputError(_TOO_LARGE)
    if min(width, height) < MIN_SIDE:
        raise DamagedFile(f"under {MIN_SIDE} pixels wide or high")


@contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        check_sides(*image.size)
        yield image
    except Image.DecompressionBombError:
        raise InputError(_TOO_LARGE) from None
    except (InputError, MemoryError):
        raise
    except Exception:  # each decoder has errors of its own
        raise DamagedFile("truncated or not an image" if content else "empty") from None


def _is_paged(image: Image.Image) -> bool:
    """A camera's JPEG may carry a preview, which is no page."""
    return image.format not in ("JPEG", "MPO") and getattr(image, "is_animated", False)


def to_grey(image: Image.Image) -> NDArray[np.uint8]:
    """The mask is the alpha channel if there is transparency, and the brightness if not."""
    if image.mode == "F" or image.mode.startswith("I"):
        return frame_levels(np.asarray(image))
    if image.has_transparency_data:
        alpha = np.asarray(image.convert("RGBA").getchannel("A"))
        if alpha.min() < 255:
            return alpha
    if image.mode not in ("1", "L", "LA"):
        image = image.convert("RGB")
        _refuse_photograph(np.asarray(image))
    return np.asarray(image if image.mode == "L" else image.convert("L"))


def frame_levels(values: NDArray[Any]) -> NDArray[np.uint8]:
    """One frame of wide integers or floats, on a scale that the other frames of its walk will share."""
    if values.dtype.kind != "f":
        wide = values.astype(np.int64).clip(0, 65535)
        return (wide if wide.max() <= 255 else wide // 257).astype(np.uint8)
    if are_logits(values := np.nan_to_num(values)):
        return (values > 0) * np.uint8(255)
    return np.rint((values * 255 if values.max() < 2 else values).clip(0, 255)).astype(np.uint8)


def _is_plain_png(content: bytes) -> bool:
    """Whole, opaque, grey and within the limits, as in the public datasets. OpenCV is twice as quick here."""
    if not (content.startswith(b"\x89PNG") and content[-8:-4] == b"IEND" and len(content) > 33):
        return False
    width, height, depth, colour = struct.unpack_from(">IIBB", content, 16)
    plain = depth in (1, 8) and colour == 0 and b"tRNS" not in content and b"acTL" not in content
    return (
        plain and b"eXIf" not in content and MIN_SIDE <= min(width, height) <= max(width, height) <= MAX_SIDE
    )


def _refuse_photograph(pixels: NDArray[np.uint8]) -> None:
    """A mask has two colours and their blends, which lie on one line. A label map has a few flat colours."""
    step = max(1, min(pixels.shape[:2]) // 48)
    sample = pixels[::step, ::step].reshape(-1, 3)
    on_a_line = np.linalg.eigvalsh(np.cov(sample.T))[1] <= _MAX_COLOUR_SPREAD**2
    if not on_a_line and len(np.unique(sample @ [65536, 256, 1])) > MAX_LABELS:
        raise NotAWalk(f"is a colour picture: {NOT_SILHOUETTES}")
