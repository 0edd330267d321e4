"""`gaitformer.prepare` aligns a source and writes it as a store. It can be stopped and continued."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gaitformer.config.split import SplitConfig
from gaitformer.data import store
from gaitformer.data.finder import Finder
from gaitformer.data.footage import Videos, Walks
from gaitformer.data.labels import Naming
from gaitformer.data.partitions import Partition, choose_split, listed_people, subject_ids, subjects_of
from gaitformer.data.scan import describe_drops
from gaitformer.data.source import Source, describe_losses
from gaitformer.errors import InputError
from gaitformer.masks.reading import Method, Reading
from gaitformer.masks.sequence import SIZE, Drop, Label, people
from gaitformer.runtime.console import console, duration, track
from gaitformer.runtime.cores import in_order
from gaitformer.runtime.outputs import LOCK, PathLike, csv_bytes, lock_folder, write_atomically
from gaitformer.video.segmenters import Choice

_COMMIT_SECONDS = 2

_SETTINGS = {
    "dataset": "another data set",
    "subject_level": "another --subject-level",
    "align": "another choice of --align",
    "clean": "another choice of --no-clean",
    "axes": "another --axes",
    "partition": "another partition",
    "source": "another source",
}


class Entry(NamedTuple):
    """One sequence in the journal. The fingerprint changes when the sequence's files do."""

    fingerprint: str
    length: int
    drops: list[Drop]
    cleaned: int = 0  # frames that clean-up changed
    losses: tuple[str, ...] = ()  # as in `Reading`


class Journal(ExitStack):
    """Appends sequences to an unfinished store, so that a kill loses only the last few seconds of work.

    The journal file's first line holds `settings`, and each further line an entry whose frames are safely on
    disk. On opening, entries are kept up to the first that `is_current` rejects, and everything after that is
    cut off.
    """

    def __init__(
        self, folder: Path, settings: dict[str, Any], is_current: Callable[[int, str], bool]
    ) -> None:
        super().__init__()
        self._log, self._frames, self._numbers = (
            self.enter_context((folder / name).open("a+b"))
            for name in (store.JOURNAL, store.FRAMES, store.NUMBERS)
        )
        header = _line(settings)
        self.entries: list[Entry] = []
        self._log.seek(0)
        kept_bytes = len(header) if self._log.readline() == header else 0
        sizes = [os.fstat(file.fileno()).st_size for file in (self._frames, self._numbers)]
        frames, on_disk = 0, min(sizes[0] // SIZE**2, sizes[1] // store.NUMBER_TYPE.itemsize)
        for line in self._log if kept_bytes else ():
            entry = _parse(line)
            if (
                not entry
                or frames + entry.length > on_disk
                or not is_current(len(self.entries), entry.fingerprint)
            ):
                break
            self.entries.append(entry)
            kept_bytes, frames = kept_bytes + len(line), frames + entry.length

        self._log.seek(0)
        self._log.truncate(kept_bytes)
        self._pending = [] if kept_bytes else [header]
        self.commit()
        self._frames.truncate(frames * SIZE**2)
        self._numbers.truncate(frames * store.NUMBER_TYPE.itemsize)

    def append(self, reading: Reading, fingerprint: str) -> None:
        self._frames.write(reading.frames.tobytes())
        self._numbers.write(reading.numbers.astype(store.NUMBER_TYPE).tobytes())
        self.entries.append(
            Entry(fingerprint, len(reading.frames), reading.drops, reading.cleaned, reading.losses)
        )
        self._pending.append(_line(self.entries[-1]))
        if time.monotonic() > self._committed + _COMMIT_SECONDS:
            self.commit()

    def commit(self) -> None:
        for file in (self._frames, self._numbers, self._log):
            if file is self._log:
                file.writelines(self._pending)
            file.flush()
            os.fsync(file.fileno())
        self._pending, self._committed = [], time.monotonic()


def _line(content: Any) -> bytes:
    return json.dumps(content).encode() + b"\n"


def _parse(line: bytes) -> Entry | None:
    """Read one line of the journal. None if a kill cut it short."""
    try:
        fingerprint, length, drops, *rest = json.loads(line)
    except ValueError:
        return None
    entry = Entry(fingerprint, length, [Drop(*drop) for drop in drops], *rest)
    return entry if line.endswith(b"\n") else None


def prepare(
    source: PathLike,
    dest: PathLike,
    *,
    dataset: str = "auto",
    subject_level: int | None = None,
    partition: PathLike | None = None,
    test_share: float | None = None,
    seed: int | None = None,
    align: bool = False,
    clean: bool = True,
    axes: str = "",
    workers: int | None = None,
    walks: Walks = None,
    segmenter: Choice = "background",
) -> Path:
    """Align a data set into a store, which `train` and `evaluate` open at once. This is `gaitformer prepare`.

    Calling it again continues an unfinished store, and leaves a finished one as it is.

    Args:
        source: A folder, or a zip or tar archive, of silhouettes or videos. It is only read.
        dest: A new or empty folder for the store.
        dataset: The data set's name. By default it is recognised from the folder names.
        subject_level: How deep the subjects' folders lie in `source`: 1 for its entries, 2 for theirs.
        partition: A JSON or CSV file that lists the training and the test subjects.
        test_share, seed: Without an official split, the share of subjects to test (0.3) and its seed (0).
        align: Also align frames that look aligned already.
        clean: Remove specks, borders and other blobs. Public benchmarks are never cleaned.
        axes: The order of each array's axes, as in `read_sequence`.
        workers: The number of threads. By default one for each core, up to 8.
        walks: Of each video with several people, the numbers of the walks meant, as in {video: [1, 3]}.
        segmenter: As in `segment`.

    Returns:
        The store's path.

    Example:
        store = gaitformer.prepare("GaitDatasetB-silh.zip", "data/casia-b")
    """
    source, dest, started = Path(source), Path(dest), time.monotonic()
    config = SplitConfig(dataset, partition=str(partition or ""), test_share=test_share, seed=seed)
    naming = Naming(dataset, subject_level, people=listed_people(partition))
    finder = Finder(naming, Method(align, clean, axes), Videos(segmenter, walks), whole=True, scratch=dest)
    with _destination(source, dest), finder:
        found = Source(source, finder)
        console.print(found.describe())
        has_split = partition or not found.dataset.needs_partition
        split = choose_split(found.dataset, found.labels, config, None) if has_split else None
        if partition and split and not subjects_of(found.labels) & (split.train | split.test):
            raise InputError(f"{partition} names none of the subjects in {source}")
        settings = {"format_version": store.FORMAT_VERSION, "dataset": found.dataset.name, "align": align}
        settings |= {"clean": clean and not found.dataset.published, "subject_level": subject_level}
        settings |= {"axes": axes} if axes else {}
        manifest = settings | {"partition": split and split.to_json()}
        manifest["split_given"] = config != SplitConfig(dataset)
        if (dest / store.MANIFEST).exists():
            _check_same(found, dest, manifest)
            console.print(f"{dest} already holds this source, whole.")
            return dest
        entries = _fill(found, dest, settings, workers)
        labels, drops = _finish(found, dest, entries, manifest)

    frames, subjects = sum(entry.length for entry in entries), subject_ids(people(labels))
    lines = [
        f"Prepared {dest} in {duration(time.monotonic() - started)}: "
        f"{len(subjects):,} subjects, {len(labels):,} sequences, {frames:,} frames.",
        _describe_split(split, subjects),
        *describe_drops(drops),
        f"  All are listed in {dest / store.DROPPED}" if drops else "  Nothing was left out.",
        *describe_losses(text for entry in entries for text in entry.losses),
    ]
    if cleaned := [entry.cleaned for entry in entries if entry.cleaned]:
        counts = f"{sum(cleaned):,} frames of {len(cleaned):,} sequences"
        lines.append(f"  Removed specks, borders or other blobs from {counts}.")
    console.print("\n".join(lines))
    return dest


@contextmanager
def _destination(source: Path, dest: Path) -> Iterator[None]:
    """Check, create and lock the store's folder. A new folder that stays empty is removed again."""
    if dest.resolve().is_relative_to(source.resolve()):
        raise InputError(f"{dest} lies within the source, which is never written to; choose another folder")
    if store.is_store(source):
        raise InputError(f"{source} is a store already; pass it to train or eval as --data")

    def is_empty() -> bool:
        return dest.is_dir() and {path.name for path in dest.iterdir()} <= {LOCK}

    is_new = not dest.exists()
    if not (is_new or is_empty() or any((dest / name).exists() for name in (store.MANIFEST, store.JOURNAL))):
        raise InputError(f"{dest} exists and is not an empty folder or a store; choose another folder")
    dest.mkdir(parents=True, exist_ok=True)
    try:
        with lock_folder(dest):
            yield
    finally:
        if is_new and is_empty():
            with suppress(OSError):
                (dest / LOCK).unlink(missing_ok=True)
                dest.rmdir()


def _digest(fingerprints: Iterable[str]) -> str:
    return hashlib.sha256("".join(fingerprints).encode()).hexdigest()


def _check_same(source: Source, dest: Path, manifest: dict[str, Any]) -> None:
    """Refuse a finished store that was made from another source, or with other options."""
    wanted = manifest | {"source": _digest(map(source.fingerprint, range(len(source.labels))))}
    stored = {"clean": False} | store.Store(dest).manifest  # release 0.3.0 had no clean-up
    for key, difference in _SETTINGS.items():
        if stored.get(key) != wanted.get(key):
            raise InputError(f"{dest} already holds a store with {difference}; choose another folder")
    (dest / store.JOURNAL).unlink(missing_ok=True)


def _fill(source: Source, dest: Path, settings: dict[str, Any], workers: int | None) -> list[Entry]:
    """Read and append every sequence that the store does not hold yet."""
    count = len(source.labels)
    with Journal(
        dest, settings, lambda index, mark: index < count and source.fingerprint(index) == mark
    ) as journal:
        if journal.entries:
            console.print(f"Resuming after {len(journal.entries):,} sequences.")
        left = range(len(journal.entries), count)
        with closing(in_order(partial(source.read_one, skip_damaged=True), left, workers)) as readings:
            for _, (reading, fingerprint) in zip(track(left, "Aligning"), readings, strict=True):
                journal.append(reading, fingerprint)
        journal.commit()
        return journal.entries


def _finish(
    source: Source, dest: Path, entries: list[Entry], manifest: dict[str, Any]
) -> tuple[list[Label], list[Drop]]:
    """Write the index and the list of drops, and last the manifest, which marks the store as finished."""
    drops = source.drops + [drop for entry in entries for drop in entry.drops]
    labels = [label for label, entry in zip(source.labels, entries, strict=True) if entry.length]
    if not labels:
        raise InputError("\n".join([f"{source.where} has no usable frame.", *describe_drops(drops)]))
    lengths = [entry.length for entry in entries if entry.length]
    index = dict(zip(Label._fields, zip(*labels, strict=True), strict=True)) | {"length": lengths}
    manifest = manifest | {"frames": sum(lengths), "source": _digest(entry.fingerprint for entry in entries)}
    write_atomically(dest / store.INDEX, json.dumps(index).encode())
    write_atomically(
        dest / store.DROPPED,
        csv_bytes([("what", "reason", "path"), *((x.what, x.reason, x.shown) for x in drops)]),
    )
    write_atomically(dest / store.MANIFEST, json.dumps(manifest, indent=1).encode() + b"\n")
    (dest / store.JOURNAL).unlink()
    return labels, drops


def _describe_split(partition: Partition | None, present: frozenset[str]) -> str:
    if partition is None:
        return "  It has no split yet: give --partition FILE to train and eval."
    train, test = len(present & partition.train), len(present & partition.test)
    others = len(present - partition.train - partition.test)
    unused = f", and {others:,} in neither" if others else ""
    return f"  {train:,} training and {test:,} test subjects{unused}, by {partition.origin}."
