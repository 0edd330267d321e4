"""A dataset as its owner holds it, read in parallel."""

import hashlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitformer.console import console, printable, some, track
from gaitformer.cores import cores
from gaitformer.data.alignment import Frames
from gaitformer.data.archives import Archives
from gaitformer.data.description import dataset_named
from gaitformer.data.labels import Labelling, Naming, Tree, label_tree
from gaitformer.data.partitions import subjects_of
from gaitformer.data.reading import Reading
from gaitformer.data.scan import Found, describe_copies, links, scan, told_apart
from gaitformer.data.sequence import SIZE, Drop, Label, Sequence, people
from gaitformer.data.store import Store, is_store
from gaitformer.data.walk_files import DamagedFile, File, NotAWalk
from gaitformer.errors import InputError
from gaitformer.outputs import PathLike

MAX_FRAMES_IN_MEMORY = 2**22  # 16 GiB
_NAMED, _REASONS = 5, 40

Result = TypeVar("Result")


def default_workers() -> int:
    """Decoding and resizing run outside Python's lock, but the rest does not, so more threads gain little."""
    return min(8, cores())


def in_order(
    work: Callable[[int], Result], indices: Iterable[int], workers: int
) -> Generator[Result, None, None]:
    """`work` in threads, never far ahead of its reader."""
    pool, opencv_threads = ThreadPoolExecutor(workers), cv2.getNumThreads()
    cv2.setNumThreads(1)  # its own threads would only spin against these
    ahead: deque[Future[Result]] = deque()
    try:
        for index in indices:
            ahead.append(pool.submit(work, index))
            if len(ahead) > 2 * workers:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        cv2.setNumThreads(opencv_threads)


def fingerprint(path: str, files: list[File]) -> str:
    return hashlib.sha256(ascii((path, [file[:3] for file in files])).encode()).hexdigest()[:24]


class Source:
    partition, split_given = None, False

    def __init__(
        self, path: Path, naming: Naming, archives: Archives, align: bool = False, clean: bool = True
    ) -> None:
        result = scan(path, archives, naming.subject_level)
        twins = links(result.sequences)
        for index, first in twins.items():
            reason = f"a link to {result.sequences[first].path}"
            result.drop("spare sequence", reason, result.sequences[index].parts)
        walks = [found for index, found in enumerate(result.sequences) if index not in twins]
        paths = told_apart([found.parts for found in walks], walks)
        tree = Tree(str(path), path.resolve().parts, paths, result.example())
        labelling = (
            label_tree(tree, naming, whole=True) if walks else Labelling(dataset_named(naming.dataset), [])
        )
        self.dataset, labels, _, note = labelling
        self.where, self.drops, self._options = str(path), result.drops, (align, clean)
        self.labels: list[Label] = []
        self._found: list[Found] = []
        for label, found in zip(labels, walks, strict=True):
            if label and label.subject:
                self.labels.append(label)
                self._found.append(found)
            else:
                outside = f"not in the layout of {self.dataset.title}"
                result.drop("sequence", "a probe without a subject" if label else outside, found.parts)
        if not self.labels:
            hint = "; unpack it first" if result.example().lower().endswith((".7z", ".rar")) else ""
            raise InputError(f"{path}: expected {self.dataset.example}; found {result.example()}{hint}")
        self._notes = [note] if note else []
        if not self.dataset.published:
            self._notes += describe_copies(self._found, [label.path for label in self.labels])

    def describe(self) -> str:
        subjects = people(self.labels)
        forms = sorted({"images" if found.images else "arrays" for found in self._found})
        summary = (
            f"Found {self.dataset.title} as {' and '.join(forms)}: "
            f"{len(subjects):,} subjects ({some(subjects)}), {len(self.labels):,} sequences."
        )
        return "\n".join([summary, *self._notes])

    def fingerprint(self, index: int) -> str:
        return fingerprint(self._found[index].path, self._found[index].files())

    def read_one(self, index: int, skip_damaged: bool = False) -> tuple[Reading, str]:
        """A sequence, with its drops' paths within the source; and its fingerprint."""
        found = self._found[index]
        files = found.files()
        try:
            reading = found.read(files, self.dataset, *self._options)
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
        """With their numbers. There may be none."""
        reading, _ = self.read_one(index)
        return reading.frames, reading.numbers

    def read(self, indices: list[int]) -> list[Sequence]:
        """Into memory, without those that have no frame."""
        sequences, drops, frames = [], [], 0
        self._check_fits(sum(self._found[index].images for index in indices))
        with closing(in_order(self.read_one, indices, default_workers())) as readings:
            for index, (reading, _) in zip(track(indices, "Reading"), readings, strict=True):
                drops += reading.drops
                self._check_fits(frames := frames + len(reading.frames))
                if len(reading.frames):
                    sequences.append(Sequence(self.labels[index], reading.frames, reading.numbers))
        for line in describe_drops(drops):
            console.print(line)
        return sequences

    def _check_fits(self, frames: int) -> None:
        if frames > MAX_FRAMES_IN_MEMORY:
            raise InputError(
                f"{self.where} has over {MAX_FRAMES_IN_MEMORY:,} frames to read, too many to hold in memory; "
                "run `gaitformer prepare`, and pass its store"
            )


def describe_drops(drops: list[Drop]) -> list[str]:
    """A line for each reason, which names the first few."""
    groups: dict[tuple[str, str], list[Drop]] = {}
    for drop in drops:
        groups.setdefault((drop.what, drop.reason), []).append(drop)
    lines = []
    for (what, reason), group in sorted(groups.items()):
        count, named = sum(drop.number for drop in group), group[: 1 if what == "frame" else _NAMED]
        paths = ", ".join([drop.path for drop in named] + ["..."] * (len(group) > len(named)))
        lines.append(printable(f"  Left out {count:,} {what}{'s' * (count > 1)} ({reason}): {paths}"))
    return lines[:_REASONS] + [f"  ... and for {len(lines) - _REASONS:,} more reasons"] * (
        len(lines) > _REASONS
    )


Data = Store | Source


@contextmanager
def open_dataset(
    path: PathLike, name: str = "auto", subject_level: int | None = None, prefer: str = "auto"
) -> Iterator[Data]:
    """Open what `--data` names: a store, or a folder or archive. The arguments are those of `Naming`.

    Read the sequences inside the `with` block. They stay valid after it.
    """
    naming = Naming(name, subject_level, prefer)
    if is_store(path := Path(path)):
        store = Store(path)
        if name not in ("auto", store.dataset.name):
            if dataset_named(name).layout:
                raise InputError(f"{path} is a store of {store.dataset.name}, not of {name}")
            store.dataset, store.partition, store.split_given = dataset_named(name), None, False
        notes = store.settle_subjects(subject_level)
        summary = f"Opened a store of {store.dataset.title}: {len(store.labels):,} sequences."
        console.print("\n".join([summary, *notes]))
        yield store
        return
    with Archives(scratch=None) as archives:
        source = Source(path, naming, archives)
        console.print("\n".join([source.describe(), *describe_drops(source.drops)]))
        yield source


def load_sequences(data: Data, indices: list[int], wanted: frozenset[str], role: str) -> list[Sequence]:
    sequences = data.read(indices)
    missing = sorted(
        wanted - subjects_of(sequence.label for sequence in sequences), key=lambda x: (len(x), x)
    )
    count = f"only {len(wanted) - len(missing):,} of the {len(wanted):,}" if missing else f"{len(wanted):,}"
    frames = sum(len(sequence.frames) for sequence in sequences)
    console.print(f"Read {count} {role} subjects: {len(sequences):,} sequences, {frames:,} frames.")
    if missing:
        console.print(f"  Not in the data: {', '.join(map(repr, missing[:5]))}{', ...' * (len(missing) > 5)}")
    return sequences
