"""A `File` can be read alike from a folder and from an archive. Its name says whether it can hold masks."""

import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gaitformer.errors import InputError, blaming
from gaitformer.masks.sequence import clean_name

MAX_FILE_BYTES = 2**28

# A file named *_gei.png is a gait energy image, the mean of the frames, and not a frame.
_IMAGE = re.compile(r"(?<!_gei)\.(a?png|jpe?g|bmp|tiff?|p[bgp]m|webp|gif)$", re.IGNORECASE)
_ARRAY = re.compile(r"\.(pkl|npy|npz)$", re.IGNORECASE)
_VIDEO = re.compile(r"\.(mp4|m4v|mov|avi|mkv|webm|mpe?g|wmv|ogv)$", re.IGNORECASE)
_ARCHIVE = re.compile(r"\.(zip|tar|tgz|tbz2|txz|tar\.gz|tar\.bz2|tar\.xz)$", re.IGNORECASE)


class UnusableFile(InputError):
    """One file cannot be used, but the files beside it may be. `reason` is the message without the path."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class DamagedFile(UnusableFile):
    """The file is empty, truncated or corrupt."""


class NotAWalk(UnusableFile):
    """The file is intact, but holds something other than masks, such as poses, embeddings or footage."""


class UnclearAxes(NotAWalk):
    """An array may well be a walk, but the user has to say in which order its axes are."""


def naming(path: str) -> AbstractContextManager[None]:
    """Put `path` before the message of an InputError."""
    return blaming(clean_name(path))


class File(NamedTuple):
    name: str
    size: int
    stamp: int  # changes with the content: a time or a checksum
    read: Callable[[], bytes]
    path: str = ""  # if it lies on disk


def on_disk(path: "Path | os.DirEntry[str]") -> File:
    status, where = path.stat(), os.fspath(path)
    return File(path.name, status.st_size, status.st_mtime_ns, partial(_read, where), where)


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path for each of millions of frames is slow)
        return file.read()


def list_files(folder: Path, wanted: Callable[[str], bool]) -> list[File]:
    """List the files whose names are `wanted`. A broken link is listed as an empty file."""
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
    """Whether this is litter from a file manager or an archiver, such as .DS_Store."""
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
    """An archive's name without its suffix. None if the name is not an archive's."""
    match = _ARCHIVE.search(name)
    return name[: match.start()] if match else None
