"""Opens a data set for training or evaluation: a store, or a source, which is a folder or an archive."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gaitformer.data.description import dataset_named
from gaitformer.data.finder import Finder
from gaitformer.data.footage import Videos
from gaitformer.data.labels import Naming
from gaitformer.data.partitions import subjects_of
from gaitformer.data.scan import Found, describe_drops
from gaitformer.data.store import Store, is_store
from gaitformer.errors import InputError
from gaitformer.masks.alignment import Frames
from gaitformer.masks.files import DamagedFile, File, NotAWalk, UnclearAxes, is_video
from gaitformer.masks.reading import Method, Reading
from gaitformer.masks.sequence import SIZE, Drop, Label, Sequence, people
from gaitformer.runtime.console import console, counted, some, track
from gaitformer.runtime.cores import in_order
from gaitformer.runtime.outputs import PathLike

MAX_FRAMES_IN_MEMORY = 2**22  # 16 GiB


def fingerprint(path: str, files: list[File]) -> str:
    """A digest of a walk's file names, sizes and time stamps."""
    return hashlib.sha256(ascii((path, [file[:3] for file in files])).encode()).hexdigest()[:24]


class Source:
    """A folder or archive of walks: labelled when opened, read on demand, and used like a `Store`."""

    partition, split_given = None, False

    def __init__(self, path: Path, finder: Finder) -> None:
        finder.add([path])
        finder.videos.check(ask=True)
        self.where, self.dataset, self.drops = str(path), finder.dataset, finder.drops
        self.method, self._notes = finder.method, finder.notes
        self.labels: list[Label] = []
        self._found: list[Found] = []
        for item in finder.items:
            if item.found and item.label.subject:
                self.labels.append(item.label)
                self._found.append(item.found)
            else:
                self.drops.append(Drop("sequence", "a probe without a subject", item.label.path))
        if not self.labels:
            if lost := describe_drops([x for x in self.drops if is_video(x.path) and not x.is_spare]):
                raise InputError("\n".join([f"{path} has no usable walk.", *lost]))
            hint = "; unpack it first" if finder.example.lower().endswith((".7z", ".rar")) else ""
            raise InputError(f"{path}: expected {self.dataset.example}; found {finder.example}{hint}")

    def describe(self) -> str:
        subjects = people(self.labels)
        forms = sorted({"videos" if x.filmed else "images" if x.images else "arrays" for x in self._found})
        summary = (
            f"Found {self.dataset.title} as {' and '.join(forms)}: "
            f"{len(subjects):,} subjects ({some(subjects)}), {len(self.labels):,} sequences."
        )
        return "\n  ".join([summary, *self._notes])

    def fingerprint(self, index: int) -> str:
        return fingerprint(self._found[index].path, self._found[index].files())

    def stamps(self) -> list[str]:
        """Texts that change when any of the files does."""
        return list(map(self.fingerprint, range(len(self.labels))))

    def read_one(self, index: int, skip_damaged: bool = False) -> tuple[Reading, str]:
        """Return one sequence and its fingerprint. The paths of its drops are relative to the source."""
        found = self._found[index]
        files = found.files()
        # A public benchmark is aligned exactly as OpenGait does it, so that scores compare with papers'.
        method = self.method._replace(clean=False) if self.dataset.published else self.method
        try:
            reading = found.read(files, self.dataset, method)
        except UnclearAxes:
            raise
        except (DamagedFile, NotAWalk) as error:
            if isinstance(error, DamagedFile) and not skip_damaged:
                raise InputError(f"{error}. Remove it, or let `gaitformer prepare` skip it") from None
            drop = Drop("file", error.reason, found.file or "*", len(files))
            reading = Reading(np.zeros((0, SIZE, SIZE), np.uint8), np.zeros(0, np.int64), [drop])
        drops = [drop._replace(path=f"{found.folder}/{drop.path}".lstrip("/")) for drop in reading.drops]
        if not len(reading.frames):
            drops.append(Drop("sequence", "no usable frame", found.path))
        return reading._replace(drops=drops), fingerprint(found.path, files)

    def frames_of(self, index: int) -> tuple[Frames, NDArray[np.int64]]:
        """One sequence's frames and frame numbers. Both may be empty."""
        reading, _ = self.read_one(index)
        return reading.frames, reading.numbers

    def read(self, indices: list[int]) -> list[Sequence]:
        """Read these sequences into memory, leaving out those without a usable frame."""
        sequences, drops, losses, frames = [], [], list[str](), 0
        self._check_fits(sum(self._found[index].images for index in indices))
        with closing(in_order(self.read_one, indices)) as readings:
            for index, (reading, _) in zip(track(indices, "Reading"), readings, strict=True):
                drops += reading.drops
                losses += reading.losses
                self._check_fits(frames := frames + len(reading.frames))
                if len(reading.frames):
                    sequences.append(Sequence(self.labels[index], reading.frames, reading.numbers))
        for line in describe_drops(drops) + describe_losses(losses):
            console.print(line)
        return sequences

    def _check_fits(self, frames: int) -> None:
        if frames > MAX_FRAMES_IN_MEMORY:
            raise InputError(
                f"{self.where} has over {MAX_FRAMES_IN_MEMORY:,} frames to read, too many to hold in memory; "
                "run `gaitformer prepare`, and pass its store"
            )


def describe_losses(losses: Iterable[str]) -> list[str]:
    """Return a line for each kind of detail that the input had, and that 64x44 silhouettes cannot hold."""
    return [f"  {counted(count, 'sequence')} had {text}." for text, count in Counter(losses).items()]


Data = Store | Source


@contextmanager
def open_dataset(
    path: PathLike, naming: Naming | None = None, method: Method | None = None, videos: Videos | None = None
) -> Iterator[Data]:
    """Open what `--data` names: a store, or a folder or archive whose masks are prepared by `method`.

    Read the sequences inside the `with` block. They stay valid after it.
    """
    naming = naming or Naming()
    if is_store(path := Path(path)):
        name = naming.dataset
        store = Store(path)
        if name not in ("auto", store.dataset.name):
            if dataset_named(name).layout:
                raise InputError(f"{path} is a store of {store.dataset.name}, not of {name}")
            store.dataset, store.partition, store.split_given = dataset_named(name), None, False
        notes = store.settle_subjects(naming.subject_level)
        summary = f"Opened a store of {store.dataset.title}: {len(store.labels):,} sequences."
        console.print("\n".join([summary, *notes]))
        yield store
        return
    with Finder(naming, method or Method(), videos or Videos(), whole=True) as finder:
        source = Source(path, finder)
        console.print("\n".join([source.describe(), *describe_drops(source.drops)]))
        yield source


def load_sequences(data: Data, indices: list[int], wanted: frozenset[str], role: str) -> list[Sequence]:
    """Read the sequences of the training or the test side, and say which `wanted` subjects are missing."""
    sequences = data.read(indices)
    missing = sorted(wanted - subjects_of(x.label for x in sequences), key=lambda x: (len(x), x))
    count = f"only {len(wanted) - len(missing):,} of the {len(wanted):,}" if missing else f"{len(wanted):,}"
    frames = sum(len(sequence.frames) for sequence in sequences)
    console.print(f"Read {count} {role} subjects: {len(sequences):,} sequences, {frames:,} frames.")
    if missing:
        more = ", ..." if len(missing) > 5 else ""
        console.print(f"  Not in the data: {', '.join(map(repr, missing[:5]))}{more}")
    return sequences
