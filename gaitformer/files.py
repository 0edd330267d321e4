"""Writing files safely: whole or not at all, by one job at a time, and with users' text kept as text."""

import csv
import io
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from gaitformer.errors import InputError

LOCK = ".lock"
_UNFINISHED = ".gaitformer-{}.partial"


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path`, with its permissions, once it is whole on disk.

    Until then, the earlier one stays. For a path that a user names, see `gaitformer.outputs`.
    """
    if path.exists() and not path.is_file():  # a pipe or a device, such as /dev/stdout
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()  # a link stays a link
    earlier = path.stat() if path.exists() else None
    unfinished = path.with_name(_UNFINISHED.format(secrets.token_hex(8)))
    try:
        # A private file's successor is never readable by others, not even while it is written.
        with open(unfinished, "xb", opener=partial(os.open, mode=0o600 if earlier else 0o666)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if earlier:
            _copy_permissions(earlier, unfinished)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _copy_permissions(earlier: os.stat_result, path: Path) -> None:
    """Only root may give a file away, and some file systems have no owners or modes to set."""
    now = path.stat()
    if (now.st_uid, now.st_gid) != (earlier.st_uid, earlier.st_gid):
        with suppress(PermissionError):
            os.chown(path, -1, earlier.st_gid)
            os.chown(path, earlier.st_uid, -1)
    if now.st_mode != earlier.st_mode:
        path.chmod(stat.S_IMODE(earlier.st_mode))


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """The system frees the lock when its process ends, however that happens."""
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"another job is writing to {folder}") from None
    try:
        for leftover in folder.glob(_UNFINISHED.format("*")):  # of a job that was killed
            leftover.unlink()
        yield
    finally:
        lock.release()


def csv_bytes(rows: Iterable[Iterable[object]], encoding: str = "utf-8-sig") -> bytes:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [
            f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell
            for cell in row
        ]
        for row in rows
    )
    return text.getvalue().encode(encoding)
