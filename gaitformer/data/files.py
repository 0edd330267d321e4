"""A file wherever it lies, in a folder or in an archive, and what its name says about it."""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gaitformer.errors import InputError

MAX_FILE_BYTES = 2**28

_IMAGE = re.compile(
    r"(?<!_gei)\.(png|jpe?g|bmp|tiff?|pgm|pbm)$", re.IGNORECASE
)  # GREW's *_gei.png is no frame
_ARRAY = re.compile(r"\.(pkl|npy)$", re.IGNORECASE)
_ARCHIVE = re.compile(r"\.(zip|tar|tgz|tbz2|txz|tar\.gz|tar\.bz2|tar\.xz)$", re.IGNORECASE)


class DamagedFile(InputError):
    """Empty, truncated or corrupt: unlike other bad input, it says nothing about the files beside it."""


class File(NamedTuple):
    name: str
    size: int
    stamp: int  # changes with the content: a time or a checksum
    read: Callable[[], bytes]


def on_disk(path: "Path | os.DirEntry[str]") -> File:
    status = path.stat()
    return File(path.name, status.st_size, status.st_mtime_ns, partial(_read, os.fspath(path)))


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path for each of millions of frames is slow)
        return file.read()


def check_size(name: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{name}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB for one file")


def is_stray(name: str) -> bool:
    """What file managers and archivers leave behind."""
    return name.startswith((".", "__MACOSX", "@eaDir")) or name.lower() in ("thumbs.db", "desktop.ini")


def is_image(name: str) -> bool:
    return _IMAGE.search(name) is not None


def is_array(name: str) -> bool:
    return _ARRAY.search(name) is not None


def archive_stem(name: str) -> str | None:
    match = _ARCHIVE.search(name)
    return name[: match.start()] if match else None
