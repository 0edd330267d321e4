"""The errors that the command line reports in a line or two, with no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class GaitFormerError(Exception):
    """Something that the user can act on. The message names the cause."""

    status = 1


class InputError(GaitFormerError, ValueError):
    """A setting, file or folder cannot be used."""


class UnknownSetting(InputError):
    def __init__(self, name: str, hint: str) -> None:
        super().__init__(f"unknown setting {name!r}; {hint}")
        self.name = name


class Disagreement(GaitFormerError):
    """A faster way to compute something does not give the plain way's result."""


class CannotCapture(GaitFormerError):
    """Some work cannot be recorded as a CUDA graph. The message is the reason, to follow "since"."""


class TrainingError(GaitFormerError, RuntimeError):
    """Training cannot give a right result, and has stopped."""


class NotFinite(TrainingError):
    """A loss or a weight has become NaN or infinite."""


class SomeSkipped(GaitFormerError):
    """The results are written, but some of the input is not in them."""

    status = 3


class Stopped(GaitFormerError):
    """A signal has ended training, after a save."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.status = 128 + signal_number


def check_format(path: object, found: object, known: object) -> None:
    """Refuse a stored file or folder whose format version this release does not know."""
    if str(found) != str(known):
        raise InputError(f"{path} has format {found}, and this release reads format {known}: upgrade")


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Put this around the import of an optional library, to tell the user which extra installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise GaitFormerError(
            f'this needs {error.name}: in a clone of the project, run pip install ".[{extra}]"'
        ) from None


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Put the name of the file or the part that is at fault before the message of an InputError."""
    try:
        yield
    except InputError as error:
        error.args = (f"{culprit}: {error}",)
        raise


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise torch's out-of-memory errors without importing it. On a CPU, only their text shows it."""
    return (
        type(error).__name__ == "OutOfMemoryError"
        or isinstance(error, MemoryError)
        or "DefaultCPUAllocator" in str(error)
    )


def check_exists(*paths: Path | None) -> None:
    """Raise InputError for a path that does not exist. None is skipped."""
    for path in paths:
        if path and not path.exists():
            raise InputError(f"{path} does not exist")
