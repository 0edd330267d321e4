"""A store is a prepared data set. It opens at once, and its frames stay on disk. Its folder holds:

frames.u8     every frame, raw uint8 [F, 64, 64]
numbers.i64   their frame numbers, raw little-endian int64 [F]
index.json    each sequence's subject, condition, view, path and length, in the frames' order
dropped.csv   what was left out, and why
store.json    the format's version, the data set, its split and how it was read; written last
"""

import json
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gaitformer.data.description import dataset_named
from gaitformer.data.labels import Naming, Tree, label_tree
from gaitformer.data.partitions import DEFAULT_ORIGIN, from_json
from gaitformer.errors import InputError, check_format
from gaitformer.masks.alignment import Frames
from gaitformer.masks.files import naming
from gaitformer.masks.pipeline import Method
from gaitformer.masks.sequence import SIZE, Label, Sequence
from gaitformer.runtime.console import counted

FORMAT_VERSION = 1
FRAMES, NUMBERS = "frames.u8", "numbers.i64"
INDEX, DROPPED, MANIFEST = "index.json", "dropped.csv", "store.json"
JOURNAL = "prepare.journal"  # there only while `prepare` is unfinished
NUMBER_TYPE = np.dtype("<i8")


def is_store(folder: Path) -> bool:
    """Whether the folder is a store, finished or not."""
    return any((folder / name).exists() for name in (MANIFEST, JOURNAL, FRAMES))


class Store:
    """An open store, with its `dataset`, `labels` and `partition`.

    `split_given` says whether the user chose that partition, or `prepare` drew it by default.
    """

    def __init__(self, folder: Path) -> None:
        if not (folder / MANIFEST).exists():
            raise InputError(f"{folder} is an unfinished store; run the same `gaitformer prepare` again")
        try:
            self.manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
            check_format(folder, self.manifest["format_version"], FORMAT_VERSION)
            with naming(where := str(folder)):
                self.dataset, self.where = dataset_named(self.manifest["dataset"]), where
            split, index = self.manifest["partition"], json.loads((folder / INDEX).read_bytes())
            self.partition = split and from_json(split, MANIFEST)
            # Release 0.3.0 did not record whether the user had chosen the split.
            looks_given = bool(split) and split["origin"] != DEFAULT_ORIGIN
            self.split_given = self.manifest.get("split_given", looks_given)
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
        """Relabel the sequences if `subject_level` puts the subjects elsewhere. Return notes for the user."""
        if subject_level is None:
            return []
        walks, name = [tuple(label.path.split("/")) for label in self.labels], self.dataset.name
        naming = Naming("auto" if self.dataset.layout else name, subject_level, prefer=name)
        dataset, labels, *_ = label_tree(
            Tree(self.where, Path(self.where).resolve().parts, walks), naming, True
        )
        if [x and x.subject for x in labels] == [x.subject for x in self.labels]:
            return []
        kept = [(x, span) for x, span in zip(labels, self._spans, strict=True) if x and x.subject]
        if not kept:
            raise InputError(f"{self.where} has no subjects at --subject-level {subject_level}")
        self.labels, self._spans = [x for x, _ in kept], [span for _, span in kept]
        self.dataset, self.partition, self.split_given = dataset, None, False
        lost = len(walks) - len(kept)
        return [f"  Left out {counted(lost, 'sequence')} without a subject."] if lost else []

    @property
    def method(self) -> Method:
        """How the frames were prepared. A benchmark counts as cleaned: users' own walks need clean-up."""
        return Method(self.manifest["align"], self.dataset.published or self.manifest.get("clean", True))

    def stamps(self) -> list[str]:
        """Texts that change when any of the files does."""
        files = (Path(self.where, name).stat() for name in (MANIFEST, INDEX, FRAMES, NUMBERS))
        return [f"{file.st_size} {file.st_mtime_ns}" for file in files]

    def frames_of(self, index: int) -> tuple[Frames, NDArray[np.int64]]:
        """One sequence's frames [T, 64, 64] and frame numbers [T]."""
        return self._frames[self._spans[index]], self._numbers[self._spans[index]]

    def read(self, indices: list[int]) -> list[Sequence]:
        """Return these sequences as memory-mapped views. A frame is read from disk when it is used."""
        return [Sequence(self.labels[index], *self.frames_of(index)) for index in indices]


def _map(path: Path, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
    if (size := path.stat().st_size) != (expected := dtype.itemsize * int(np.prod(shape))):
        raise ValueError(f"{path.name} has {size:,} bytes, not {expected:,}")
    return np.asarray(np.memmap(path, dtype, "r", shape=shape))
