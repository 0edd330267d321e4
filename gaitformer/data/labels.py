"""Who is who: the subject, condition and view of each walk in a tree, for every command.

A walk is given as its path within the tree, a name for each folder. Where the names leave it open which of
those folders are the people, the answer is an error that asks for the level, and never a guess.
"""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import PurePath
from typing import NamedTuple

from gaitformer.console import some
from gaitformer.data.description import DISTRACTOR, LAYOUTS, label_as, recognise
from gaitformer.data.sequence import Label, Parts, subject_id
from gaitformer.errors import InputError

# Folders whose names say that they are no person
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
# Folders whose names say who or what they hold
_PERSON = re.compile(rf"(id|person|sub(j|ject)?|participant){_NUMBER}|p\d\d+", re.I)
_GALLERY = re.compile("gallery", re.I)
_UNLABELLED = re.compile("probes?|quer(y|ies)|distractors?|unknown|unlabell?ed", re.I)


class UnclearSubjects(InputError):
    """The folders' names do not tell which of them are the people."""


class Naming(NamedTuple):
    """What a user has said about a tree."""

    dataset: str = "auto"
    subject_level: int | None = None  # 1 for the tree's entries, 2 for theirs; 0 for the tree itself
    prefer: str | None = None  # the dataset for a tree that fits its layout, but lacks its signature


class Tree(NamedTuple):
    where: str  # for messages
    root: Parts  # its absolute path
    walks: list[Parts]
    example: str = ""  # one of its files, for messages


class Labelling(NamedTuple):
    dataset: str
    labels: list[Label | None]  # None for a walk outside the layout; an unlabelled probe has no subject
    level: int | None = None  # of own data's subjects
    note: str = ""


def is_person(subject: str) -> bool:
    """False for what stands in for unknown people: no name at all, or one such as probe."""
    return bool(subject) and not (_UNLABELLED.fullmatch(subject) or _GALLERY.fullmatch(subject))


def people(labels: Iterable[Label]) -> list[str]:
    return sorted(filter(is_person, {label.subject for label in labels}))


def could_be_people(names: Iterable[str]) -> bool:
    """Whether any of these folders is not named as a walk, a session or a role is."""
    return any(is_person(x) and not _is_walk_or_group(x) for x in names)


def _is_walk_or_group(name: str) -> bool:
    return bool(_WALK.fullmatch(name) or _GROUP.fullmatch(name))


def label_tree(tree: Tree, naming: Naming, whole: bool) -> Labelling:
    """`whole` is for a dataset to train or test on. Otherwise any part of one will do, down to one walk."""
    paths, level, named = ["/".join(parts) for parts in tree.walks], naming.subject_level, naming.dataset
    absolute = [PurePath(*tree.root, path).as_posix() for path in paths[: 200 if whole else None]]
    found = recognise(paths if whole else absolute, naming.prefer)
    if named not in ("auto", "custom", found.dataset) and found.dataset != "custom":
        raise InputError(f"{tree.where} is laid out as {found.dataset}, not as {named}; found {paths[0]}")
    dataset = found.dataset if named == "auto" else named

    if dataset != "custom":
        labels = label_as(dataset, paths if whole else absolute)
        if level is None or _subjects_are_at(level, tree, labels):
            return Labelling(dataset, _distinct(tree.where, labels, by_path=False))
        if named != "auto":
            raise InputError(f"the subjects of {named} are not at --subject-level {level} in {tree.where}")

    if level is None:
        if whole and named == "auto":
            _check_whole(tree, recognise(absolute).dataset)
        level = _find_level(tree, whole, trust_names=named == "auto")
    note = ""
    if found.resembles and named == "auto" and whole:
        note = (
            f"  It is laid out like {LAYOUTS[found.resembles].title}, which has no {found.misfit}. "
            f"If it is that dataset, name the dataset {found.resembles}."
        )
    return Labelling("custom", _distinct(tree.where, _own_labels(tree, level), by_path=True), level, note)


def _folder_at(level: int, tree: Tree, parts: Parts) -> str | None:
    return (tree.root[-1], *parts)[level] if level <= len(parts) else None


def _subjects_are_at(level: int, tree: Tree, labels: list[Label | None]) -> bool:
    pairs = zip(tree.walks, labels, strict=True)
    return all(label.subject == _folder_at(level, tree, parts) for parts, label in pairs if label)


def _check_whole(tree: Tree, part_of: str) -> None:
    """Taken as own data, a folder one level off would give wrong subjects without any error."""
    tops = sorted({parts[0] for parts in tree.walks if parts})
    if part_of != "custom":
        problem, layout = f"is only a part of {LAYOUTS[part_of].title}", LAYOUTS[part_of]
    elif len(tops) < 2 and not _has_roles(tops):
        problem, layout = f"has {some(tops) or 'no folder'} where its subjects should be", LAYOUTS["custom"]
    else:
        return
    example = tree.example or "/".join(tree.walks[0])
    raise UnclearSubjects(
        f"{tree.where} {problem}: expected {layout.expected}; found {example}. "
        "Give the folder that holds the subjects, or their depth in this one with --subject-level"
    )


def _has_roles(tops: list[str]) -> bool:
    return any(map(_GALLERY.fullmatch, tops)) and not any(map(is_person, tops))


def _find_level(tree: Tree, whole: bool, trust_names: bool) -> int:
    walks = [parts for parts in tree.walks if parts]
    tops = sorted({parts[0] for parts in walks})
    if _has_roles(tops):
        check_unambiguous(tree.where, [parts[1:] for parts in walks if _GALLERY.fullmatch(parts[0])], 2)
        return 2
    if not whole and all(map(_WALK.fullmatch, tops)):
        return 0
    check_unambiguous(tree.where, walks)
    if trust_names and (whole or any(len(parts) > 1 for parts in walks)):
        check_named_as_people(tree.where, walks)
    return 1


def check_named_as_people(where: str, walks: list[Parts]) -> None:
    tops = sorted({parts[0] for parts in walks})
    below = {parts[1] for parts in walks if len(parts) > 2}
    deeper = below and all(map(_PERSON.fullmatch, below)) and not any(map(_PERSON.fullmatch, tops))
    if (deeper or not could_be_people(tops)) and any(map(is_person, tops)):
        raise UnclearSubjects(
            f"{where} has {some(tops)} where its subjects should be; found {'/'.join(walks[0])}. "
            "Give --subject-level 1 if these are the people, or 2 if their entries are"
        )


def check_unambiguous(where: str, walks: list[Parts], level: int = 1) -> None:
    """day/person/walk looks like person/condition/view. People usually outnumber days and conditions."""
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
    """A walk in a folder of probes has a subject only if it lies as that person's other walks do."""

    def is_probe(parts: Parts) -> bool:
        return any(map(_UNLABELLED.fullmatch, parts[:level] if level else tree.root[-1:]))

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
            labels.append(
                Label(subject, *_condition_and_view(parts[: max(0, level - 1)], parts[level:]), path)
            )
    return labels


def _condition_and_view(above: Parts, below: Parts) -> tuple[str, str]:
    """`above` and `below` are a walk's folders on each side of its subject's."""
    names = [*above, *below]
    deep = range(len(above), len(names)) if len(below) > 1 else range(0)
    named = [index for index in (*range(len(above)), *deep) if _VIEW.fullmatch(names[index])]
    possible = [index for index in deep if not _is_walk_or_group(names[index])]
    view = names.pop(views[-1]) if (views := named or possible) else ""
    return "-".join(names), view


def _distinct(where: str, labels: list[Label | None], by_path: bool) -> list[Label | None]:
    subjects: dict[str, str] = {}
    sequences: dict[object, Label] = {}
    for label in filter(None, labels):
        if (twin := subjects.setdefault(subject_id(label.subject), label.subject)) != label.subject:
            raise InputError(f"{where}: {twin} and {label.subject} are the same subject number")
        key = label.path if by_path or label.subject == DISTRACTOR else label[:3]
        if (other := sequences.setdefault(key, label)) is not label:
            raise InputError(f"{where}: {other.path} and {label.path} are the same sequence; remove one")
    return labels
