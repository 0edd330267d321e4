"""Sorts a folder's files into frames and whole walks, and chooses the silhouettes among one walk's files."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from gaitformer.data.arrays import is_one_frame
from gaitformer.data.files import DamagedFile, UnusableFile, is_image, suffix
from gaitformer.data.images import has_pages
from gaitformer.data.pipeline import Reading
from gaitformer.data.sequence import Drop, clean_name
from gaitformer.errors import InputError

SPARE = "spare file"  # the kind of a drop that loses nothing: the walk's masks were read from another file

_FEW = 4
_MAY_HAVE_PAGES = ("gif", "tif", "tiff", "webp", "apng")


class Contents(NamedTuple):
    frames: list[str]  # files of one frame each
    walks: list[str]  # files that may each hold a whole walk


def sort_names(names: list[str], read: Callable[[str], bytes]) -> Contents:
    """Sort the names of a folder's images, arrays and videos. Where many share a suffix, one is looked at."""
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


def choose(where: str, groups: list[dict[str, Callable[[], Reading]]]) -> Reading:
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
        shown = ", ".join(map(clean_name, best[:5])) + ", ..." * (len(best) > 5)
        raise InputError(f"{where}: {shown} each hold silhouettes; keep one of them for each walk")
    drops = [
        Drop("file", errors[name].reason, clean_name(name))
        if isinstance(errors.get(name), DamagedFile)
        else Drop(SPARE, "the silhouettes beside it are read instead", clean_name(name))
        for group in groups
        for name in group
        if name != best[0]
    ]
    return readings[best[0]]._replace(drops=readings[best[0]].drops + drops)
