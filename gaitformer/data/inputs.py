"""Whatever a user names for embedding: single walks, folders of them, archives and stores, or arrays.

Nothing is read until it is asked for, and a sequence that cannot be read spoils no other.
"""

import os
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gaitformer.data.archives import Archives
from gaitformer.data.files import archive_stem, is_array, is_image, on_disk
from gaitformer.data.layouts import is_never_aligned, label_anywhere
from gaitformer.data.reading import Method, Reading, read_array, read_files, usable
from gaitformer.data.scan import READ_INSTEAD, Found, scan
from gaitformer.data.sequence import Label, Sequence, clean_name
from gaitformer.data.store import Store, is_store
from gaitformer.errors import InputError


class Item(NamedTuple):
    label: Label  # its path is as the user would type it
    read: Callable[[], Reading]  # it has frames, or raises InputError or OSError
    identity: Hashable  # equal for a sequence that is named twice


@dataclass
class Inputs:
    items: list[Item] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # each with its path and its cause


def from_memory(walk: Any, name: str) -> Item:
    """A `Sequence`, or masks [T, height, width], which are taken as a .npy file of them would be."""
    if isinstance(walk, Sequence):
        return Item(walk.label, lambda: usable(name, Reading(walk.frames, walk.frame_numbers, [])), name)
    return Item(Label("", "", "", name), partial(read_array, walk, name), name)


def gather(paths: Iterable[Path], archives: Archives, progress: Callable[[int], None]) -> Inputs:
    """In the order given. A store has its own labels; for the rest, see `label_anywhere`."""
    inputs, given = Inputs(), []
    items, loose = inputs.items, dict[int, tuple[Path, Found]]()
    for path in paths:
        try:
            if is_store(path):
                items.extend(_stored(path))
                continue
            for shown, found in _find(path, archives, inputs, lambda count: progress(len(items) + count)):
                loose[len(items)] = _without_file(_absolute(shown), found), found
                label = Label("", "", "", clean_name(str(shown)))
                items.append(Item(label, partial(_read, found, False), _absolute(shown)))
            given.append(_absolute(path))
        except (InputError, OSError) as error:
            inputs.skipped.append(str(error))

    dataset, labels = label_anywhere([place for place, _ in loose.values()], given)
    for (index, (_, found)), label in zip(loose.items(), labels, strict=True):
        named, _, identity = items[index]
        read = partial(_read, found, is_never_aligned(dataset, found))
        items[index] = Item(label._replace(path=named.path), read, identity)
    return inputs


def _stored(path: Path) -> list[Item]:
    store, place = Store(path), _absolute(path)

    def read(index: int) -> Reading:
        (sequence,) = store.read([index])
        return Reading(sequence.frames, sequence.frame_numbers, [])

    return [
        Item(label._replace(path=clean_name(f"{path}/{label.path}")), partial(read, index), (place, index))
        for index, label in enumerate(store.labels)
    ]


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (unlike resolve, it leaves a link its own name)


def _find(
    path: Path, archives: Archives, inputs: Inputs, progress: Callable[[int], None]
) -> list[tuple[Path, Found]]:
    """Each sequence, with the path of its folder of frames or of its array."""
    if path.is_file() and is_array(path.name):
        return [(path, Found((), "", str(path.parent), 0, lambda: [on_disk(path)]))]
    if path.is_file() and archive_stem(path.name) is None:
        hint = (
            "give the folder of a walk's frames" if is_image(path.name) else "it is no .pkl, .npy or archive"
        )
        raise InputError(f"{path} is not a sequence: {hint}")
    result = scan(path, archives, progress, lenient=True)
    lost = [drop for drop in result.drops if not drop.reason.endswith(READ_INSTEAD)]
    inputs.skipped += [f"{path / drop.path}: {drop.reason}" for drop in lost]
    if not (result.sequences or lost):
        raise InputError(f"{path} holds no frames or arrays; found {result.example()}")
    return [(path / x.folder / ("" if x.images else x.files()[0].name), x) for x in result.sequences]


def _without_file(place: Path, found: Found) -> Path:
    """An array stands for its folder if it has that folder's name, or if a scan has found that it does."""
    if found.images:
        return place
    whole = place.stem == place.parent.name or (found.parts and found.path == found.folder)
    return place.parent if whole else place.with_suffix("")


def _read(found: Found, align: bool) -> Reading:
    files = found.files()
    name = found.where if found.images else f"{found.where}/{files[0].name}"
    return usable(name, read_files(found.where, files, Method(align)))
