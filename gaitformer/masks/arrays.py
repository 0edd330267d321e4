"""Reads .npy files, .npz files and pickles, and turns an array of masks into uint8 [T, H, W].

Nothing in a pickle is run. Not even numpy's own constructors are handed to the unpickler, because they can
build object arrays from raw pointers. Each call that the file asks for is only recorded, and the array is
built from that record.
"""

import io
import pickle
import pickletools
import reprlib
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gaitformer.errors import InputError
from gaitformer.masks.alignment import ALIGNED_SHAPES
from gaitformer.masks.axes import in_time_order
from gaitformer.masks.files import DamagedFile, NotAWalk
from gaitformer.masks.images import (
    MAX_SIDE,
    MIN_SIDE,
    check_numbers,
    check_sides,
    frame_levels,
    sample_of,
    sides_fit,
    to_grey,
    to_levels,
)
from gaitformer.masks.sequence import SIZE

MAX_UNPACKED_BYTES = 2**30  # of all the arrays in one .npz
_MAX_COLOURS = 4
_MAX_CLASSES = 256

_MAX_OPCODES = 200  # one array takes under 100
_NUMBER_TYPES = ("b1", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8")

_ARRAY_NAMES = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy.core.multiarray", "_reconstruct"),  # numpy 1
    ("numpy._core.multiarray", "_reconstruct"),  # numpy 2
    ("numpy.core.numeric", "_frombuffer"),  # protocol 5
    ("numpy._core.numeric", "_frombuffer"),
    ("_codecs", "encode"),  # bytes, before protocol 3
    ("__builtin__", "bytes"),  # empty bytes, before protocol 3
}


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
    """Decode a .npy file that holds a single frame."""
    check_numbers(array := read_npy(content).squeeze())
    if array.ndim != 2:
        raise InputError(f"has shape {list(array.shape)}, but lies among single frames; move it elsewhere")
    check_sides(*array.shape)
    return frame_levels(array)


def list_npz(content: bytes) -> dict[str, Callable[[], bytes]]:
    """The name of each .npy file in a .npz, with a function that unpacks it."""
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


def as_frames(array: NDArray[Any], axes: str = "", trusted: bool = False) -> NDArray[np.uint8]:
    """Convert masks of any number type, perhaps with a channel axis, to uint8 [T, H, W]."""
    if trusted and not axes and array.shape[1:] in ALIGNED_SHAPES and array.dtype == np.uint8:
        return np.ascontiguousarray(array)
    if array.size == 0:
        return np.zeros((0, SIZE, SIZE), np.uint8)
    check_numbers(array)
    shape = list(array.shape)
    while array.ndim > max(3, len(axes)) and 1 in array.shape:
        array = array.squeeze(array.shape.index(1))
    axis = None if array.ndim != 4 else axes.index("C") if "C" in axes else _channel_axis(array.shape)
    if axis is not None:
        array = _merge_channels(np.moveaxis(array, axis, -1))
    frames = None
    if array.ndim == 3 and axes:
        frames = to_levels(array).transpose([axes.replace("C", "").index(x) for x in "THW"])
    elif array.ndim == 3:
        frames = in_time_order(to_levels(array))
    if frames is None or not sides_fit(*frames.shape[1:]):
        raise NotAWalk(
            f"has shape {shape}; expected masks [T, height, width], "
            f"from {MIN_SIDE} to {MAX_SIDE} pixels a side"
        )
    return np.ascontiguousarray(frames)


def _channel_axis(shape: tuple[int, ...]) -> int | None:
    """Find the channel axis. Up to 4 channels may be on any axis; more are on the second or the last."""
    few = [axis for axis in (3, 1, 2, 0) if shape[axis] <= _MAX_COLOURS]
    axis = few[0] if few else min(1, 3, key=shape.__getitem__)
    return axis if shape[axis] <= _MAX_CLASSES else None


def _merge_channels(array: NDArray[Any]) -> NDArray[Any]:
    """Drop the last axis, which holds colours or class scores. The first class is the background."""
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


class _Call:
    """A call that a pickle asked for, which is recorded and never made."""

    def __init__(self, name: str, arguments: tuple[Any, ...]) -> None:
        self.name, self.arguments = name, arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Recorder(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., _Call]:
        if (module, name) not in _ARRAY_NAMES:
            raise NotAWalk(f"refused, since it asks for {f'{module}.{name}'[:80]!r} and is no plain array")
        return lambda *arguments: _Call(name, arguments)


def unpickle_array(content: bytes) -> NDArray[Any]:
    """Read the numeric array in a pickle of any protocol. Booleans become uint8."""
    with _parsing("pickle"):
        _check_opcodes(content)
        return _build(_Recorder(io.BytesIO(content), encoding="latin1").load())


def _check_opcodes(content: bytes) -> None:
    """Refuse what would make the unpickler allocate far more memory than the file's size."""
    opcodes = list(islice(pickletools.genops(content), _MAX_OPCODES + 1))
    slots = [slot for opcode, slot, _ in opcodes if opcode.name.endswith("PUT") and slot is not None]
    if max([len(opcodes), *slots]) > _MAX_OPCODES:
        raise NotAWalk("holds something other than one numpy array")


def _build(record: Any) -> NDArray[Any]:
    match record:
        case _Call(name="_reconstruct", state=(_, shape, dtype, fortran, data)):
            order = "F" if fortran else "C"
        case _Call(name="_frombuffer", arguments=(data, dtype, shape, order)):
            pass
        case _Call(name="_frombuffer", arguments=(data, dtype, shape, "K", axes)):
            return _build(_Call("_frombuffer", (data, dtype, shape, "C"))).transpose(axes)
        case _:
            raise NotAWalk("holds something other than one numpy array")
    if (code := dtype.arguments[0]) not in _NUMBER_TYPES:
        raise NotAWalk(f"holds an array of type {reprlib.repr(code)}, where numbers are expected")
    if isinstance(data, _Call):
        data = data.arguments[0] if data.arguments else b""
    numbers = np.dtype("u1" if code == "b1" else code).newbyteorder(">" if dtype.state[1] == ">" else "<")
    array = np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, numbers)
    return array.reshape(shape, order="F" if order == "F" else "C")
