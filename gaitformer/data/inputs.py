"""Turns what a user gives to `embed` and `identify` into labelled walks: paths of any kind, and arrays.

Paths are searched by `scan` and labelled by `label_tree`, as for training. This module adds what is needed
when there are several: they may be parts of one tree of people (people/ann people/bo), or separate trees
(north south). A walk is read only when it is asked for, so a bad one spoils no other.
"""

import os
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count, groupby
from pathlib import Path
from typing import Any, NamedTuple

from gaitformer.console import some
from gaitformer.data.description import Dataset, recognise
from gaitformer.data.folders import Archives
from gaitformer.data.labels import Labelling, Naming, Tree, UnclearSubjects, could_be_people, label_tree
from gaitformer.data.reading import Method, Reading, read_array, usable
from gaitformer.data.scan import Filmed, FindWalks, Found, describe_copies, scan, told_apart, without_links
from gaitformer.data.sequence import Label, Sequence, clean_name, is_person, subject_id
from gaitformer.data.source import describe_drops
from gaitformer.data.store import Store, is_store
from gaitformer.data.walk_files import is_video
from gaitformer.errors import InputError


class Item(NamedTuple):
    """One walk to embed."""

    label: Label  # its path is as the user would type it
    read: Callable[[], Reading]  # gives at least one frame, or raises InputError or OSError
    identity: Hashable  # equal for a walk that was given twice
    dataset: str = "auto"
    origin: str = ""  # the absolute path of the tree or store within which a subject's name is unique
    filmed: Filmed | None = None


class _Walk(NamedTuple):
    found: Found
    shown: Path  # its folder of frames, or its file, as the user would type it
    place: Path  # absolute, and without a file's suffix


class _Given(NamedTuple):
    """One path that the user gave, with the walks in it."""

    path: Path  # absolute
    where: str  # as it was typed
    walks: list[_Walk]

    @property
    def is_one_walk(self) -> bool:
        return len(self.walks) == 1 and self.walks[0].place == self.path


@dataclass
class Inputs:
    """Collects the walks to embed. Call `add` for each group of inputs that is labelled together."""

    archives: Archives
    naming: Naming
    find_walks: FindWalks
    needs_subjects: bool = True  # False for probes and for bare embeddings
    is_gallery: bool = False  # in doubt, take each of several paths for a folder of people
    method: Method = field(default_factory=Method)
    items: list[Item] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # what could not be used, each with its cause
    notes: list[str] = field(default_factory=list)  # what was passed over without losing a walk
    _positions: "count[int]" = field(default_factory=count)

    def add(self, given: list[Any]) -> None:
        """Add paths, results of `read_sequence`, and masks [T, height, width], in the order given."""
        for are_paths, group in groupby(given, is_path):
            numbered = [(next(self._positions), x) for x in group]
            if are_paths:
                self._add_paths([Path(path) for _, path in numbered])
            else:
                self.items += [_from_memory(walk, f"sequence {position}") for position, walk in numbered]

    def _add_paths(self, paths: list[Path]) -> None:
        sources: list[Store | _Given] = []
        for path in paths:
            try:
                sources.append(Store(path) if is_store(path) else self._search(path))
            except (InputError, OSError) as error:
                self.skipped.append(str(error))
        trees = [source for source in sources if isinstance(source, _Given) and source.walks]
        items = self._label(trees) if trees else {}
        for source in sources:
            if isinstance(source, _Given):
                self.items += [items[walk.shown] for walk in source.walks if walk.shown in items]
            else:
                self.notes += source.settle_subjects(self.naming.subject_level) if self.needs_subjects else []
                self.items += _from_store(source)

    def _search(self, path: Path) -> _Given:
        result, place = scan(path, self.archives, self.naming.subject_level), absolute(path)
        self.find_walks(result)
        self.notes += result.notes
        drops = [drop._replace(path=clean_name(str(path / drop.path))) for drop in result.drops]
        lost, found = [drop for drop in drops if not drop.is_spare], result.sequences
        if not (found or lost):
            raise InputError(f"{path} holds no walk; found {result.example()}")
        self.skipped += [f"{drop.shown}: {drop.reason}" for drop in lost]
        self.notes += describe_drops([drop for drop in drops if drop.is_spare])

        # A walk's file stands for its folder if it has the folder's name, or if a data set has a walk there.
        only_file = found[0].file if len(found) == 1 else ""
        if only_file == path.name != "" and not found[0].parts:
            is_folder = place.stem == place.parent.name or self._recognise([place.parent]).layout
            place = place.parent if is_folder else place.with_suffix("")
            return _Given(place, str(path), [_Walk(found[0], path, place)])
        if path.is_file() and is_video(path.name):  # footage, which stands for a folder of its walks
            place = place.with_suffix("")
        walks = [_Walk(x, path / x.folder / x.file, place.joinpath(*x.parts)) for x in found]
        if only_file and found[0].parts == (place.name,):
            walks = [walks[0]._replace(place=place)]
        return _Given(place, str(path), walks)

    def _recognise(self, places: list[Path]) -> Dataset:
        return recognise(list(map(_as_text, places)), self.naming.prefer).dataset

    def _label(self, trees: list[_Given]) -> dict[Path, Item]:
        """Label the walks of these paths, and return them by their shown paths."""
        every = _walks_of(trees)
        if not self.needs_subjects:
            dataset = self._recognise([walk.place for walk in every])
            return {walk.shown: self._item(walk, Label("", "", ""), dataset, "") for walk in every}

        indices, links = without_links([walk.found for walk in every], [_as_text(x.shown) for x in every])
        kept, places = {every[index].shown for index in indices}, {every[index].place for index in indices}
        aliases = {
            _as_text(walk.shown) for walk in every if walk.place in places
        }  # the same path, spelt twice
        self.notes += describe_drops([drop for drop in links if drop.path not in aliases])
        trees = [tree._replace(walks=[x for x in tree.walks if x.shown in kept]) for tree in trees]
        items: dict[Path, Item] = {}
        own: list[_Walk] = []
        for origin, walks, (dataset, labels, *_) in self._as_trees([tree for tree in trees if tree.walks]):
            for walk, label in zip(walks, labels, strict=True):
                if label is None:
                    self.skipped.append(f"{walk.shown}: it lies above the subjects' level")
                elif walk.shown not in items:
                    items[walk.shown] = self._item(walk, label, dataset, origin)
                    own += [] if dataset.published else [walk]
        self.notes += describe_copies([walk.found for walk in own], [_as_text(walk.shown) for walk in own])
        return items

    def _item(self, walk: _Walk, label: Label, dataset: Dataset, origin: str) -> Item:
        found, path = walk.found, clean_name(str(walk.shown))

        def read() -> Reading:
            return usable(_as_text(walk.shown), found.read(found.files(), dataset, self.method))

        return Item(label._replace(path=path), read, found.identity, dataset.name, origin, found.filmed)

    def _as_trees(self, paths: list[_Given]) -> list[tuple[str, list[_Walk], Labelling]]:
        """Label several paths as parts of one tree or, with a subject level, each as a tree of its own."""
        if len(paths) > 1 and self.naming.subject_level is None:
            if (dataset := self._recognise([walk.place for walk in _walks_of(paths)])).layout:
                copies: dict[str, list[_Given]] = {}
                for path in paths:
                    copies.setdefault(dataset.root_of(_as_text(path.walks[0].place)), []).append(path)
                return list(map(self._as_one_tree, copies.values()))
            with suppress(UnclearSubjects):
                if not _may_be_several_trees(paths):
                    return [self._as_one_tree(paths)]
            if not self.is_gallery:
                raise UnclearSubjects(
                    f"it is ambiguous who the people in {some([x.where for x in paths])} are: give "
                    "--subject-level 0 if each of these is one person, or 1 if each is a folder of people"
                )
        return [self._as_one_tree([path]) for path in paths]

    def _as_one_tree(self, paths: list[_Given]) -> tuple[str, list[_Walk], Labelling]:
        """Return the origin (see `Item`), the walks and their labels."""
        root, walks, naming = _root_of(paths), _walks_of(paths), self.naming
        are_single = naming.subject_level is None and all(
            x.is_one_walk and x.path.parent == root for x in paths
        )
        if are_single and not self._recognise([walk.place for walk in walks]).layout:
            naming = Naming(
                subject_level=1
            )  # walk1.npy and walk2.npy may be anyone's, so they keep their names
        within = [tuple(map(clean_name, walk.place.parts[len(root.parts) :])) for walk in walks]
        where = paths[0].where if len(paths) == 1 else str(root)
        tree = Tree(where, tuple(map(clean_name, root.parts)), told_apart(within, [x.found for x in walks]))
        labelling = label_tree(tree, naming, whole=False)
        if labelling.dataset.layout:
            return labelling.dataset.root_of(_as_text(walks[0].place)) or "/", walks, labelling
        return _as_text(root.parent if labelling.level == 0 else root), walks, labelling


def _from_memory(walk: Any, name: str) -> Item:
    if isinstance(walk, Sequence):
        return Item(walk.label, lambda: usable(name, Reading(walk.frames, walk.frame_numbers, [])), name)
    return Item(Label("", "", "", name), partial(read_array, walk, name), name)


def _from_store(store: Store) -> list[Item]:
    def read(index: int) -> Reading:
        return Reading(*store.frames_of(index), [])

    origin = clean_name(str(Path(store.where).resolve()))
    shown = (label._replace(path=clean_name(f"{store.where}/{label.path}")) for label in store.labels)
    return [Item(x, partial(read, n), (origin, n), store.dataset.name, origin) for n, x in enumerate(shown)]


def _walks_of(paths: list[_Given]) -> list[_Walk]:
    """The walks of all the paths, each listed once."""
    return list({walk.shown: walk for path in paths for walk in path.walks}.values())


def _root_of(paths: list[_Given]) -> Path:
    return Path(os.path.commonpath([x.path.parent if x.is_one_walk else x.path for x in paths]))


def _may_be_several_trees(paths: list[_Given]) -> bool:
    """Whether the paths look like folders of people (north south), or people in such (north/ann south/bo)."""
    root = _root_of(paths)
    folders = [x for x in paths if x.path != root and not (x.is_one_walk or is_video(x.where))]
    if not any(is_person(x.path.name) for x in folders):
        return False
    within = [walk.place.parts[len(x.path.parts) :] for x in folders for walk in x.walks]
    entries = {parts[0] for parts in within if parts}
    if min(map(len, within)) > 1 and len(entries) >= len(folders) > 1 and could_be_people(entries):
        return True
    named = {x.path.parts[len(root.parts) :] for x in folders if could_be_people([x.path.name])}
    tops = [parts[0] for parts in named if len(parts) > 1]
    return len(set(tops)) < len(tops)


def keep_apart(labels: list[Label], origins: list[str]) -> list[Label]:
    """Prefix a name that occurs in several origins, so that north/ann and south/ann stay two people."""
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


def is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (unlike resolve, it leaves a link its own name)


def _as_text(path: Path) -> str:
    return clean_name(path.as_posix())
