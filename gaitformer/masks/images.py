"""Decodes images and animations into grey frames, and scales arrays of any numbers to 0..255."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import TiffImageFile

from gaitformer.errors import InputError
from gaitformer.masks.files import DamagedFile, NotAWalk
from gaitformer.masks.numbering import check_frame_count

MAX_SIDE = 4096
MIN_SIDE = 4
NOT_SILHOUETTES = "these are not silhouettes; segment the person first, and save white-on-black masks"

_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "PPM", "WEBP", "GIF")
_MAX_COLOUR_SPREAD = 6  # grey levels; JPEG's noise around a coloured mask stays below this
_TOO_LARGE = f"larger than the limit of {MAX_SIDE} pixels a side"

MAX_LABELS = 32
_SAMPLED = 2**16


def decode(content: bytes) -> NDArray[np.uint8]:
    """Decode an image file that holds a single frame."""
    if _is_plain_png(content) and (plain := cv2.imdecode(np.frombuffer(content, np.uint8), 0)) is not None:
        return np.asarray(plain, np.uint8)
    with _opened(content) as image:
        if _is_paged(image):
            raise InputError("holds several pictures, but lies among single frames; move it elsewhere")
        if image.format == "JPEG":
            ImageOps.exif_transpose(image, in_place=True)
        return to_grey(image)


def decode_pages(content: bytes) -> Iterator[tuple[Decimal, NDArray[np.uint8]]]:
    """Yield the time and the frame of each page of a TIFF or an animation. Without timing, all are 0."""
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


def sides_fit(*sides: int) -> bool:
    return MIN_SIDE <= min(sides) <= max(sides) <= MAX_SIDE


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
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(_TOO_LARGE) from None
    except (InputError, MemoryError):
        raise
    except Exception:  # each decoder has errors of its own
        raise DamagedFile("truncated or not an image" if content else "empty") from None


def _is_paged(image: Image.Image) -> bool:
    """Whether the image has several pages. The preview in a camera's JPEG is not a page."""
    return image.format not in ("JPEG", "MPO") and getattr(image, "is_animated", False)


def to_grey(image: Image.Image) -> NDArray[np.uint8]:
    """Return the image's brightness, or its alpha channel if the mask is there and not in the colours."""
    if image.mode == "F" or image.mode.startswith("I"):
        return frame_levels(np.asarray(image))
    if image.has_transparency_data:
        grey, alpha = np.moveaxis(np.asarray(image.convert("RGBA").convert("LA")), 2, 0)
        if alpha.min() < 255:
            return grey * (alpha > 127) if _colours_hold_the_mask(grey, alpha > 127) else alpha.copy()
    if image.mode not in ("1", "L", "LA"):
        image = image.convert("RGB")
        _refuse_photograph(np.asarray(image))
    return np.asarray(image if image.mode == "L" else image.convert("L"))


def _colours_hold_the_mask(grey: NDArray[np.uint8], visible: NDArray[np.bool_]) -> bool:
    """Whether what is visible is a picture in a transparent margin, or mostly one level with one other."""
    _, _, width, height = cv2.boundingRect(visible.view(np.uint8))
    if 2 * width * height > visible.size and np.count_nonzero(visible) == width * height:
        return True
    return len(shown := grey[visible]) * 2 > visible.size and len(np.unique(shown)) == 2


def frame_levels(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Scale one frame of wide integers or floats to uint8, by a rule that is the same for every frame."""
    if values.dtype.kind != "f":
        wide = values.astype(np.int64).clip(0, 65535)
        return (wide if wide.max() <= 255 else np.maximum(wide // 257, wide > 255)).astype(np.uint8)
    if are_logits(values := np.nan_to_num(values)):
        return (values > 0) * np.uint8(255)
    return np.rint((values * 255 if values.max() < 2 else values).clip(0, 255)).astype(np.uint8)


def _is_plain_png(content: bytes) -> bool:
    """Whether this is a whole, opaque, grey PNG. OpenCV decodes those twice as fast as Pillow."""
    if not (content.startswith(b"\x89PNG") and content[-8:-4] == b"IEND" and len(content) > 33):
        return False
    width, height, depth, colour = struct.unpack_from(">IIBB", content, 16)
    has_extras = any(chunk in content for chunk in (b"tRNS", b"acTL", b"eXIf"))  # alpha, pages, rotation
    return depth in (1, 8) and colour == 0 and not has_extras and sides_fit(width, height)


def _refuse_photograph(pixels: NDArray[np.uint8]) -> None:
    """Refuse an image with many colours. A mask's colours lie on one line, and a label map has few."""
    step = max(1, min(pixels.shape[:2]) // 48)
    sample = pixels[::step, ::step].reshape(-1, 3)
    on_a_line = np.linalg.eigvalsh(np.cov(sample.T))[1] <= _MAX_COLOUR_SPREAD**2
    if not on_a_line and len(np.unique(sample @ [65536, 256, 1])) > MAX_LABELS:
        raise NotAWalk(f"is a colour picture: {NOT_SILHOUETTES}")


def sample_of(array: NDArray[Any]) -> NDArray[np.float64]:
    """A sample of the array's values, which is the same on every call."""
    if array.size <= _SAMPLED:
        return array.astype(np.float64).ravel()
    return array.flat[np.random.default_rng(0).integers(array.size, size=_SAMPLED)].astype(np.float64)


def check_numbers(array: NDArray[Any]) -> None:
    if array.dtype.kind not in "biuf" or (array.dtype.kind == "f" and not np.isfinite(array).all()):
        raise NotAWalk(f"holds {array.dtype} values that are not all finite numbers")


def are_logits(array: NDArray[Any]) -> bool:
    """Whether the values look like logits: a background below zero, and a person above it."""
    if array.dtype.kind not in "if" or not (low := float(array.min())) < 0 < (high := float(array.max())):
        return False
    values = sample_of(array)
    dark = values[values <= (low + high) / 2]
    return bool(4 * np.count_nonzero(dark < 0) >= 3 * dark.size)


def to_levels(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Convert to uint8: logits become 0 and 255, labels stay distinct, and all else is stretched."""
    if array.dtype.kind == "b" or array.dtype == np.uint8:
        return array.astype(np.uint8, copy=False)
    low, high = float(array.min()), float(array.max())
    whole = array.dtype.kind != "f" or not ((sample_of(array) % 1).any() or high <= 1 or high % 1)
    if whole and low >= 0 and high <= 255:
        return array.astype(np.uint8)
    if whole and (low >= -1 or not are_logits(array)) and len(np.unique(sample_of(array))) <= MAX_LABELS:
        labels = np.unique(array)  # such as -1 for the background, or 65535 for "void"
        if len(labels) <= MAX_LABELS:
            return labels.searchsorted(array).astype(np.uint8)
    if array.dtype.kind == "f" and low < -1 and abs(high) < 0.01:  # the logarithms of probabilities
        return to_levels(np.exp(array))
    if are_logits(array):
        return (array > 0) * np.uint8(255)
    return np.rint((array.astype(np.float32) - low) * (255 / ((high - low) or 1))).astype(np.uint8)
