"""Masks, and things that are none, as the content of a file."""

import io
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from tests.datasets import encode


def npy(array):
    content = io.BytesIO()
    np.save(content, array)
    return content.getvalue()


def photograph(channels):
    coarse = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((320, 240), Image.Resampling.BICUBIC).convert(channels)


def npz(**members):
    content = io.BytesIO()
    np.savez_compressed(content, **members)
    return content.getvalue()


def pages(format, frames, **options):
    first, *rest = map(Image.fromarray, frames)
    return encode(first, format, save_all=True, append_images=rest, **options)


def video(container, codec, frames, times=None, pixels="yuv420p"):
    av = pytest.importorskip("av")
    content = io.BytesIO()
    with av.open(content, "w", format=container) as file:
        stream = file.add_stream(codec, rate=25)
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape, pixels
        for time, mask in zip(times or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(mask, format="gray")
            frame.pts, frame.time_base = time, Fraction(1, 25)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return content.getvalue()
