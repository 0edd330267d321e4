"""Decodes one image into one grey plane, whatever its colour type and depth."""

import io
import struct
import warnings

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from gaitformer.data.files import DamagedFile
from gaitformer.errors import InputError

MAX_SIDE = 4096
MIN_SIDE = 4
NOT_SILHOUETTES = "these are not silhouettes; segment the person first, and save white-on-black masks"

_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "PPM")
_MAX_COLOUR_SPREAD = 6  # grey levels; JPEG's noise around a coloured mask stays below this

# Pillow warns of a huge image before `decode` can refuse it.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def decode(content: bytes) -> NDArray[np.uint8]:
    """The mask is the alpha channel if there is transparency, and the brightness if not."""
    if _is_plain_png(content) and (plain := cv2.imdecode(np.frombuffer(content, np.uint8), 0)) is not None:
        return np.asarray(plain, np.uint8)
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if max(image.size) > MAX_SIDE:
            raise Image.DecompressionBombError
        if image.format != "JPEG" and getattr(image, "n_frames", 1) > 1:
            raise InputError("holds several pictures; save one file for each frame")
        image.load()
        if image.format == "JPEG":
            ImageOps.exif_transpose(image, in_place=True)
    except Image.DecompressionBombError:
        raise InputError(f"larger than the limit of {MAX_SIDE} pixels a side") from None
    except InputError:
        raise
    except Exception:  # each decoder has errors of its own
        raise DamagedFile("truncated or not an image" if content else "empty") from None
    if min(image.size) < MIN_SIDE:
        raise DamagedFile(f"under {MIN_SIDE} pixels wide or high")

    if image.mode.startswith("I"):
        wide = np.asarray(image).clip(0, 65535)
        return (wide if wide.max() <= 255 else wide // 257).astype(np.uint8)
    if image.mode == "F":
        values = np.nan_to_num(np.asarray(image))
        return np.rint((values * 255 if values.max() <= 1 else values).clip(0, 255)).astype(np.uint8)
    if image.has_transparency_data:
        alpha = np.asarray(image.convert("RGBA").getchannel("A"))
        if alpha.min() < 255:
            return alpha
    if image.mode not in ("1", "L", "LA"):
        image = image.convert("RGB")
        _refuse_photograph(np.asarray(image))
    return np.asarray(image if image.mode == "L" else image.convert("L"))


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
    """A mask has two colours and their blends, which lie on one line."""
    step = max(1, min(pixels.shape[:2]) // 48)
    sample = pixels[::step, ::step].reshape(-1, 3)
    if np.linalg.eigvalsh(np.cov(sample.T))[1] > _MAX_COLOUR_SPREAD**2:
        raise InputError(f"is a colour picture: {NOT_SILHOUETTES}")
