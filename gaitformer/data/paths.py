"""Paths that a user names together: they are parts of one tree of people, or trees of their own."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gaitformer.console import some
from gaitformer.data.labels import (
    Labelling,
    Naming,
    Tree,
    UnclearSubjects,
    could_be_people,
    is_person,
    label_tree,
)
from gaitformer.data.layouts import dataset_root, recognise
from gaitformer.data.scan import Found, told_apart
from gaitformer.data.sequence import Label, clean_name, subject_id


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
