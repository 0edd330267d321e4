"""Opens a data set for training or evaluation: a store, or a source, which is a folder or an archive."""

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
from gaitformer.data.description import dataset_named
from gaitformer.data.folders import Archives
from gaitformer.data.labels import Labelling, Naming, Tree, label_tree
from gaitformer.data.partitions import subjects_of
from gaitformer.data.reading import Method, Reading
from gaitformer.data.scan import FindWalks, Found, describe_copies, scan, told_apart, without_links
from gaitformer.data.sequence import SIZE, Drop, Label, Sequence, people
from gaitformer.data.store import Store, is_store
from gaitformer.data.walk_files import DamagedFile, File, NotAWalk, is_video
from gaitformer.errors import InputError
from gaitformer.outputs import PathLike

MAX_FRAMES_IN_MEMORY = 2**22  # 16 GiB
_NAMED, _REASONS = 5, 40

Result = TypeVar("Result")


def default_workers() -> int:
    """One thread per core, up to 8. Only decoding and resizing release the GIL, so more gain little."""
    return min(8, cores())


def in_order(
    work: Callable[[int], Result], indices: Iterable[int], workers: int
) -> Generator[Result, None, None]:
    """Yield `work(index)` for each index in order, computed in threads that stay only a little ahead."""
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
    """A digest of a walk's file names, sizes and time stamps."""
    return hashlib.sha256(ascii((path, [file[:3] for file in files])).encode()).hexdigest()[:24]


class Source:
    """A folder or archive of walks: labelled when opened, read on demand, and used like a `Store`."""

    partition, split_given = None, False

    def __init__(
        self, path: Path, naming: Naming, archives: Archives, method: Method, find_walks: FindWalks | None
    ) -> None:
        result = scan(path, archives, naming.subject_level)
        if find_walks:
            find_walks(result)
        kept, links = without_links(result.sequences, [found.path for found in result.sequences])
        walks = [result.sequences[index] for index in kept]
        result.drops += links
        paths = told_apart([found.parts for found in walks], walks)
        tree = Tree(str(path), path.resolve().parts, paths, result.example())
        nothing = Labelling(dataset_named(naming.dataset), [])
        self.dataset, labels, _, note = label_tree(tree, naming, whole=True) if walks else nothing
        self.where, self.drops, self._method = str(path), result.drops, method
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
            lost = describe_drops([x for x in result.drops if is_video(x.path) and not x.is_spare])
            problem = f"{path}: expected {self.dataset.example}; found {result.example()}{hint}"
            raise InputError("\n".join([f"{path} has no usable walk.", *lost]) if lost else problem)
        self._notes = [note] * bool(note) + [f"  {line}" for line in result.notes]
        if not self.dataset.published:
            self._notes += describe_copies(self._found, [label.path for label in self.labels])

    def describe(self) -> str:
        subjects = people(self.labels)
        forms = sorted({"videos" if x.filmed else "images" if x.images else "arrays" for x in self._found})
        summary = (
            f"Found {self.dataset.title} as {' and '.join(forms)}: "
            f"{len(subjects):,} subjects ({some(subjects)}), {len(self.labels):,} sequences."
        )
        return "\n".join([summary, *self._notes])

    def fingerprint(self, index: int) -> str:
        return fingerprint(self._found[index].path, self._found[index].files())

    def stamps(self) -> list[str]:
        """Texts that change when any of the files does."""
        return list(map(self.fingerprint, range(len(self.labels))))

    def read_one(self, index: int, skip_damaged: bool = False) -> tuple[Reading, str]:
        """Return one sequence and its fingerprint. The paths of its drops are relative to the source."""
        found = self._found[index]
        files = found.files()
        try:
            reading = found.read(files, self.dataset, self._method)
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
    """Summarise what was left out: a line for each reason, with the first few paths."""
    groups: dict[tuple[str, str], list[Drop]] = {}
    for drop in drops:
        groups.setdefault((drop.what, drop.reason), []).append(drop)
    lines = []
    for (what, reason), group in sorted(groups.items()):
        count, named = sum(drop.number for drop in group), group[: 1 if what == "frame" else _NAMED]
        paths = ", ".join([drop.path for drop in named] + ["..."] * (len(group) > len(named)))
        lines.append(printable(f"  Left out {count:,} {what}{'s' * (count > 1)} ({reason}): {paths}"))
    more = len(lines) - _REASONS
    return [*lines[:_REASONS], f"  ... and for {more:,} more reasons"] if more > 0 else lines


Data = Store | Source


@contextmanager
def open_dataset(
    path: PathLike,
    name: str = "auto",
    subject_level: int | None = None,
    prefer: str = "auto",
    find_walks: FindWalks | None = None,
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
        source = Source(path, naming, archives, Method(), find_walks)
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
        console.print(f"  Not in the data: {', '.join(map(repr, missing[:5]))}{', ...' * (len(missing) > 5)}")
    return sequences
