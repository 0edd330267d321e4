"""Reads pickles, .npy and .npz files, and brings an array of masks to uint8 [T, H, W]."""

import io
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gaitformer.data.alignment import ALIGNED_SHAPES
from gaitformer.data.axes import in_time_order
from gaitformer.data.files import DamagedFile, NotAWalk
from gaitformer.data.images import MAX_SIDE, MIN_SIDE, check_sides, frame_levels, to_grey
from gaitformer.data.sequence import SIZE
from gaitformer.data.values import check_numbers, sample_of, to_levels
from gaitformer.errors import InputError

MAX_UNPACKED_BYTES = 2**30  # of all the arrays in one .npz
_MAX_COLOURS = 4
_MAX_CLASSES = 256


@contextmanager
def _parsing(kind: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception:  # a damaged header can raise nearly anything
        raise DamagedFile(f"truncated, corrupt or not a {kind} file") from None


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    first = np.lib.format.read_magic(stream) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(stream)


def read_npy(content: bytes) -> NDArray[Any]:
    """A read-only view of `content`. `np.load` would copy it, which takes a tenth of a walk's time."""
    with _parsing(".npy"):
        shape, fortran, dtype = _header(stream := io.BytesIO(content))
        if dtype.hasobject:
            raise NotAWalk("refused, since it holds Python objects and is no plain array")
        return np.ndarray(shape, dtype, content, stream.tell(), order="F" if fortran else "C")


def is_one_frame(content: bytes) -> bool:
    """Whether a .npy file holds a single picture."""
    with suppress(InputError), _parsing(".npy"):
        sides = [side for side in _header(io.BytesIO(content))[0] if side > 1]
        return len(sides) == 2 and min(sides) >= SIZE // 2
    return False


def decode_npy(content: bytes) -> NDArray[np.uint8]:
    """A frame that has a .npy file to itself."""
    check_numbers(array := read_npy(content).squeeze())
    if array.ndim != 2:
        raise InputError(f"has shape {list(array.shape)}, but lies among single frames; move it elsewhere")
    check_sides(*array.shape)
    return frame_levels(array)


def list_npz(content: bytes) -> dict[str, Callable[[], bytes]]:
    """The names of the .npy files in a .npz, with what unpacks each."""
    with _parsing(".npz"):
        archive = zipfile.ZipFile(io.BytesIO(content))
    members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
    if {"embeddings.npy", "subjects.npy"} <= set(archive.namelist()):
        raise NotAWalk("holds embeddings, and no masks")
    if not members:
        raise NotAWalk("holds no array")
    if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
        raise InputError(f"unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB")

    def unpack(member: zipfile.ZipInfo) -> bytes:
        with _parsing(".npz"), archive.open(member) as stream:
            return stream.read(member.file_size)

    return {member.filename: partial(unpack, member) for member in members}


def as_frames(array: NDArray[Any], published: bool = False) -> NDArray[np.uint8]:
    """Masks of any numbers, with the axes in any order and perhaps one for channels -> uint8 [T, H, W]."""
    if published and array.shape[1:] in ALIGNED_SHAPES and array.dtype == np.uint8:
        return np.ascontiguousarray(array)
    if array.size == 0:
        return np.zeros((0, SIZE, SIZE), np.uint8)
    check_numbers(array)
    shape = list(array.shape)
    while array.ndim > 3 and 1 in array.shape:
        array = array.squeeze(array.shape.index(1))
    if array.ndim == 4 and (axis := _channel_axis(array.shape)) is not None:
        array = _merge_channels(np.moveaxis(array, axis, -1))
    if array.ndim != 3 or (frames := in_time_order(to_levels(array))) is None:
        raise NotAWalk(
            f"has shape {shape}; expected masks [T, height, width], "
            f"from {MIN_SIDE} to {MAX_SIDE} pixels a side"
        )
    return np.ascontiguousarray(frames)


def _channel_axis(shape: tuple[int, ...]) -> int | None:
    """A few channels may lie anywhere. Many classes follow the time axis or come last."""
    few = [axis for axis in (3, 1, 2, 0) if shape[axis] <= _MAX_COLOURS]
    axis = few[0] if few else min(1, 3, key=shape.__getitem__)
    return axis if shape[axis] <= _MAX_CLASSES else None


def _merge_channels(array: NDArray[Any]) -> NDArray[Any]:
    """[..., channels] holds a score for each class, of which the first is the background, or colours."""
    channels = array.shape[-1]
    if (array[..., 1:] == array[..., :1]).all():
        return array[..., 0]
    if channels == 2:
        return array[..., 1] if array.dtype.kind in "bu" else array[..., 1] > array[..., 0]
    if channels > _MAX_COLOURS or array.min() < 0 or np.allclose(sample_of(array.sum(-1)), 1, atol=0.01):
        return array.argmax(-1) > 0
    colours = to_levels(array)
    colours = colours * np.uint8(255) if colours.max() == 1 else colours
    return np.stack([to_grey(Image.fromarray(np.ascontiguousarray(plane))) for plane in colours])
