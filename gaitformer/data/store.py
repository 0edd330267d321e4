"""A prepared dataset, which opens at once and stays on disk.

frames.u8     every frame, raw uint8 [F, 64, 64]
numbers.i64   their frame numbers, raw little-endian int64 [F]
index.json    each sequence's subject, condition, view, path and length, in the frames' order
dropped.csv   what was left out, and why
store.json    the format's version, the dataset, its split and how it was read. It is written last
"""

import json
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gaitformer.data.alignment import Frames
from gaitformer.data.description import dataset_named
from gaitformer.data.labels import (
    Naming,
    Tree,
    UnclearSubjects,
    check_named_as_people,
    check_unambiguous,
    label_tree,
)
from gaitformer.data.partitions import DEFAULT_ORIGIN, from_json
from gaitformer.data.sequence import SIZE, Label, Sequence
from gaitformer.data.walk_files import naming
from gaitformer.errors import InputError

FORMAT_VERSION = 1
FRAMES, NUMBERS, INDEX, DROPPED, MANIFEST = (
    "frames.u8",
    "numbers.i64",
    "index.json",
    "dropped.csv",
    "store.json",
)
JOURNAL = "prepare.journal"  # there only while `prepare` is unfinished
NUMBER_TYPE = np.dtype("<i8")


def is_store(folder: Path) -> bool:
    """Whole or not."""
    return any((folder / name).exists() for name in (MANIFEST, JOURNAL, FRAMES))


class Store:
    def __init__(self, folder: Path) -> None:
        if not (folder / MANIFEST).exists():
            raise InputError(f"{folder} is an unfinished store; run the same `gaitformer prepare` again")
        try:
            self.manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
            if (version := self.manifest["format_version"]) != FORMAT_VERSION:
                raise InputError(
                    f"{folder} has format {version!r}, and this release reads {FORMAT_VERSION}: upgrade"
                )
            with naming(where := str(folder)):
                self.dataset, self.where = dataset_named(self.manifest["dataset"]), where
            split, index = self.manifest["partition"], json.loads((folder / INDEX).read_bytes())
            self.partition = split and from_json(split, MANIFEST)
            # Release 0.3.0 did not record whether the user had chosen the split.
            self.split_given = self.manifest.get(
                "split_given", bool(split) and split["origin"] != DEFAULT_ORIGIN
            )
            self.labels = list(map(Label._make, zip(*(index[field] for field in Label._fields), strict=True)))
            starts = list(accumulate(index["length"], initial=0))
            self._spans = [slice(*pair) for pair in pairwise(starts)]
            count = self.manifest["frames"]
            if (len(starts), starts[-1]) != (len(self.labels) + 1, count) or min(index["length"]) < 1:
                raise ValueError(f"{INDEX} does not fit {MANIFEST}")
            self._frames = _map(folder / FRAMES, np.dtype(np.uint8), (count, SIZE, SIZE))
            self._numbers = _map(folder / NUMBERS, NUMBER_TYPE, (count,))
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, FileNotFoundError) as error:
            raise InputError(f"{folder} is a damaged store ({error}); prepare it again") from None

    def settle_subjects(self, subject_level: int | None) -> list[str]:
        """Take the subjects from another level of the source's folders, if one is given. Gives notes to show.

        Without a level, `prepare` has settled who is who, except in release 0.3.0, which never asked.
        """
        walks = [tuple(label.path.split("/")) for label in self.labels]
        if subject_level is not None:
            tree = Tree(self.where, Path(self.where).resolve().parts, walks)
            given = Naming(
                "auto" if self.dataset.layout else self.dataset.name, subject_level, self.dataset.name
            )
            dataset, labels, *_ = label_tree(tree, given, whole=True)
            if labels != self.labels:
                kept = [(x, span) for x, span in zip(labels, self._spans, strict=True) if x and x.subject]
                if not kept:
                    raise InputError(f"{self.where} has no subjects at --subject-level {subject_level}")
                self.labels, self._spans = [x for x, _ in kept], [span for _, span in kept]
                self.dataset, self.partition, self.split_given = dataset, None, False
                if lost := len(walks) - len(kept):
                    return [f"  Left out {lost:,} sequences without a subject."]
        elif not self.dataset.layout and "subject_level" not in self.manifest:
            check_named_as_people(self.where, walks)
            try:
                check_unambiguous(self.where, walks)
            except UnclearSubjects as doubt:
                return [f"  Its subjects are taken as they were prepared, but {doubt}."]
        return []

    def frames_of(self, index: int) -> tuple[Frames, NDArray[np.int64]]:
        """With their numbers."""
        return self._frames[self._spans[index]], self._numbers[self._spans[index]]

    def read(self, indices: list[int]) -> list[Sequence]:
        """Views into the files. The system reads a frame when it is used, and may forget it again."""
        return [Sequence(self.labels[index], *self.frames_of(index)) for index in indices]


def _map(path: Path, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
    if (size := path.stat().st_size) != (expected := dtype.itemsize * int(np.prod(shape))):
        raise ValueError(f"{path.name} has {size:,} bytes, not {expected:,}")
    return np.asarray(np.memmap(path, dtype, "r", shape=shape))
