"""Reads a pickled numpy array without running anything from the file.

Not even numpy's own constructors are handed to the unpickler: they can build object arrays from raw
pointers. Each call that the file asks for is only recorded, and the array is built from the record.
"""

import io
import pickle
import pickletools
import reprlib
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gaitformer.data.files import DamagedFile, NotAWalk
from gaitformer.errors import InputError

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


class _Call:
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
    """The array of numbers in a pickle of any protocol. Booleans come as uint8."""
    try:
        _check_opcodes(content)
        return _build(_Recorder(io.BytesIO(content), encoding="latin1").load())
    except InputError:
        raise
    except Exception:  # a damaged pickle can raise nearly anything
        raise DamagedFile("truncated, corrupt or not a pickle") from None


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
