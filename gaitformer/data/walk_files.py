"""A file wherever it lies, in a folder or in an archive, and what its name says about it."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gaitformer.data.sequence import clean_name
from gaitformer.errors import InputError

MAX_FILE_BYTES = 2**28

# GREW's *_gei.png is no frame.
_IMAGE = re.compile(r"(?<!_gei)\.(a?png|jpe?g|bmp|tiff?|p[bgp]m|webp|gif)$", re.IGNORECASE)
_ARRAY = re.compile(r"\.(pkl|npy|npz)$", re.IGNORECASE)
_VIDEO = re.compile(r"\.(mp4|m4v|mov|avi|mkv|webm|mpe?g|wmv|ogv)$", re.IGNORECASE)
_ARCHIVE = re.compile(r"\.(zip|tar|tgz|tbz2|txz|tar\.gz|tar\.bz2|tar\.xz)$", re.IGNORECASE)


class UnusableFile(InputError):
    """Unlike other bad input, it says nothing about the files beside it. `reason` has no path in it."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class DamagedFile(UnusableFile):
    """Empty, truncated or corrupt."""


class NotAWalk(UnusableFile):
    """A whole file that holds something other than masks, such as poses, embeddings or footage."""


@contextmanager
def naming(path: str) -> Iterator[None]:
    """Put `path` before the message of an InputError."""
    try:
        yield
    except InputError as error:
        error.args = (f"{clean_name(path)}: {error}",)
        raise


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


def list_files(folder: Path, wanted: Callable[[str], bool]) -> list[File]:
    """A link that leads nowhere is listed as an empty file."""
    with os.scandir(folder) as listing:
        entries = [
            entry for entry in listing if wanted(entry.name) and not (is_stray(entry.name) or entry.is_dir())
        ]
    files = [on_disk(entry) if entry.is_file() else File(entry.name, 0, 0, bytes) for entry in entries]
    return sorted(files, key=lambda file: file.name)


def check_size(name: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{name}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB for one file")


def is_stray(name: str) -> bool:
    """What file managers and archivers leave behind."""
    return name.startswith((".", "__MACOSX", "@eaDir")) or name.lower() in ("thumbs.db", "desktop.ini")


def suffix(name: str) -> str:
    return name.rpartition(".")[2].lower()


def is_image(name: str) -> bool:
    return _IMAGE.search(name) is not None


def is_array(name: str) -> bool:
    return _ARRAY.search(name) is not None


def is_video(name: str) -> bool:
    return _VIDEO.search(name) is not None


def is_data(name: str) -> bool:
    """Whether a file of this name may hold masks."""
    return is_image(name) or is_array(name) or is_video(name)


def archive_stem(name: str) -> str | None:
    match = _ARCHIVE.search(name)
    return name[: match.start()] if match else None
