"""A prepared dataset, which opens at once and stays on disk.

frames.u8     every frame, raw uint8 [F, 64, 64]
numbers.i64   their frame numbers, raw little-endian int64 [F]
index.json    each sequence's subject, condition, view, path and length, in the frames' order
dropped.csv   what was left out, and why
store.json    the format's version, the dataset and its split. It is written last, and makes a store whole
"""

import json
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from gaitformer.data.layouts import LAYOUTS
from gaitformer.data.partitions import from_json
from gaitformer.data.sequence import SIZE, Label, Sequence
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
            self.name, self.where = self.manifest["dataset"], str(folder)
            split, index = self.manifest["partition"], json.loads((folder / INDEX).read_bytes())
            self.partition = split and from_json(split, MANIFEST)
            self.labels = list(map(Label._make, zip(*(index[field] for field in Label._fields), strict=True)))
            self._starts = list(accumulate(index["length"], initial=0))
            count = self.manifest["frames"]
            if (len(self._starts), self._starts[-1]) != (len(self.labels) + 1, count) or min(
                index["length"]
            ) < 1:
                raise ValueError(f"{INDEX} does not fit {MANIFEST}")
            if self.name not in LAYOUTS:
                raise ValueError(f"no dataset is called {self.name!r}")
            self._frames = _map(folder / FRAMES, np.dtype(np.uint8), (count, SIZE, SIZE))
            self._numbers = _map(folder / NUMBERS, NUMBER_TYPE, (count,))
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, FileNotFoundError) as error:
            raise InputError(f"{folder} is a damaged store ({error}); prepare it again") from None

    def read(self, indices: list[int]) -> list[Sequence]:
        """Views into the files. The system reads a frame when it is used, and may forget it again."""
        spans = (slice(self._starts[index], self._starts[index + 1]) for index in indices)
        return [
            Sequence(self.labels[index], self._frames[span], self._numbers[span])
            for index, span in zip(indices, spans, strict=True)
        ]


def _map(path: Path, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
    if (size := path.stat().st_size) != (expected := dtype.itemsize * int(np.prod(shape))):
        raise ValueError(f"{path.name} has {size:,} bytes, not {expected:,}")
    return np.asarray(np.memmap(path, dtype, "r", shape=shape))
