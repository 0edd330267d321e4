"""Walks that a tree holds twice. They would match themselves, or be both trained and tested on."""

import hashlib
from collections.abc import Callable, Hashable
from contextlib import suppress

from gaitformer.console import some
from gaitformer.data.files import MAX_FILE_BYTES, File
from gaitformer.data.scan import Found
from gaitformer.errors import InputError

_GLANCE = 251  # so many bytes apart, a few of them tell nearly all files of one size apart


def links(walks: list[Found]) -> dict[int, int]:
    """For each walk that is only another name of some files, the index of the walk to keep."""
    kept: dict[Hashable, int] = {}
    order = sorted(range(len(walks)), key=lambda index: walks[index].links)
    return {x: first for x in order if (first := kept.setdefault(walks[x].identity, x)) != x}


def describe_copies(walks: list[Found], names: list[str]) -> list[str]:
    """A line, if some walks' files are equal byte for byte. Most are told apart without being read."""

    def middle(index: int) -> Hashable:
        files = walks[index].files()
        return _digest(files[len(files) // 2 :][:1], index, _GLANCE)

    groups = _split([list(range(len(walks)))], lambda index: walks[index].outline)
    groups = _split(groups, middle)
    groups = _split(groups, lambda index: _digest(walks[index].files(), index))
    if not groups:
        return []
    count, examples = (
        sum(len(group) - 1 for group in groups),
        [f"{names[a]} = {names[b]}" for a, b, *_ in groups],
    )
    return [f"  Identical copies flatter a score, and {count:,} of the walks are copies: {some(examples)}"]


def _split(groups: list[list[int]], key: Callable[[int], Hashable]) -> list[list[int]]:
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
