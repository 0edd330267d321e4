"""Appends sequences to an unfinished store so that a kill, at any moment, loses only the last seconds."""

import json
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from gaitformer.data.reading import Reading
from gaitformer.data.sequence import SIZE, Drop
from gaitformer.data.store import FRAMES, JOURNAL, NUMBER_TYPE, NUMBERS

_COMMIT_SECONDS = 2


class Entry(NamedTuple):
    fingerprint: str
    length: int
    drops: list[Drop]
    cleaned: int = 0  # frames that clean-up changed


class Journal(ExitStack):
    """Its first line holds `settings`, and each further line an entry whose frames are on disk.

    Opening it keeps the entries from the start that `is_current` accepts, and cuts off everything else.
    """

    def __init__(
        self, folder: Path, settings: dict[str, Any], is_current: Callable[[int, str], bool]
    ) -> None:
        super().__init__()
        self._log, self._frames, self._numbers = (
            self.enter_context((folder / name).open("a+b")) for name in (JOURNAL, FRAMES, NUMBERS)
        )
        header = _line(settings)
        self.entries: list[Entry] = []
        self._log.seek(0)
        kept_bytes = len(header) if self._log.readline() == header else 0
        sizes = [os.fstat(file.fileno()).st_size for file in (self._frames, self._numbers)]
        frames, on_disk = 0, min(sizes[0] // SIZE**2, sizes[1] // NUMBER_TYPE.itemsize)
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
        self._numbers.truncate(frames * NUMBER_TYPE.itemsize)

    def append(self, reading: Reading, fingerprint: str) -> None:
        self._frames.write(reading.frames.tobytes())
        self._numbers.write(reading.numbers.astype(NUMBER_TYPE).tobytes())
        self.entries.append(Entry(fingerprint, len(reading.frames), reading.drops, reading.cleaned))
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
    """None for a line that a kill cut short."""
    try:
        fingerprint, length, drops, *cleaned = json.loads(line)
    except ValueError:
        return None
    return (
        Entry(fingerprint, length, [Drop(*drop) for drop in drops], *cleaned)
        if line.endswith(b"\n")
        else None
    )
