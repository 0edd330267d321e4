"""Lists zip and tar archives, nested ones too, so that any thread can read any member.

Nothing is unpacked under a name that an archive gives. What cannot be read in place (a tar's members, and a
zip within an archive) is copied into nameless scratch files, which go when the process does.
"""

import lzma
import shutil
import tarfile
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from gaitformer.data.sequence import Parts
from gaitformer.data.walk_files import DamagedFile, File, archive_stem, check_size, is_data, is_stray
from gaitformer.errors import InputError

MAX_NESTING = 3

Member = tuple[Parts, File | None]  # its path, and no file for a hidden folder or what cannot hold masks
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError)


class Archives(ExitStack):
    """Keeps archives open, so that their members can be read. `scratch` is the folder for scratch files."""

    def __init__(self, scratch: Path | None) -> None:
        super().__init__()
        self._scratch, self._lock = scratch, threading.Lock()
        self._spool: IO[bytes] | None = None

    def members(self, path: Path) -> list[Member]:
        return self._list(str(path), self.enter_context(path.open("rb")), 1)

    def _list(self, name: str, stream: IO[bytes], depth: int) -> list[Member]:
        if depth > MAX_NESTING:
            raise InputError(f"{name}: archives are nested deeper than the limit of {MAX_NESTING}")
        try:
            reader = self._zip if name.lower().endswith(".zip") else self._tar
            return list(reader(name, stream, depth))
        except _DAMAGE as error:
            raise InputError(f"{name}: the archive is truncated or corrupt ({error})") from None
        except UnicodeDecodeError:
            raise InputError(f"{name}: its file names are not UTF-8; unpack it first") from None
        except NotImplementedError as error:
            raise InputError(f"{name}: {error}; unpack it first") from None

    def _zip(self, name: str, stream: IO[bytes], depth: int) -> Iterator[Member]:
        if depth > 1:
            stream, source = self._scratch_file(), stream
            shutil.copyfileobj(source, stream)
        archive = self.enter_context(zipfile.ZipFile(stream, metadata_encoding="utf-8"))
        for info in archive.infolist():
            if info.is_dir():
                continue
            if info.flag_bits & 1:
                raise InputError(f"{name} is protected by a password; unpack it first")
            if info.compress_type not in (0, 8, 12, 14):  # Windows writes Deflate64 into large archives
                raise NotImplementedError("Python cannot read its kind of compression")
            file = File("", info.file_size, info.CRC, partial(self._unzip, archive, info))
            yield from self._member(name, info.filename, file, partial(archive.open, info), depth)

    def _unzip(self, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
        try:
            with self._lock:
                return archive.read(info)
        except _DAMAGE:
            raise DamagedFile("corrupt within its archive") from None

    def _tar(self, name: str, stream: IO[bytes], depth: int) -> Iterator[Member]:
        seen: dict[str, File] = {}
        with tarfile.open(fileobj=stream, mode="r:*", encoding="utf-8") as archive:
            for info in archive:
                if info.isdir():
                    continue
                if not info.isfile() and (not info.islnk() or info.linkname not in seen):
                    if not any(map(is_stray, _parts(info.name))) and (info.issym() or is_data(info.name)):
                        raise InputError(
                            f"{name}: {info.name} is a link or a device; unpack the archive first"
                        )
                    continue
                opener: Callable[[], IO[bytes]] = partial(archive.extractfile, info)  # type: ignore[assignment]
                file = seen[info.linkname] if info.islnk() else File("", info.size, int(info.mtime), bytes)
                if info.isfile() and is_data(info.name):
                    check_size(f"{name}/{info.name}", info.size)
                    seen[info.name] = file = file._replace(read=self._keep(opener().read()))
                yield from self._member(name, info.name, file, opener, depth)
            # tarfile takes a cut at a header for the end. A whole archive has a block of zeros there.
            content: IO[bytes] = archive.fileobj  # type: ignore[assignment]
            if content.tell() < archive.offset + tarfile.BLOCKSIZE or any(content.read(2**20)):
                raise tarfile.ReadError("it does not end as a tar does")

    def _member(
        self, archive: str, name: str, file: File, opener: Callable[[], IO[bytes]], depth: int
    ) -> Iterator[Member]:
        parts = _parts(name)
        if stray := next(filter(is_stray, parts), None):
            if stray.startswith(".") and (end := parts.index(stray) + 1) < len(parts):
                yield parts[:end], None
            return
        if not parts:
            return
        if (stem := archive_stem(parts[-1])) is None:
            yield parts, file._replace(name=parts[-1]) if is_data(name) else None
            return
        with opener() as stream:
            yield from under((*parts[:-1], stem), self._list(f"{archive}/{name}", stream, depth + 1))

    def _scratch_file(self) -> IO[bytes]:
        return self.enter_context(TemporaryFile(dir=self._scratch))

    def _keep(self, content: bytes) -> Callable[[], bytes]:
        """Copy a tar member's content to the scratch file, and return the function that reads it back."""
        spool = self._spool = self._spool or self._scratch_file()
        offset = spool.tell()
        spool.write(content)
        return partial(self._fetch, spool, offset, len(content))

    def _fetch(self, spool: IO[bytes], offset: int, size: int) -> bytes:
        with self._lock:
            spool.seek(offset)
            return spool.read(size)


def _parts(name: str) -> Parts:
    return tuple(part for part in name.replace("\\", "/").split("/") if part not in ("", ".", ".."))


def under(folder: Parts, members: list[Member]) -> list[Member]:
    """Put members in a folder named after their archive. 001.tgz that holds 001/ gives 001, not 001/001."""
    doubled = all(len(parts) > 1 and parts[0] == folder[-1] for parts, _ in members if not is_stray(parts[0]))
    return [((*folder, *parts[doubled and len(parts) > 1 :]), file) for parts, file in members]
