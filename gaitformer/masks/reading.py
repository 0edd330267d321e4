"""Reads one walk into aligned frames, from image files, an array, an animation or a video."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gaitformer.errors import InputError
from gaitformer.masks import clips
from gaitformer.masks.arrays import is_one_frame, list_npz, read_npy, unpickle_array
from gaitformer.masks.axes import check_axes
from gaitformer.masks.files import (
    DamagedFile,
    File,
    NotAWalk,
    UnusableFile,
    check_size,
    is_data,
    is_image,
    is_video,
    list_files,
    naming,
    on_disk,
    suffix,
)
from gaitformer.masks.images import decode_pages, has_pages, is_lossy
from gaitformer.masks.numbering import check_frame_count
from gaitformer.masks.pipeline import Method, Reading, process, process_array
from gaitformer.masks.sequence import Drop, Label, Sequence, clean_name
from gaitformer.masks.videos import decode_masks
from gaitformer.runtime.console import some
from gaitformer.runtime.outputs import PathLike

_EXPECTED = "Use a folder of one walk's frames, a .pkl, .npy or .npz file, an animated image or a video"
_FRAMES = "*"  # stands for all of a folder's frames, beside the names of its other files
_DEFAULT = Method()

SPARE = "spare file"  # the kind of a drop that loses nothing: the walk's masks were read from another file

_FEW = 4
_MAY_HAVE_PAGES = ("gif", "tif", "tiff", "webp", "apng")


def read_sequence(path: PathLike, align: bool = False, clean: bool = True, axes: str = "") -> Sequence:
    """Read and align one walk's masks. An unreadable frame is skipped with a warning.

    Args:
        path: A folder of frames, or a .pkl, .npy, .npz, GIF, TIFF or video file.
        align: Align the frames even if they look aligned already.
        clean: Remove specks, borders and other blobs first. False gives OpenGait's plain alignment.
        axes: The order of an array's time, height, width and channels, such as "WHT" or "TCHW".

    Returns:
        A sequence with `frames`, uint8 [T, 64, 64], and `frame_numbers` [T].

    Example:
        walk = gaitformer.read_sequence("people/alice/walk1")
    """
    check_axes(axes)
    path = Path(path)
    if path.is_dir():
        folder, files = path, list_files(path, is_data)
        if not files:
            raise InputError(f"{path} holds no frames or arrays. {_EXPECTED}")
    else:
        folder, files = path.parent, [walk_file(path)]
    reading = usable(str(path), read_files(str(folder), files, Method(align, clean, axes)))
    for drop in reading.drops:
        if drop.what == "file":
            warnings.warn(f"skipped {folder / drop.path}: {drop.reason}", stacklevel=2)
    return Sequence(Label("", "", "", str(path)), reading.frames, reading.numbers)


def walk_file(path: Path) -> File:
    """Check that a file which the user named can hold a whole walk."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not (path.is_file() and is_data(path.name)):
        raise InputError(f"Cannot read {path}: {path.suffix or 'it'} is not a supported format. {_EXPECTED}")
    if not is_video((file := on_disk(path)).name):  # footage is decoded as a stream, and may be of any size
        check_size(str(path), file.size)
    if sort_names([file.name], lambda _: file.read()).frames:
        raise InputError(f"{path} is a single picture, or damaged; give the folder of a walk's frames")
    return file


def usable(name: str, reading: Reading) -> Reading:
    """Return the reading, or raise InputError if it has no frame."""
    if not len(reading.frames):
        reasons = ", ".join(sorted({drop.reason for drop in reading.drops if drop.what != SPARE})) or "empty"
        raise InputError(f"{name} has no usable frame ({reasons})")
    return reading


def read_array(masks: ArrayLike, name: str, method: Method = _DEFAULT) -> Reading:
    """Read masks [T, height, width] that are in memory, exactly as a .npy file of them would be read."""
    with naming(name):
        try:
            array = np.asarray(masks)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"is no array of masks [T, height, width] ({error})") from None
        reading = process_array("", array, method)
    return usable(name, reading)


def read_files(where: str, files: list[File], method: Method = _DEFAULT) -> Reading:
    """Read the silhouettes among all the files of one walk, which lie in the folder `where`.

    A damaged frame is dropped. If the walk is one file, it may raise DamagedFile or NotAWalk.
    """
    check_frame_count(where, len(files))
    by_name = {file.name: file for file in files}
    frames, walks = sort_names(list(by_name), lambda name: _content(where, by_name[name]))
    readers = {name: partial(_read_walk, where, by_name[name], method) for name in walks}
    arrays = {name: readers.pop(name) for name in walks if suffix(name) in ("pkl", "npy")}
    read_frames = partial(_read_frames, where, [by_name[name] for name in frames], method)
    try:
        return choose(where, [arrays, {_FRAMES: read_frames} if frames or not walks else {}, readers])
    except NotAWalk as error:
        if frames:  # a folder of photographs is a mistake, where one file of poses is not
            raise InputError(str(error)) from None
        raise


def _content(where: str, file: File) -> bytes:
    check_size(f"{where}/{file.name}", file.size)
    return file.read()


def _read_frames(where: str, files: list[File], method: Method) -> Reading:
    for file in files:
        check_size(f"{where}/{file.name}", file.size)
    clip = clips.from_files(where, files)
    with naming(where):
        return process(clip, method)


def _read_walk(where: str, file: File, method: Method) -> Reading:
    path, kind = f"{where}/{file.name}", suffix(file.name)
    check_size(path, file.size)
    with naming(path):
        content = file.read()
        if kind in ("pkl", "npy"):
            return process_array(file.name, (unpickle_array if kind == "pkl" else read_npy)(content), method)
        if kind != "npz":
            decode = partial(decode_masks if is_video(file.name) else decode_pages, content)
            lossy = is_video(file.name) or is_lossy(content)
            return process(clips.from_pages(file.name, decode, lossy), method)
        members = [File(name, 0, 0, read) for name, read in list_npz(content).items()]
    reading = read_files(path, members, method)
    return reading._replace(drops=[drop._replace(path=f"{file.name}/{drop.path}") for drop in reading.drops])


class Contents(NamedTuple):
    frames: list[str]  # files of one frame each
    walks: list[str]  # files that may each hold a whole walk


def sort_names(names: list[str], read: Callable[[str], bytes]) -> Contents:
    """Sort a folder's files into single frames and whole walks. Of many alike, only a few are opened."""
    kinds: dict[str, list[str]] = {}
    for name in sorted(names):
        kinds.setdefault(suffix(name), []).append(name)

    def passes(test: Callable[[bytes], bool], name: str) -> bool:
        with suppress(InputError, OSError):  # it is reported when the walk is read
            return test(read(name))
        return False

    walks: set[str] = set()
    for kind, own in kinds.items():
        if kind == "npy" and len(own) > 1 and all(passes(is_one_frame, name) for name in (own[0], own[-1])):
            continue
        if not is_image(own[0]):
            walks.update(own)
        elif len(own) <= _FEW or (kind in _MAY_HAVE_PAGES and passes(has_pages, own[0])):
            walks.update(name for name in own if passes(has_pages, name))
    return Contents(sorted(set(names) - walks), sorted(walks))


def choose(where: str, groups: list[Mapping[str, Callable[[], Reading]]]) -> Reading:
    """Read the silhouettes from the first group of candidates that has any. The rest become drops.

    Within a group, masks win over label maps and scores, and a tie is an error.
    """
    readings: dict[str, Reading] = {}
    errors: dict[str, UnusableFile] = {}
    for group in groups:
        for name, read in group.items():
            try:
                readings[name] = read()
            except UnusableFile as error:
                errors[name] = error
        if any(len(reading.frames) for reading in readings.values()):
            break
    ranks = {name: (len(reading.frames) > 0, reading.plain) for name, reading in readings.items()}
    best = [name for name, rank in ranks.items() if rank == max(ranks.values())]
    damaged = [error for error in errors.values() if isinstance(error, DamagedFile)]
    found = bool(best) and ranks[best[0]][0]
    if not found and (damaged or not best):
        raise [*damaged, *errors.values()][0]
    if found and len(best) > 1:
        raise InputError(
            f"{where}: {some([*map(clean_name, best)])} each hold silhouettes; keep one of them for each walk"
        )
    drops = [
        Drop("file", errors[name].reason, clean_name(name))
        if isinstance(errors.get(name), DamagedFile)
        else Drop(SPARE, "the silhouettes beside it are read instead", clean_name(name))
        for group in groups
        for name in group
        if name != best[0]
    ]
    return readings[best[0]]._replace(drops=readings[best[0]].drops + drops)
