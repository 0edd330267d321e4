"""Whatever a user names for embedding: single walks, folders of them, archives and stores, or arrays.

A walk is read when it is asked for, and one that cannot be read spoils no other.
"""

import os
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gaitformer.console import some
from gaitformer.data.archives import Archives
from gaitformer.data.description import dataset_root, recognise
from gaitformer.data.labels import (
    Labelling,
    Naming,
    Tree,
    UnclearSubjects,
    could_be_people,
    is_person,
    label_tree,
)
from gaitformer.data.reading import Reading, read_array, read_files, usable
from gaitformer.data.scan import Found, describe_copies, links, scan, told_apart
from gaitformer.data.sequence import Drop, Label, Sequence, clean_name, subject_id
from gaitformer.data.source import describe_drops, method_for
from gaitformer.data.store import Store, is_store
from gaitformer.errors import InputError


class Walk(NamedTuple):
    found: Found
    shown: Path  # its folder of frames, or its file, as the user would type it
    place: Path  # absolute, and without a file's suffix


class Given(NamedTuple):
    path: Path  # absolute
    where: str
    walks: list[Walk]

    @property
    def is_one_walk(self) -> bool:
        return len(self.walks) == 1 and self.walks[0].place == self.path


class Labelled(NamedTuple):
    origin: str  # the absolute path of the folder within which each name is one person
    walks: list[Walk]
    labelling: Labelling


def given(path: Path, found: list[Found]) -> Given:
    """A file stands for its folder if it has that folder's name, or if a public dataset has a walk there."""
    place = absolute(path)
    if len(found) == 1 and found[0].file and not found[0].parts and path.name == found[0].file:
        whole = place.stem == place.parent.name or recognise([as_text(place.parent)]).dataset != "custom"
        place = place.parent if whole else place.with_suffix("")
        return Given(place, str(path), [Walk(found[0], path, place)])
    walks = [Walk(x, path / x.folder / x.file, place.joinpath(*x.parts)) for x in found]
    if len(found) == 1 and found[0].file and found[0].parts == (place.name,):
        walks = [walks[0]._replace(place=place)]
    return Given(place, str(path), walks)


def label_paths(paths: list[Given], subject_level: int | None, gallery: bool) -> list[Labelled]:
    """With a level, each path is a tree. So is each of a `gallery` that is not clearly one tree's parts."""
    if len(paths) > 1 and subject_level is None:
        if (dataset := dataset_of(walks_of(paths))) != "custom":
            copies: dict[str, list[Given]] = {}
            for path in paths:
                copies.setdefault(dataset_root(dataset, as_text(path.walks[0].place)), []).append(path)
            return [_as_one_tree(parts, None) for parts in copies.values()]
        with suppress(UnclearSubjects):
            if not _may_be_several_trees(paths):
                return [_as_one_tree(paths, None)]
        if not gallery:
            raise UnclearSubjects(
                f"it is ambiguous who the people in {some([x.where for x in paths])} are: give "
                "--subject-level 0 if each of these is one person, or 1 if each is a folder of people"
            )
    return [_as_one_tree([path], subject_level) for path in paths]


def walks_of(paths: list[Given]) -> list[Walk]:
    """Each once."""
    return list({walk.shown: walk for path in paths for walk in path.walks}.values())


def dataset_of(walks: list[Walk]) -> str:
    return recognise([as_text(walk.place) for walk in walks]).dataset


def as_text(path: Path) -> str:
    return clean_name(path.as_posix())


def absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (unlike resolve, it leaves a link its own name)


def keep_apart(labels: list[Label], origins: list[str]) -> list[Label]:
    """A name that several origins have is another person in each, and gets that origin's name in front."""
    places: dict[str, set[str]] = {}
    for label, origin in zip(labels, origins, strict=True):
        if origin and is_person(label.subject):
            places.setdefault(subject_id(label.subject), set()).add(origin)
    if not (shared := {name for name, own in places.items() if len(own) > 1}):
        return labels
    common = os.path.commonpath([Path(origin).parent for origin in set(origins) - {""}])
    prefixes = {x: Path(x).relative_to(common).as_posix() for x in set(origins) - {""}}
    return [
        label._replace(subject=f"{prefixes[origin]}/{label.subject}")
        if origin and subject_id(label.subject) in shared
        else label
        for label, origin in zip(labels, origins, strict=True)
    ]


def _may_be_several_trees(paths: list[Given]) -> bool:
    """Whether they look like folders of people (north, south), or like people from such (north/ann, ...)."""
    root = _root_of(paths)
    folders = [x for x in paths if x.path != root and not x.is_one_walk]
    if not any(is_person(x.path.name) for x in folders):
        return False
    within = [walk.place.parts[len(x.path.parts) :] for x in folders for walk in x.walks]
    entries = {parts[0] for parts in within if parts}
    if min(map(len, within)) > 1 and len(entries) >= len(folders) > 1 and could_be_people(entries):
        return True
    named = {x.path.parts[len(root.parts) :] for x in folders if could_be_people([x.path.name])}
    tops = [parts[0] for parts in named if len(parts) > 1]
    return len(set(tops)) < len(tops)


def _root_of(paths: list[Given]) -> Path:
    return Path(os.path.commonpath([x.path.parent if x.is_one_walk else x.path for x in paths]))


def _as_one_tree(paths: list[Given], level: int | None) -> Labelled:
    root, walks = _root_of(paths), walks_of(paths)
    are_single_walks = all(x.is_one_walk and x.path.parent == root for x in paths)
    if level is None and are_single_walks and dataset_of(walks) == "custom":
        level = 1  # walk1.npy and walk2.npy may be anyone's, so they keep their own names
    within = [tuple(map(clean_name, walk.place.parts[len(root.parts) :])) for walk in walks]
    where = paths[0].where if len(paths) == 1 else str(root)
    tree = Tree(where, tuple(map(clean_name, root.parts)), told_apart(within, [x.found for x in walks]))
    labelling = label_tree(tree, Naming(subject_level=level), whole=False)
    if labelling.dataset != "custom":
        return Labelled(dataset_root(labelling.dataset, as_text(walks[0].place)) or "/", walks, labelling)
    return Labelled(as_text(root.parent if labelling.level == 0 else root), walks, labelling)


class Item(NamedTuple):
    label: Label  # its path is as the user would type it
    read: Callable[[], Reading]  # it has frames, or raises InputError or OSError
    identity: Hashable  # equal for a sequence that is named twice
    dataset: str = "custom"
    origin: str = ""  # the absolute path of the tree or store within which its subject's name is unique


@dataclass
class Inputs:
    items: list[Item] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # each with its path and its cause
    notes: list[str] = field(default_factory=list)  # on what was passed over without any loss


class Purpose(NamedTuple):
    """How much the people's names matter."""

    named: bool = True  # False for probes and for bare embeddings, which need none
    subject_level: int | None = None
    gallery: bool = False  # in doubt, each of several paths is a folder of people


def from_memory(walk: Any, name: str) -> Item:
    """A `Sequence`, or masks [T, height, width], which are taken as a .npy file of them would be."""
    if isinstance(walk, Sequence):
        return Item(walk.label, lambda: usable(name, Reading(walk.frames, walk.frame_numbers, [])), name)
    return Item(Label("", "", "", name), partial(read_array, walk, name), name)


def gather(
    paths: Iterable[Path], archives: Archives, progress: Callable[[int], None], purpose: Purpose
) -> Inputs:
    """In the order given."""
    inputs, done = Inputs(), [0]
    sources: list[Store | Given] = []
    for path in paths:
        try:
            if is_store(path):
                sources.append(Store(path))
            else:
                tree = _find(path, archives, inputs, lambda found: progress(done[-1] + found), purpose)
                sources.append(tree)
                done.append(done[-1] + len(tree.walks))
        except (InputError, OSError) as error:
            inputs.skipped.append(str(error))

    trees = [source for source in sources if isinstance(source, Given) and source.walks]
    items = _label(trees, purpose, inputs) if trees else {}
    for source in sources:
        if isinstance(source, Given):
            inputs.items += [items[walk.shown] for walk in source.walks if walk.shown in items]
        else:
            inputs.notes += source.settle_subjects(purpose.subject_level) if purpose.named else []
            inputs.items += _stored(source)
    return inputs


def _stored(store: Store) -> list[Item]:
    origin = clean_name(str(Path(store.where).resolve()))

    def read(index: int) -> Reading:
        (sequence,) = store.read([index])
        return Reading(sequence.frames, sequence.frame_numbers, [])

    shown = (label._replace(path=clean_name(f"{store.where}/{label.path}")) for label in store.labels)
    return [Item(x, partial(read, n), (origin, n), store.name, origin) for n, x in enumerate(shown)]


def _find(
    path: Path, archives: Archives, inputs: Inputs, progress: Callable[[int], None], purpose: Purpose
) -> Given:
    result = scan(path, archives, progress, purpose.subject_level)
    drops = [drop._replace(path=clean_name(str(path / drop.path))) for drop in result.drops]
    lost = [drop for drop in drops if not drop.is_spare]
    if not (result.sequences or lost):
        raise InputError(f"{path} holds no walk; found {result.example()}")
    inputs.skipped += [f"{drop.shown}: {drop.reason}" for drop in lost]
    inputs.notes += describe_drops([drop for drop in drops if drop.is_spare])
    return given(path, result.sequences)


def _label(trees: list[Given], purpose: Purpose, inputs: Inputs) -> dict[Path, Item]:
    """The items by their shown paths."""
    every = walks_of(trees)
    if not purpose.named:
        dataset = dataset_of(every)
        return {walk.shown: _item(walk, Label("", "", ""), dataset, "") for walk in every}

    twins = links([walk.found for walk in every])
    kept = {walk.shown for index, walk in enumerate(every) if index not in twins}
    inputs.notes += describe_drops(
        [
            Drop("spare sequence", f"a link to {as_text(every[first].shown)}", as_text(every[index].shown))
            for index, first in twins.items()
            if every[index].place != every[first].place
        ]
    )
    trees = [tree._replace(walks=[x for x in tree.walks if x.shown in kept]) for tree in trees]
    trees = [tree for tree in trees if tree.walks]
    items: dict[Path, Item] = {}
    for root, walks, labelling in label_paths(trees, purpose.subject_level, purpose.gallery):
        for walk, label in zip(walks, labelling.labels, strict=True):
            if label is None:
                inputs.skipped.append(f"{walk.shown}: it lies above the subjects' level")
            else:
                items.setdefault(walk.shown, _item(walk, label, labelling.dataset, root))
    own = [walk for walk in every if walk.shown in items and items[walk.shown].dataset == "custom"]
    inputs.notes += describe_copies([walk.found for walk in own], [as_text(walk.shown) for walk in own])
    return items


def _item(walk: Walk, label: Label, dataset: str, origin: str) -> Item:
    found = walk.found

    def read() -> Reading:
        return usable(as_text(walk.shown), read_files(found.where, found.files(), method_for(dataset, found)))

    return Item(label._replace(path=clean_name(str(walk.shown))), read, found.identity, dataset, origin)
