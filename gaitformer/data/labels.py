"""Gives each walk in a folder tree its subject, condition and view. Every command uses these rules.

A registered data set is labelled by its description. Own data is read as person/walk. In a deeper tree, names
cannot show which folders are the people, so the user is asked for --subject-level.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

from gaitformer.data.description import Dataset, dataset_named, recognise
from gaitformer.errors import InputError
from gaitformer.masks.sequence import GALLERY, UNLABELLED, Label, Parts, subject_id
from gaitformer.runtime.console import some

# The two conventions by which a user can name folders
_WALK = re.compile(r"(walk|take)[ _-]?\d+", re.I)
_VIEW = re.compile(r"(cam(era)?|view|angle)[ _-]?\d+", re.I)

TWO_PEOPLE = "training and scoring take at least two people"


class UnclearSubjects(InputError):
    """The folders do not tell which of them are the people."""


@dataclass(frozen=True)
class Naming:
    """What the user has said about how to label a tree."""

    dataset: str = "auto"
    subject_level: int | None = None  # 1 for the tree's entries, 2 for theirs; 0 for the tree itself
    prefer: str = "auto"  # the data set to try first, which is the one that the run was trained on
    people: frozenset[str] = frozenset()  # the subjects that a partition file lists

    def __post_init__(self) -> None:
        dataset_named(self.dataset)  # a misspelt name fails here, before a long search
        if (self.subject_level or 0) < 0:
            raise InputError(f"subject_level must be at least 0, got {self.subject_level}")


class Tree(NamedTuple):
    """A folder with the path of each walk in it, split into folder names."""

    where: str  # for messages
    root: Parts  # its absolute path
    walks: list[Parts]
    filmed: Collection[Parts] = ()  # the walks that were found in a video

    def recording(self, walk: Parts) -> Parts:
        """Return the path of the walk's video, or else its own. A video's walks are no level of the tree."""
        return walk[:-1] if walk in self.filmed else walk


class Labelling(NamedTuple):
    dataset: Dataset
    labels: list[Label | None]  # None for a walk outside the layout; an unlabelled probe has no subject
    level: int | None = None  # of own data's subjects
    note: str = ""


def label_tree(tree: Tree, naming: Naming, whole: bool) -> Labelling:
    """Recognise the tree's data set, and label each of its walks.

    With `whole`, the tree must be a data set to train or test on. Without, any part of one will do.
    """
    paths, level = ["/".join(parts) for parts in tree.walks], naming.subject_level
    absolute = [PurePath(*tree.root, path).as_posix() for path in paths[: 200 if whole else None]]
    is_named = naming.dataset != "auto"
    found = recognise(paths if whole else absolute, naming.dataset if is_named else naming.prefer)
    dataset = dataset_named(naming.dataset) if is_named else found.dataset

    if dataset.layout:
        if found.dataset.layout and found.dataset is not dataset:
            raise InputError(
                f"{tree.where} is laid out as {found.dataset.name}, not as {dataset.name}; found {paths[0]}"
            )
        labels = dataset.labels(paths if whole else absolute)
        if level is None or _subjects_are_at(level, tree, labels):
            return Labelling(dataset, _distinct(tree.where, labels, dataset))
        if is_named:
            raise InputError(
                f"the subjects of {dataset.name} are not at --subject-level {level} in {tree.where}"
            )
        dataset = dataset_named()

    note = ""
    if whole and not is_named:
        if level is None and (around := recognise(absolute).dataset).layout:
            raise UnclearSubjects(
                f"{tree.where} is only a part of {around.title}, and {TWO_PEOPLE}: give the folder that "
                f"holds the subjects, as in {around.example}; found {paths[0]}"
            )
        if found.resembles:
            note = (
                f"It is laid out like {found.resembles.title}, which has no {found.misfit}. If it is that "
                f"data set, give the name {found.resembles.name} with --dataset or --split.dataset."
            )
    if level is None:
        level = _find_level(tree, naming.people, whole, note)
    return Labelling(dataset, _distinct(tree.where, _own_labels(tree, level), dataset), level, note)


def _folder_at(level: int, tree: Tree, parts: Parts) -> str | None:
    return (tree.root[-1], *parts)[level] if level <= len(parts) else None


def _subjects_are_at(level: int, tree: Tree, labels: list[Label | None]) -> bool:
    pairs = zip(tree.walks, labels, strict=True)
    return all(label.subject == _folder_at(level, tree, parts) for parts, label in pairs if label)


def _find_level(tree: Tree, listed: frozenset[str], whole: bool, note: str) -> int:
    """Return the depth of the people's folders, or raise UnclearSubjects."""
    walks = [x for x in map(tree.recording, tree.walks) if not (x and UNLABELLED.fullmatch(x[0]))]
    levels = _names_by_level(walks)
    first = 2 if levels and all(map(GALLERY.fullmatch, levels[0])) else 1
    shares = [len(listed & set(map(subject_id, names))) / len(names) for names in levels]
    for named in (
        [n for n, x in enumerate(shares, 1) if x > 0],
        [n for n, x in enumerate(shares, 1) if x == 1],
    ):
        if len(named) == 1:
            return named[0]
    are_walks = bool(tree.walks) and all(map(_WALK.fullmatch, levels[0] if levels else ()))
    if are_walks and len(levels) < 2 and walks:
        return 0
    if len(levels) > first + 1 or (are_walks and levels):
        every = walks if whole else [(tree.root[-1], *x) for x in walks]
        raise UnclearSubjects(f"{ask_for_level(tree.where, every, 1 if whole else 0)}. {note}".strip(". "))
    return first


def _names_by_level(walks: list[Parts]) -> list[list[str]]:
    depth = max(map(len, walks), default=0)
    return [sorted({parts[level] for parts in walks if len(parts) > level}) for level in range(depth)]


def ask_for_level(where: str, walks: list[Parts], first: int) -> str:
    """Return the question for a tree that is unclear. It lists the names at each level, from `first` on."""
    levels = enumerate(_names_by_level(walks), first)
    choices = "; ".join(f"--subject-level {level} if they are {some(names)}" for level, names in levels)
    return f"it is ambiguous who the people in {where} are: give {choices}"


def _own_labels(tree: Tree, level: int) -> list[Label | None]:
    """Label own data. A probe gets a subject only if the gallery has that person at the same depth."""

    def is_probe(parts: Parts) -> bool:
        return any(map(UNLABELLED.fullmatch, parts[:level] if level else tree.root[-1:]))

    def place(parts: Parts) -> tuple[str, int]:
        return subject_id(_folder_at(level, tree, parts) or ""), len(parts)

    enrolled = {place(parts) for parts in tree.walks if not is_probe(parts)}
    labels: list[Label | None] = []
    for parts in tree.walks:
        subject, path = _folder_at(level, tree, parts), "/".join(parts)
        if is_probe(parts) and place(parts) not in enrolled:
            labels.append(Label("", "", "", path))
        elif subject is None:
            labels.append(None)
        else:
            condition, view = _condition_and_view(parts[: max(0, level - 1)], parts[level:])
            labels.append(Label(subject, condition, view, path))
    return labels


def _condition_and_view(above: Parts, below: Parts) -> tuple[str, str]:
    """Split the folders `above` and `below` the subject's into the condition and the view.

    The view is a folder named like cam2. Otherwise it is the last of condition/view, as in OpenGait.
    """
    names = [*above, *below]
    views = [index for index, name in enumerate(names) if _VIEW.fullmatch(name)]
    if not views and len(below) > 1 and not _WALK.fullmatch(below[-1]):
        views = [-1]
    view = names.pop(views[-1]) if views and len(names) > 1 else ""
    return "-".join(names), view


def _distinct(where: str, labels: list[Label | None], dataset: Dataset) -> list[Label | None]:
    """Return the labels, after checking that no subject and no sequence occurs under two names."""
    subjects: dict[str, str] = {}
    sequences: dict[object, Label] = {}
    for label in filter(None, labels):
        if (twin := subjects.setdefault(subject_id(label.subject), label.subject)) != label.subject:
            raise InputError(f"{where}: {twin} and {label.subject} are the same subject number")
        if (other := sequences.setdefault(dataset.identity(label), label)) is not label:
            raise InputError(f"{where}: {other.path} and {label.path} are the same sequence; remove one")
    return labels
