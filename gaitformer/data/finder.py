"""Turns what a user gives to any command into labelled walks: folders, archives, files, stores and arrays.

Several paths are labelled as parts of one tree, such as people/ann and people/bo, unless a subject level says
how deep the people lie in each. A walk is read only when it is asked for, so a bad one spoils no other.
"""

import os
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from itertools import count, groupby
from pathlib import Path
from typing import Any, NamedTuple

from gaitformer.data.description import Dataset, dataset_named, recognise
from gaitformer.data.folders import Archives
from gaitformer.data.footage import Videos
from gaitformer.data.labels import Naming, Tree, UnclearSubjects, ask_for_level, label_tree
from gaitformer.data.scan import Found, describe_drops, find_copies, scan, told_apart, without_links
from gaitformer.data.store import Store, is_store
from gaitformer.errors import InputError
from gaitformer.masks.axes import check_axes
from gaitformer.masks.files import is_video
from gaitformer.masks.reading import Method, Reading, read_array, usable
from gaitformer.masks.sequence import Drop, Filmed, Label, Parts, Sequence, clean_name, is_person, subject_id
from gaitformer.runtime.console import some


class Item(NamedTuple):
    """One labelled walk."""

    label: Label
    read: Callable[[], Reading]  # gives at least one frame, or raises InputError or OSError
    identity: Hashable  # equal for a walk that was given twice
    dataset: str = "auto"
    origin: str = ""  # the absolute path of the tree or store within which a subject's name is unique
    found: Found | None = None  # None for a store's walk, or one in memory
    is_unnamed: bool = (
        False  # its subject is only its own name or its video's, and nobody said that it is one
    )

    @property
    def filmed(self) -> Filmed | None:
        return self.found.filmed if self.found else None


class _Walk(NamedTuple):
    found: Found
    shown: str  # as the user would type it; in a whole data set, its path within that
    place: Path  # absolute, and without a file's suffix


class _Given(NamedTuple):
    """One path that the user gave, with the walks in it."""

    path: Path  # absolute
    where: str  # as it was typed
    walks: list[_Walk]

    @property
    def is_one_walk(self) -> bool:
        return len(self.walks) == 1 and self.walks[0].place == self.path


class Finder(Archives):
    """Collects walks in `items`. Read them inside its `with` block, which keeps archives open.

    Args:
        needs_subjects: False for probes, which get no labels.
        whole: The one path is a data set to train or test on. Labels and drops then have paths within it.
        scratch: The folder for copies of a tar's members.
    """

    def __init__(
        self,
        naming: Naming,
        method: Method,
        videos: Videos,
        needs_subjects: bool = True,
        whole: bool = False,
        scratch: Path | None = None,
    ) -> None:
        super().__init__(scratch)
        check_axes(method.axes)
        self.naming, self.method, self.videos = naming, method, videos
        self.needs_subjects, self.whole, self._positions = needs_subjects, whole, count()
        self.items: list[Item] = []
        self.dataset, self.example = dataset_named(naming.dataset), "no file"  # of the latest path
        self.drops: list[Drop] = []
        self.notes: list[str] = []
        self._errors: list[str] = []

    @property
    def skipped(self) -> list[str]:
        """What could not be used, each with its cause."""
        return self._errors + [f"{drop.shown}: {drop.reason}" for drop in self.drops if not drop.is_spare]

    @property
    def remarks(self) -> list[str]:
        """The notes, and what was passed over without losing a walk."""
        return self.notes + describe_drops([drop for drop in self.drops if drop.is_spare])

    def add(self, given: list[Any]) -> None:
        """Add paths, results of `read_sequence`, or masks in memory. The paths are labelled together."""
        for are_paths, group in groupby(given, is_path):
            numbered = [(next(self._positions), x) for x in group]
            if are_paths:
                self._add_paths([Path(path) for _, path in numbered])
            else:
                self.items += [self._from_memory(walk, f"sequence {position}") for position, walk in numbered]

    def _from_memory(self, walk: Any, name: str) -> Item:
        if isinstance(walk, Sequence):
            return Item(walk.label, lambda: usable(name, Reading(walk.frames, walk.frame_numbers, [])), name)
        return Item(Label("", "", "", name), partial(read_array, walk, name, self.method), name)

    def _add_paths(self, paths: list[Path]) -> None:
        sources: list[Store | _Given] = []
        for path in paths:
            try:
                sources.append(Store(path) if is_store(path) else self._search(path))
            except (InputError, OSError) as error:
                if self.whole:
                    raise
                self._errors.append(str(error))
        trees = [source for source in sources if isinstance(source, _Given) and source.walks]
        items = self._label(trees) if trees else {}
        for source in sources:
            if isinstance(source, _Given):
                self.items += [items[walk.shown] for walk in source.walks if walk.shown in items]
            else:
                self.notes += source.settle_subjects(self.naming.subject_level) if self.needs_subjects else []
                self.items += _from_store(source)

    def _search(self, path: Path) -> _Given:
        result, place = scan(path, self, self.naming.subject_level), absolute(path)
        self.videos.find_walks(result)
        found, self.example = result.sequences, result.example()
        if not (self.whole or found or not all(drop.is_spare for drop in result.drops)):
            raise InputError(f"{path} holds no walk; found {self.example}")
        self.notes += result.notes
        self.drops += [x if self.whole else x._replace(path=_as_text(path / x.path)) for x in result.drops]

        # A walk's file stands for its folder if it has the folder's name, or if a data set has a walk there.
        only_file = found[0].file if len(found) == 1 else ""
        if only_file == path.name != "" and not found[0].parts:
            is_folder = place.stem == place.parent.name or self._recognise([place.parent]).layout
            place = place.parent if is_folder else place.with_suffix("")
            return _Given(place, str(path), [_Walk(found[0], _as_text(path), place)])
        if path.is_file() and is_video(path.name):  # footage, which stands for a folder of its walks
            place = place.with_suffix("")
        base = Path() if self.whole else path
        walks = [_Walk(x, _as_text(base / x.folder / x.file), place.joinpath(*x.parts)) for x in found]
        if only_file and found[0].parts == (place.name,):
            walks = [walks[0]._replace(place=place)]
        return _Given(place, str(path), walks)

    def _recognise(self, places: list[Path]) -> Dataset:
        return recognise(list(map(_as_text, places)), self.naming.prefer).dataset

    def _label(self, paths: list[_Given]) -> dict[str, Item]:
        """Label the walks of these paths, and return them by their shown paths."""
        every = _walks_of(paths)
        if not self.needs_subjects:
            self.dataset = self._recognise([walk.place for walk in every])
            return {walk.shown: self._item(walk, Label("", "", ""), "") for walk in every}

        indices, links = without_links([walk.found for walk in every], [walk.shown for walk in every])
        kept, places = {every[index].shown for index in indices}, {every[index].place for index in indices}
        spelt_twice = {walk.shown for walk in every if walk.place in places}
        self.drops += [drop for drop in links if drop.path not in spelt_twice]
        paths = [path._replace(walks=[x for x in path.walks if x.shown in kept]) for path in paths]
        items: dict[str, Item] = {}
        for group in self._trees([path for path in paths if path.walks]):
            items = self._label_tree(group) | items
        if self.whole and not self.dataset.published:  # a copy would match itself, or leak into the test
            names = [name for name, item in items.items() if item.label.subject]
            for copy, first in find_copies([x for name in names if (x := items[name].found)]).items():
                self.drops.append(
                    Drop("spare sequence", "an identical copy", f"{names[copy]} = {names[first]}")
                )
                del items[names[copy]]
        return items

    def _trees(self, paths: list[_Given]) -> list[list[_Given]]:
        """Group the paths that are labelled as one tree. Each copy of a known data set is one."""
        if len(paths) == 1 or self.naming.subject_level is not None:
            return [[path] for path in paths]
        dataset, copies = self._recognise([x.place for x in _walks_of(paths)]), dict[str, list[_Given]]()
        for path in paths:
            root = _root_of(dataset, path.walks) if dataset.layout else ""
            copies.setdefault(root, []).append(path)
        return list(copies.values())

    def _label_tree(self, paths: list[_Given]) -> dict[str, Item]:
        root = Path(os.path.commonpath([x.path.parent if x.is_one_walk else x.path for x in paths]))
        walks, naming = _walks_of(paths), self.naming
        are_loose = all(x.is_one_walk and x.path.parent == root for x in paths) and not self.whole
        if (
            are_loose
            and naming.subject_level is None
            and not self._recognise([x.place for x in walks]).layout
        ):
            naming = replace(naming, subject_level=1)  # walk1.npy and walk2.npy may be two people's
        within = told_apart([_below(root, walk) for walk in walks], [walk.found for walk in walks])
        filmed = {parts for parts, walk in zip(within, walks, strict=True) if walk.found.filmed}
        where = paths[0].where if len(paths) == 1 else some([x.where for x in paths])
        tree = Tree(where, tuple(map(clean_name, root.parts)), within, filmed)
        try:
            self.dataset, labels, level, note = label_tree(tree, naming, self.whole)
        except UnclearSubjects:
            if len(paths) == 1:
                raise
            in_each = [_below(path.path.parent, walk) for path in paths for walk in path.walks]
            raise UnclearSubjects(ask_for_level(where, in_each, 0)) from None
        self.notes += [note] if note else []

        origin = _as_text(root.parent if level == 0 else root)
        if self.dataset.layout and not self.whole:
            origin = _root_of(self.dataset, walks) or "/"
        items = {}
        for walk, parts, label in zip(walks, within, labels, strict=True):
            if label is None:
                self.drops.append(Drop("sequence", f"not in the layout of {self.dataset.title}", walk.shown))
            else:
                is_unnamed = self.naming.subject_level is None and level == len(tree.recording(parts))
                items[walk.shown] = self._item(walk, label, origin)._replace(is_unnamed=is_unnamed)
        return items

    def _item(self, walk: _Walk, label: Label, origin: str) -> Item:
        found, dataset = walk.found, self.dataset

        def read() -> Reading:
            return usable(walk.shown, found.read(found.files(), dataset, self.method))

        label = label if self.whole else label._replace(path=walk.shown)
        return Item(label, read, found.identity, dataset.name, origin, found)


def _from_store(store: Store) -> list[Item]:
    def read(index: int) -> Reading:
        return Reading(*store.frames_of(index), [])

    origin = clean_name(str(Path(store.where).resolve()))
    shown = (label._replace(path=clean_name(f"{store.where}/{label.path}")) for label in store.labels)
    return [Item(x, partial(read, n), (origin, n), store.dataset.name, origin) for n, x in enumerate(shown)]


def _walks_of(paths: list[_Given]) -> list[_Walk]:
    """Return the walks of all the paths, each once."""
    return list({walk.shown: walk for path in paths for walk in path.walks}.values())


def _root_of(dataset: Dataset, walks: list[_Walk]) -> str:
    """Return the folder that holds this copy of a data set, going by the first walk that fits its layout."""
    roots = (dataset.root_of(_as_text(walk.place)) for walk in walks)
    return next((root for root in roots if root is not None), "")


def _below(root: Path, walk: _Walk) -> Parts:
    return tuple(map(clean_name, walk.place.parts[len(root.parts) :]))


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
