"""Lists the folders of a source, on disk or in archives. It follows links, but lists no folder twice."""

import errno
import os
import re
import stat
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gaitformer.data.archives import Archives, Member, under
from gaitformer.data.description import is_sequence_folder
from gaitformer.data.reading import SPARE
from gaitformer.data.sequence import Parts, clean_name
from gaitformer.data.walk_files import File, archive_stem, is_data, is_stray, list_files, on_disk

_SPARE_FOLDER = "spare folder"
_PART_OF_A_LAYOUT = re.compile(r"train|test|gallery|probe|\d{3}")

Dropper = Callable[[str, str, Parts], None]  # hears what is left out, why, and where it is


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
    """Links are visited last, so that a folder is listed under its real name."""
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
                yield from _group(under((*parts, stem), archives.members(folder / name)), drop)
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
