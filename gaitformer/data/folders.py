"""Lists the folders of a source, on disk or in zip and tar archives. Links are followed, each folder once.

Nothing is unpacked under a name that an archive gives. What cannot be read in place (a tar's members, and a
zip within an archive) is copied into nameless scratch files, which go when the process ends.
"""

import errno
import lzma
import os
import re
import shutil
import stat
import tarfile
import threading
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

from gaitformer.data.description import is_sequence_folder
from gaitformer.errors import InputError
from gaitformer.masks.files import (
    DamagedFile,
    File,
    archive_stem,
    check_size,
    is_data,
    is_stray,
    list_files,
    on_disk,
)
from gaitformer.masks.reading import SPARE
from gaitformer.masks.sequence import Parts, clean_name

MAX_NESTING = 3

Member = tuple[Parts, File | None]  # its path, and no file for a hidden folder or what cannot hold masks
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError)

_SPARE_FOLDER = "spare folder"
_PART_OF_A_LAYOUT = re.compile(r"train|test|gallery|probe|\d{3}")

Dropper = Callable[[str, str, Parts], None]  # hears what is left out, why, and where it is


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
            yield from _under((*parts[:-1], stem), self._list(f"{archive}/{name}", stream, depth + 1))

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


def _under(folder: Parts, members: list[Member]) -> list[Member]:
    """Put members in a folder named after their archive. 001.tgz that holds 001/ gives 001, not 001/001."""
    doubled = all(len(parts) > 1 and parts[0] == folder[-1] for parts, _ in members if not is_stray(parts[0]))
    return [((*folder, *parts[doubled and len(parts) > 1 :]), file) for parts, file in members]


class Entry(NamedTuple):
    file: File
    identity: Hashable
    links: int


class Folder(NamedTuple):
    parts: Parts
    names: list[str]  # of all its files
    folders: Collection[str]  # the names of its folders, and of its archives without their suffix
    entry: Callable[[str], Entry]
    data_files: Callable[[], list[File]]  # lists them again, so that millions of frames need not be held


def list_folders(source: Path, archives: Archives, drop: Dropper) -> Iterator[Folder]:
    """Yield every folder in `source`, which is a folder or an archive. `drop` is told what is left out."""
    if source.is_dir():
        return _walk(source, archives, drop)
    return _group(_unwrap(archives.members(source)), drop)


def lone_file(path: Path) -> Folder:
    """Present one file as a folder that holds nothing else."""
    return Folder((), [path.name], (), partial(_on_disk, path.parent, 0), lambda: [on_disk(path)])


def _walk(source: Path, archives: Archives, drop: Dropper) -> Iterator[Folder]:
    """Yield every folder on disk. Links are visited last, so that a folder gets its real name."""
    waiting: deque[tuple[Path, Parts, int]] = deque([(source, (), source.is_symlink())])
    real = source.resolve()
    visited = dict.fromkeys(map(str, real.parents), "a folder above the source")
    while waiting:
        folder, parts, links = waiting.popleft()
        place = str(folder.resolve() if links else real.joinpath(*parts))
        if place in visited:
            drop(_SPARE_FOLDER, f"a link to {visited[place]}", parts)
            continue
        visited[place] = clean_name("/".join(parts)) or "the source itself"
        try:
            children, names = _list(folder, parts, drop)
        except PermissionError as error:
            if not parts:
                raise
            drop("folder", str(error.strerror).lower(), parts)
            continue
        packed = {name: stem for name in names if (stem := archive_stem(name)) is not None}
        names = [name for name in names if name not in packed]
        entry = partial(_on_disk, folder, links)
        yield Folder(parts, names, {*children, *packed.values()}, entry, partial(list_files, folder, is_data))

        for name, stem in packed.items():
            if stem in children:
                drop(SPARE, "an archive; the folder beside it is read instead", (*parts, name))
            else:
                yield from _group(_under((*parts, stem), archives.members(folder / name)), drop)
        for name, is_link in children.items():
            enqueue = waiting.append if is_link else waiting.appendleft
            enqueue((folder / name, (*parts, name), links + is_link))


def _list(folder: Path, parts: Parts, drop: Dropper) -> tuple[dict[str, bool], list[str]]:
    """Return the folder's subfolders, each with whether it is a link, and the names of its files."""
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    children, names = {}, []
    for entry in entries:
        try:
            is_folder = stat.S_ISDIR(entry.stat().st_mode) if entry.is_symlink() else entry.is_dir()
        except OSError as error:
            reason = "a loop of links" if error.errno == errno.ELOOP else "a link that leads nowhere"
            if not (is_data(entry.name) or is_stray(entry.name)):
                drop("link", reason, (*parts, entry.name))
                continue
            is_folder = False  # reading names it as an empty file, which leaves a gap among the frames
        if not is_stray(entry.name):
            if is_folder:
                children[entry.name] = entry.is_symlink()
            else:
                names.append(entry.name)
        elif is_folder and entry.name.startswith("."):
            drop(_SPARE_FOLDER, "hidden", (*parts, entry.name))
    if parts and all(is_stray(entry.name) for entry in entries):
        drop("folder", "empty", parts)
    return children, names


def _on_disk(folder: Path, links: int, name: str) -> Entry:
    path = folder / name
    if not path.is_file():
        return Entry(File(name, 0, 0, bytes), path, links)
    status = path.stat()  # some network file systems number no file
    return Entry(on_disk(path), (status.st_dev, status.st_ino or path), links + path.is_symlink())


def _unwrap(members: list[Member]) -> list[Member]:
    """Remove the single top folder that archiving a data set adds, unless it is part of the layout."""
    tops = {parts[0] for parts, file in members if file}
    folder = next((parts[:-1] for parts, file in members if file and len(parts) > 2), None)
    if len(tops) > 1 or not folder or _PART_OF_A_LAYOUT.fullmatch(folder[0]):
        return members
    if is_sequence_folder("/".join(folder)) and not is_sequence_folder("/".join(folder[1:])):
        return members  # the top folder holds one of the labels
    return [(parts[parts[0] in tops and len(parts) > 1 :], x) for parts, x in members]


def _group(members: list[Member], drop: Dropper) -> Iterator[Folder]:
    """Group an archive's members into folders."""
    folders: dict[Parts, dict[str, File | None]] = {}
    for parts, file in dict(members).items():
        if is_stray(parts[-1]):
            drop(_SPARE_FOLDER, "hidden", parts)
        else:
            folders.setdefault(parts[:-1], {})[parts[-1]] = file
    children: dict[Parts, set[str]] = {}
    for parts in folders:
        for depth, name in enumerate(parts):
            children.setdefault(parts[:depth], set()).add(name)
    for parts, held in folders.items():
        files = {name: file for name in sorted(held) if (file := held[name])}
        entry = partial(_in_archive, files)
        yield Folder(parts, sorted(held), children.get(parts, ()), entry, partial(list, files.values()))


def _in_archive(files: dict[str, File], name: str) -> Entry:
    return Entry(files[name], files[name].read, 0)  # a tar's hard links share their reader
