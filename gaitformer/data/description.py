"""The public datasets' layouts: whether a tree is one of them, and the labels of its sequences.

Patterns match the end of a path, so wrapping and doubled folders do no harm. A dataset has the same labels as
downloaded and as a pickle tree.
"""

import re
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from gaitformer.data.sequence import Label

# GREW's sequences without a known person
PROBE, DISTRACTOR = "probe", "distractor"
TRAIN_SUFFIX = "train"  # its training ids collide with its test ids, but are other people
CASIA_B_SUBJECTS, OU_MVLP_SUBJECTS = 124, 10_307
OTHER_MODALITIES = frozenset({"2D_Poses", "3D_Poses", "3D_SMPLs", "3D_Meshes"})  # in Gait3D's download


class Layout(NamedTuple):
    title: str
    expected: str
    signature: str  # what no other dataset has
    patterns: dict[str, tuple[str, str, str]]  # each with its subject, condition and view
    has: Callable[[Label], bool]  # whether the dataset has such a subject, condition and view


def _in_casia_b(label: Label) -> bool:
    return (
        1 <= int(label.subject) <= CASIA_B_SUBJECTS
        and re.fullmatch("nm-0[1-6]|(bg|cl)-0[12]", label.condition) is not None
        and _is_angle(label.view, range(0, 181, 18))
    )


def _in_ou_mvlp(label: Label) -> bool:
    return 1 <= int(label.subject) <= OU_MVLP_SUBJECTS and any(
        _is_angle(label.view, range(first, first + 91, 15)) for first in (0, 180)
    )


def _in_grew(label: Label) -> bool:
    """A test subject has two gallery sequences."""
    return label.subject in (PROBE, DISTRACTOR) or (
        re.fullmatch(rf"\d{{5}}({TRAIN_SUFFIX})?", label.subject) is not None
        and label.condition in ("", "00", "01", "02")
    )


def _in_gait3d(label: Label) -> bool:
    return re.fullmatch(r"[0-3]\d{3}-camid\d+_videoid\d+-seq\d+", label.key) is not None


def _is_angle(view: str, angles: range) -> bool:
    return view.isdecimal() and int(view) in angles


_NAME, _TREE = "([^/]+)", ("{0}", "{1}", "{2}")
LAYOUTS = {
    "casia-b": Layout(
        "CASIA-B",
        "<subject>/<condition>/<view>, such as 001/nm-01/090",
        rf"\d+/(nm|bg|cl)-\d\d/{_NAME}",
        {rf"(\d+)/{_NAME}/{_NAME}": _TREE},
        _in_casia_b,
    ),
    "ou-mvlp": Layout(
        "OU-MVLP",
        "Silhouette_000-00/00001, or 00001/00/000 as pickles",
        r"Silhouette_\d{3}-0[01]/\d+|\d{5}/0[01]/\d{3}",
        {r"Silhouette_(\d{3})-(0[01])/(\d+)": ("{2}", "{1}", "{0}"), r"(\d+)/(0[01])/(\d{3})": _TREE},
        _in_ou_mvlp,
    ),
    "grew": Layout(
        "GREW",
        "train/00001/<sequence> and test/gallery/00001/<sequence>, or 00001train/00/<sequence> as pickles",
        rf"train/\d{{5}}/{_NAME}|test/gallery/\d+/{_NAME}|(test/probe|probe/03|\d+train/00)/{_NAME}",
        {
            rf"train/(\d+)/{_NAME}": ("{0}" + TRAIN_SUFFIX, "00", "{1}"),
            rf"gallery/(\d+)/{_NAME}": ("{0}", "", "{1}"),
            rf"probe/(?:03/)?{_NAME}": (PROBE, "03", "{0}"),
            rf"distractors?/(?:[^/]+/)*{_NAME}": (DISTRACTOR, "04", "{0}"),
            rf"(\d+{TRAIN_SUFFIX})/(00)/{_NAME}": _TREE,
            rf"(\d+)/(0[12])/{_NAME}": _TREE,
        },
        _in_grew,
    ),
    "gait3d": Layout(
        "Gait3D",
        "<subject>/<camera and video>/<sequence>, such as 0000/camid0_videoid2/seq0",
        r"\d+/camid\d+_videoid\d+/seq\d+",
        {rf"(\d+)/{_NAME}/{_NAME}": _TREE},
        _in_gait3d,
    ),
    "custom": Layout(
        "own data", "<subject>/.../<frames>, such as alice/walk1/0001.png", "(?!)", {}, lambda _: False
    ),
}


class Recognition(NamedTuple):
    dataset: str
    resembles: str | None = None  # a dataset that own data is laid out like
    misfit: str = ""  # a path that this dataset does not have


@cache
def _tail(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|/)(?:{pattern})$", re.IGNORECASE)


def _match(dataset: str, path: str) -> tuple[re.Match[str], Label] | None:
    for pattern, fields in LAYOUTS[dataset].patterns.items():
        if match := _tail(pattern).search(path):
            subject, condition, view = (field.format(*match.groups()) for field in fields)
            return match, Label(subject, condition.lower(), view, path)
    return None


def label_as(dataset: str, paths: list[str]) -> list[Label | None]:
    """None for a path outside the dataset's layout."""
    labels: list[Label | None] = []
    count: Counter[str] = Counter()
    for path in paths:
        label = found[1] if (found := _match(dataset, path)) else None
        if label and not label.condition:  # as downloaded, GREW's gallery sequences have only names
            count[label.subject] += 1
            label = label._replace(condition=f"{count[label.subject]:02d}")
        labels.append(label)
    return labels


def recognise(paths: list[str], prefer: str | None = None) -> Recognition:
    """A dataset that has every path's subject, condition and view, or else custom.

    Some path must also bear the dataset's signature, unless it is the one to `prefer`.
    """
    sample, own = paths[:: max(1, len(paths) // 5000)], Recognition("custom")
    signed = {name: sum(map(bool, map(_tail(x.signature).search, sample))) for name, x in LAYOUTS.items()}
    for name in sorted(LAYOUTS, key=signed.__getitem__, reverse=True):
        if paths and (signed[name] or name == prefer != "custom"):
            labelled = zip(paths, label_as(name, paths), strict=True)
            misfit = next((path for path, x in labelled if not (x and LAYOUTS[name].has(x))), None)
            if misfit is None:
                return Recognition(name)
            if 2 * signed[name] > len(sample) and not own.resembles:
                own = Recognition("custom", name, misfit)
    return own


def is_sequence_folder(path: str) -> bool:
    """Whether a public dataset has one sequence at a path that ends so."""
    return any(_tail(layout.signature).search(path) for layout in LAYOUTS.values())


def dataset_root(dataset: str, path: str) -> str:
    """The folder that holds the copy of the dataset to which the sequence at `path` belongs."""
    found = _match(dataset, path)
    assert found is not None
    above, first = path[: found[0].start()], found[0][0].lstrip("/").partition("/")[0]
    return above.removesuffix(f"/{first}")
