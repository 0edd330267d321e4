"""Lets a command finish and write its files after its output has been closed, as `| head` does."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO


class Stream:
    """Wraps an output stream. After the first failed write, it discards all further text."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream  # None if it was closed from the start
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(lambda stream: stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(lambda stream: stream.flush())

    def _attempt(self, action: Callable[[TextIO], object]) -> None:
        if self._stream is None or self.error:
            return
        try:
            action(self._stream)
        except OSError as error:
            self.error = error
            with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())  # Python flushes it once more at exit


@contextmanager
def outliving_the_terminal() -> Iterator[Stream]:
    """Wrap both output streams. Yield standard output, whose `error` says whether text was lost."""
    with redirect_stdout(Stream(sys.stdout)) as output, redirect_stderr(Stream(sys.stderr)):
        yield output
