"""Finds the walks in a folder or an archive, and records why every other file and folder is left out."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gaitformer.data.description import Dataset, all_datasets, is_sequence_folder
from gaitformer.data.folders import Archives, Folder, list_folders, lone_file
from gaitformer.errors import InputError
from gaitformer.masks.clips import from_masks
from gaitformer.masks.files import (
    MAX_FILE_BYTES,
    File,
    NotAWalk,
    UnclearAxes,
    archive_stem,
    is_array,
    is_data,
    is_video,
    naming,
    suffix,
)
from gaitformer.masks.numbering import check_frame_count, numbers_in
from gaitformer.masks.pipeline import process
from gaitformer.masks.reading import SPARE, Method, Reading, read_files, sort_names, walk_file
from gaitformer.masks.sequence import Drop, Filmed, Parts, clean_name
from gaitformer.runtime.console import counted, counting, printable
from gaitformer.video.footage import Masks

_DOCUMENT = re.compile(r"(\.(txt|md|rst|pdf|docx?|csv|tsv|xlsx?|json|ya?ml|xml|ini|log|py|sh|ipynb))?")

_NAMED, _REASONS = 5, 40  # at most so many paths for each reason, and so many reasons
_GLANCE = 251  # so many bytes apart, a few of them tell nearly all files of one size apart


@dataclass(frozen=True)
class Found:
    """A walk that has been found, but not read yet."""

    parts: Parts  # its path within the source
    folder: str  # that of its files' folder
    where: str  # that folder, for messages
    file: str  # its one file's name, or nothing if it is its folder's frames or a choice among files
    images: int  # the number of frames that are files
    files: Callable[[], list[File]]
    identity: Hashable  # equal for links to the same files
    outline: tuple[int, int]  # its number of files and the size of one, which a copy shares
    links: int  # how many symbolic links lead to it
    filmed: Filmed | None = None
    segmented: Masks | None = None  # if its one file is the footage in which these were found

    @property
    def path(self) -> str:
        return "/".join(self.parts)

    def read(self, files: list[File], dataset: Dataset, method: Method) -> Reading:
        """Read the walk from its `files`, in the way that its data set's description asks for."""
        if self.segmented:
            with naming(self.where):
                return process(from_masks(self.segmented.numbers, self.segmented.frame), method)
        if dataset.file:
            files = [x for x in files if not is_array(x.name) or re.fullmatch(dataset.file, x.name, re.I)]
            if not files:
                with naming(self.where):
                    raise NotAWalk(f"has no file with the name that {dataset.title} gives its silhouettes")
        align = method.align or (dataset.align_images and self.images > 0)
        return read_files(self.where, files, method._replace(align=align, trusted=dataset.published))


@dataclass
class Scan:
    source: Path
    sequences: list[Found] = field(default_factory=list)
    drops: list[Drop] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    other_file: str | None = None  # an example, for when nothing else is found

    def example(self) -> str:
        if self.sequences:
            return f"{self.sequences[0].folder}/{self.sequences[0].files()[0].name}".lstrip("/")
        return self.other_file or "no file"

    def drop(self, what: str, reason: str, parts: Parts, count: int = 1) -> None:
        self.drops.append(Drop(what, reason, clean_name("/".join(parts)) or ".", count))


def scan(source: Path, archives: Archives, subject_level: int | None = None) -> Scan:
    """Find the walks in a folder or an archive, or take a file as one walk. Every command finds them here."""
    result = Scan(source)
    if not (source.is_dir() or (source.is_file() and archive_stem(source.name) is not None)):
        result.sequences.append(_found(lone_file(source), source.parent, (), [walk_file(source).name]))
        return result
    walk_depth = max(1, subject_level or 1) + 2  # subject/condition/view
    ignored = {name for dataset in all_datasets() for name in dataset.ignored_folders}
    with counting(f"Looking through {source}") as advance:
        for folder in list_folders(source, archives, result.drop):
            is_ignored = not ignored.isdisjoint(folder.parts)
            masks = [] if is_ignored else list(filter(is_data, folder.names))
            found = list(_walks_in(folder, masks, walk_depth, result)) if masks else []
            others = [name for name in folder.names if is_ignored or not is_data(name)]
            _count_others(folder, others, bool(found) or is_ignored, result)
            result.sequences += found
            advance(len(found))
    result.sequences.sort(key=lambda found: found.parts)
    return result


def told_apart(paths: list[Parts], walks: list[Found]) -> list[Parts]:
    """Make the paths unique: if walk.npz and walk.gif would share one, both keep their suffix."""
    count = Counter(paths)
    return [
        (*(parts[:-1] or parts), clean_name(walk.file)) if count[parts] > 1 and walk.file else parts
        for parts, walk in zip(paths, walks, strict=True)
    ]


def _count_others(folder: Folder, others: list[str], are_spare: bool, result: Scan) -> None:
    """Record, by suffix, the files that are not masks. Unless they `are_spare`, a walk may be lost."""
    kinds = [os.path.splitext(name)[1].lower() for name in others]  # noqa: PTH122 (there can be millions)
    for kind, count in Counter(kinds).items():
        first = others[kinds.index(kind)]
        result.other_file = result.other_file or clean_name("/".join((*folder.parts, first)))
        harmless = are_spare or _DOCUMENT.fullmatch(kind)
        reason = f"{clean_name(kind) or 'no suffix'}, not read as masks"
        name = first if count == 1 else f"*{kind}"
        result.drop(SPARE if harmless else "file", reason, (*folder.parts, name), count)


def _walks_in(folder: Folder, names: list[str], walk_depth: int, result: Scan) -> Iterator[Found]:
    """Yield a folder's walks: itself if it holds mostly frames or lies as deep as a view, else each file."""
    place, parts = result.source.joinpath(*folder.parts), tuple(map(clean_name, folder.parts))
    frames, files = sort_names(names, lambda name: folder.entry(name).file.read())
    numbered = len([name for name in frames if numbers_in(name)])
    if numbered > len(files) or (
        files and (len(parts) >= walk_depth or is_sequence_folder(place.absolute().as_posix()))
    ):
        check_frame_count(clean_name(str(place)), numbered)
        pickled = any(suffix(name) in ("pkl", "npy") for name in files)  # read before frames
        yield _found(folder, place, parts, names, images=0 if pickled else numbered)
        return
    if frames:
        reason = "a picture beside the walks" if files else "no image has a frame number"
        name = frames[0] if len(frames) == 1 else "*" + Path(frames[0]).suffix
        result.drop(SPARE if files or folder.folders else "file", reason, (*parts, name), len(frames))
    # Files that differ in more than a number may be poses or results, which must not pass for subjects.
    if folder.folders or len({re.sub(r"\d", "", name) for name in files}) > 1:
        is_pickle_folder = not folder.folders and all(suffix(name) == "pkl" for name in names)
        files = [name for name in files if _is_walk(folder, name, result)]
        if is_pickle_folder and len(files) == 1:  # OpenGait's pickles of one walk: silhouettes, poses, ...
            yield _found(folder, place, parts, files, alone=True)
            return
    for name in files:
        stem = clean_name(name.rpartition(".")[0])
        own = () if len(files) == 1 and parts[-1:] == (stem,) else (stem,)
        yield _found(folder, place, (*parts, *own), [name], alone=True)


def _is_walk(folder: Folder, name: str, result: Scan) -> bool:
    """Whether one file among other things is a walk. Poses, previews and results are recorded as spare."""
    if is_video(name) and name.rpartition(".")[0] in folder.folders:
        result.drop(SPARE, "a video; the folder beside it is read instead", (*folder.parts, name))
        return False
    try:
        if is_array(name) or (folder.folders and not folder.parts):
            read_files("", [folder.entry(name).file])
    except UnclearAxes:  # it is read with --axes, or refused then
        pass
    except NotAWalk as error:
        result.drop(SPARE, error.reason, (*folder.parts, name))
        return False
    except (InputError, OSError):  # it is reported when the walk is read
        pass
    return True


def _found(
    folder: Folder, place: Path, parts: Parts, names: list[str], images: int = 0, alone: bool = False
) -> Found:
    """Describe a walk. With `alone` it is the one file in `names`, whatever else the folder holds."""
    entries = [folder.entry(names[index]) for index in dict.fromkeys([len(names) // 2, 0, len(names) - 1])]
    entry = folder.entry
    return Found(
        parts,
        clean_name("/".join(folder.parts)),
        clean_name(str(place)),
        names[0] if len(names) == 1 and not images else "",
        images,
        (lambda: [entry(names[0]).file]) if alone else folder.data_files,
        (len(names), *(x.identity for x in entries)),
        (len(names), entries[0].file.size),
        max(x.links for x in entries),
    )


def without_links(walks: list[Found], names: list[str]) -> tuple[list[int], list[Drop]]:
    """The indices of the walks to use, and a drop for each walk that is only a link to another's files.

    Used twice, a walk would match itself, or be both trained on and tested.
    """
    kept: dict[Hashable, int] = {}
    drops = []
    for index in sorted(range(len(walks)), key=lambda index: walks[index].links):
        if (first := kept.setdefault(walks[index].identity, index)) != index:
            drops.append(Drop("spare sequence", f"a link to {names[first]}", names[index]))
    return sorted(kept.values()), drops


def describe_drops(drops: list[Drop]) -> list[str]:
    """Summarise what was left out: a line for each reason, with the first few paths."""
    groups: dict[tuple[str, str], list[Drop]] = {}
    for drop in drops:
        groups.setdefault((drop.what, drop.reason), []).append(drop)
    lines = []
    for (what, reason), group in sorted(groups.items()):
        count, named = sum(drop.number for drop in group), group[: 1 if what == "frame" else _NAMED]
        paths = ", ".join(drop.path for drop in named) + (", ..." if len(group) > len(named) else "")
        lines.append(printable(f"  Left out {counted(count, what)} ({reason}): {paths}"))
    more = len(lines) - _REASONS
    return [*lines[:_REASONS], f"  ... and for {more:,} more reasons"] if more > 0 else lines


def find_copies(walks: list[Found]) -> dict[int, int]:
    """Map each walk that is a byte-for-byte copy to the first of its kind. Most need not be read for this."""

    def middle(index: int) -> Hashable:
        files = walks[index].files()
        return _digest(files[len(files) // 2 :][:1], index, _GLANCE)

    groups = _split([list(range(len(walks)))], lambda index: walks[index].outline)
    groups = _split(groups, middle)
    groups = _split(groups, lambda index: _digest(walks[index].files(), index))
    return {copy: first for first, *copies in groups for copy in copies}


def _split(groups: list[list[int]], key: Callable[[int], Hashable]) -> list[list[int]]:
    """Split each group by `key`, and keep the groups that still have several members."""
    finer: dict[Hashable, list[int]] = {}
    for number, group in enumerate(groups):
        for index in group:
            finer.setdefault((number, key(index)), []).append(index)
    return [group for group in finer.values() if len(group) > 1]


def _digest(files: list[File], index: int, step: int = 1) -> Hashable:
    """Hash every `step`-th byte. Files that cannot be read give `index`, which no other walk has."""
    with suppress(InputError, OSError):
        if all(0 < file.size <= MAX_FILE_BYTES for file in files):
            return tuple(hashlib.sha256(file.read()[::step]).digest() for file in files)
    return index
