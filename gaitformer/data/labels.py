"""Gives each walk in a folder tree its subject, condition and view. Every command uses these rules.

A registered data set is labelled by its description, and own data by the depth and the names of its folders.
If it is unclear which folders are the people, the user is asked for --subject-level. The code never guesses.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

from gaitformer.console import some
from gaitformer.data.description import Dataset, dataset_named, recognise
from gaitformer.data.sequence import GALLERY, UNLABELLED, Label, Parts, is_person, subject_id
from gaitformer.errors import InputError

# Folder names that cannot be a person
_NUMBER = r"[ _-]?\d+"
_CONDITION = re.compile(r"(nm|bg|cl)-\d\d|(normal|bag|coat)([ _-]?\d+)?", re.I)
_WALK = re.compile(rf"(walk|take|seq(uence)?|clip|trial){_NUMBER}|{_CONDITION.pattern}", re.I)
_VIEW = re.compile(rf"(cam(era)?|view|angle){_NUMBER}", re.I)
_GROUP = re.compile(
    rf"{_VIEW.pattern}|(day|week|session|scene|site)({_NUMBER}|[ _-][a-z])|\d{{4}}([_-]\d\d){{2}}"
    r"|camid\d+_videoid\d+|train(ing)?|test(ing)?|val(idation)?|(in|out)doors?"
    "|mon(day)?|tue(sday)?|wed(nesday)?|thu(rsday)?|fri(day)?|saturday|sunday",
    re.I,
)
# Folder names that do look like a person
_PERSON = re.compile(rf"(id|person|sub(j|ject)?|participant){_NUMBER}|p\d\d+", re.I)


class UnclearSubjects(InputError):
    """The folders' names do not tell which of them are the people."""


@dataclass(frozen=True)
class Naming:
    """What the user has said about how to label a tree."""

    dataset: str = "auto"
    subject_level: int | None = None  # 1 for the tree's entries, 2 for theirs; 0 for the tree itself
    prefer: str = "auto"  # the data set to try first, which is the one that the run was trained on

    def __post_init__(self) -> None:
        dataset_named(self.dataset)  # a misspelt name fails here, before a long search
        if (self.subject_level or 0) < 0:
            raise InputError(f"subject_level must be at least 0, got {self.subject_level}")


class Tree(NamedTuple):
    """A folder with the path of each walk in it, split into folder names."""

    where: str  # for messages
    root: Parts  # its absolute path
    walks: list[Parts]
    example: str = ""  # one of its files, for messages


class Labelling(NamedTuple):
    dataset: Dataset
    labels: list[Label | None]  # None for a walk outside the layout; an unlabelled probe has no subject
    level: int | None = None  # of own data's subjects
    note: str = ""


def could_be_people(names: Iterable[str]) -> bool:
    """Whether any of these folder names could be a person, unlike walk1, day2 or probe."""
    return any(is_person(x) and not _is_walk_or_group(x) for x in names)


def _is_walk_or_group(name: str) -> bool:
    return bool(_WALK.fullmatch(name) or _GROUP.fullmatch(name))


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

    if level is None:
        if whole and not is_named:
            _check_whole(tree, recognise(absolute).dataset)
        level = _find_level(tree, whole, trust_names=not is_named)
    note = ""
    if found.resembles and whole and not is_named:
        note = (
            f"  It is laid out like {found.resembles.title}, which has no {found.misfit}. "
            f"If it is that data set, give the name {found.resembles.name} with --dataset or --split.dataset."
        )
    return Labelling(dataset, _distinct(tree.where, _own_labels(tree, level), dataset), level, note)


def _folder_at(level: int, tree: Tree, parts: Parts) -> str | None:
    return (tree.root[-1], *parts)[level] if level <= len(parts) else None


def _subjects_are_at(level: int, tree: Tree, labels: list[Label | None]) -> bool:
    pairs = zip(tree.walks, labels, strict=True)
    return all(label.subject == _folder_at(level, tree, parts) for parts, label in pairs if label)


def _check_whole(tree: Tree, dataset: Dataset) -> None:
    """Refuse a folder that is one level too deep or too shallow. It would give wrong subjects silently."""
    tops = sorted({parts[0] for parts in tree.walks if parts})
    if dataset.layout:
        problem = f"is only a part of {dataset.title}"
    elif len(tops) < 2 and not _has_roles(tops):
        problem = f"has {some(tops) or 'no folder'} where its subjects should be"
    else:
        return
    example = tree.example or "/".join(tree.walks[0])
    raise UnclearSubjects(
        f"{tree.where} {problem}: expected {dataset.example}; found {example}. "
        "Give the folder that holds the subjects, or their depth in this one with --subject-level"
    )


def _has_roles(tops: list[str]) -> bool:
    """Whether the top folders are a gallery and its probes, rather than people."""
    return any(map(GALLERY.fullmatch, tops)) and not any(map(is_person, tops))


def _find_level(tree: Tree, whole: bool, trust_names: bool) -> int:
    """Work out the depth of the subjects' folders, or raise UnclearSubjects."""
    walks = [parts for parts in tree.walks if parts]
    tops = sorted({parts[0] for parts in walks})
    if _has_roles(tops):
        _check_unambiguous(tree.where, [parts[1:] for parts in walks if GALLERY.fullmatch(parts[0])], 2)
        return 2
    if not whole and all(map(_WALK.fullmatch, tops)):
        return 0
    _check_unambiguous(tree.where, walks)
    if trust_names and (whole or any(len(parts) > 1 for parts in walks)):
        _check_named_as_people(tree.where, walks)
    return 1


def doubts_about_subjects(where: str, walks: list[Parts]) -> list[str]:
    """Check the subjects of a store from release 0.3.0, which took the top folders without asking."""
    _check_named_as_people(where, walks)
    try:
        _check_unambiguous(where, walks)
    except UnclearSubjects as doubt:
        return [f"  Its subjects are taken as they were prepared, but {doubt}."]
    return []


def _check_named_as_people(where: str, walks: list[Parts]) -> None:
    """Refuse top folders that are named like days or cameras, or whose entries are named like people."""
    tops = sorted({parts[0] for parts in walks})
    below = {parts[1] for parts in walks if len(parts) > 2}
    deeper = below and all(map(_PERSON.fullmatch, below)) and not any(map(_PERSON.fullmatch, tops))
    if (deeper or not could_be_people(tops)) and any(map(is_person, tops)):
        raise UnclearSubjects(
            f"{where} has {some(tops)} where its subjects should be; found {'/'.join(walks[0])}. "
            "Give --subject-level 1 if these are the people, or 2 if their entries are"
        )


def _check_unambiguous(where: str, walks: list[Parts], level: int = 1) -> None:
    """Refuse a tree that could be day/person/walk as well as person/condition/view.

    People usually outnumber days and conditions, so it is suspect if the second level repeats more names than
    the first has.
    """
    entries: dict[str, set[str]] = {}
    for (top, name), held in Counter(parts[:2] for parts in walks if len(parts) >= 3).items():
        # A folder take1 that holds one walk is that walk.
        if not (_CONDITION if held > 1 else _WALK).fullmatch(name):
            entries.setdefault(top, set()).add(name)
    tops = sorted({parts[0] for parts in walks if parts})
    count = Counter(name for names in entries.values() for name in names)
    repeated = ([name for name in names if count[name] >= min(2, len(tops))] for names in entries.values())
    if len(most := max(repeated, key=len, default=[])) > len(tops):
        raise UnclearSubjects(
            f"it is ambiguous who the people in {where} are: give --subject-level {level} if they are "
            f"{some(tops)}, or --subject-level {level + 1} if they are {some(sorted(most))}"
        )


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
    """Derive the condition and the view from the folders `above` and `below` the subject's."""
    names = [*above, *below]
    deep = range(len(above), len(names)) if len(below) > 1 else range(0)
    named = [index for index in (*range(len(above)), *deep) if _VIEW.fullmatch(names[index])]
    possible = [index for index in deep if not _is_walk_or_group(names[index])]
    view = names.pop(views[-1]) if (views := named or possible) else ""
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
