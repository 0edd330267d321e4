"""A dataset as its owner holds it, read in parallel."""

import hashlib
import os
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np

from gaitformer.console import console, counting, track
from gaitformer.data.archives import Archives
from gaitformer.data.files import DamagedFile, File
from gaitformer.data.layouts import LAYOUTS, is_never_aligned, label_sequences, people
from gaitformer.data.reading import Method, Reading, read_files
from gaitformer.data.scan import scan
from gaitformer.data.sequence import SIZE, Drop, Sequence
from gaitformer.errors import InputError

MAX_FRAMES_IN_MEMORY = 2**22  # 16 GiB
_NAMED = 5

Result = TypeVar("Result")


def default_workers() -> int:
    """Decoding and resizing run outside Python's lock, but the rest does not, so more threads gain little."""
    return min(8, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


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
    partition = None

    def __init__(
        self, path: Path, dataset: str, archives: Archives, align: bool = False, prefer: str | None = None
    ) -> None:
        with counting(f"Looking through {path}") as progress:
            found = scan(path, archives, progress)
        self.name, labelled = label_sequences(found, dataset, prefer)
        self.where, self.drops, self._align = str(path), found.drops, align
        self.labels, self._found = [label for label, _ in labelled], [item for _, item in labelled]

    def describe(self) -> str:
        subjects = people(self.name, self.labels)
        forms = sorted({"images" if found.images else "arrays" for found in self._found})
        names = ", ".join(subjects if len(subjects) < 4 else [*subjects[:2], "...", subjects[-1]])
        return (
            f"Found {LAYOUTS[self.name].title} as {' and '.join(forms)}: "
            f"{len(subjects):,} subjects ({names}), {len(self.labels):,} sequences."
        )

    def fingerprint(self, index: int) -> str:
        return fingerprint(self._found[index].path, self._found[index].files())

    def read_one(self, index: int, skip_damaged: bool = False) -> tuple[Reading, str]:
        """A sequence, with its drops' paths within the source; and its fingerprint."""
        found = self._found[index]
        files = found.files()
        try:
            method = Method(
                self._align or is_never_aligned(self.name, found), published=self.name != "custom"
            )
            reading = read_files(found.where, files, method)
        except DamagedFile as error:
            if not skip_damaged:
                raise InputError(f"{error}. Remove it, or let `gaitformer prepare` skip it") from None
            drop = Drop("file", str(error).rpartition(": ")[2], files[0].name)
            reading = Reading(np.zeros((0, SIZE, SIZE), np.uint8), np.zeros(0, np.int64), [drop])
        drops = [drop._replace(path=f"{found.folder}/{drop.path}") for drop in reading.drops]
        if not len(reading.frames):
            drops.append(Drop("sequence", "no usable frame", found.path))
        return reading._replace(drops=drops), fingerprint(found.path, files)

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
    lines = []
    for (what, reason), count in sorted(Counter(drop[:2] for drop in drops).items()):
        paths = [drop.path for drop in drops if drop[:2] == (what, reason)][
            : 1 if what == "frame" else _NAMED
        ]
        more = ", ..." if count > len(paths) else ""
        lines.append(f"  Left out {count:,} {what}{'s' * (count > 1)} ({reason}): {', '.join(paths)}{more}")
    return lines
