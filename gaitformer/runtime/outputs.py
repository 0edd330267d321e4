"""Writes files safely: whole or not at all, and never over an input or a file of another kind.

A file's kind is told by its content, because a suffix says little: masks and embeddings are both .npz.
"""

import csv
import io
import json
import os
import secrets
import stat
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from filelock import FileLock, Timeout

from gaitformer.errors import InputError, needs_extra

PLOT_MAKER = "GaitFormer plot"  # in a figure's metadata
PAGE_MAKER = "GaitFormer inspect"
SUBMISSION_TABLE = "submission.csv"
_MAX_TEXT_BYTES = 2**30
_MATPLOTLIB_STARTS = (b"\x89PNG", b"%PDF-1.4\n%\xac\xdc \xab\xba", b"<?xml")

LOCK = ".lock"
_UNFINISHED = ".gaitformer-{}.partial"


PathLike = str | os.PathLike[str]


class Kind(NamedTuple):
    """A kind of output file: its name for messages, and a test for an existing file of that kind."""

    title: str
    recognise: Callable[[Path], bool]


def json_with(*keys: str) -> Callable[[Path], bool]:
    """Make a test for a JSON file of ours that has these keys."""

    def recognise(path: Path) -> bool:
        try:
            content = path.stat().st_size <= _MAX_TEXT_BYTES and json.loads(path.read_bytes())
        except (ValueError, RecursionError):
            return False
        return isinstance(content, dict) and content.keys() >= {"format_version", *keys}

    return recognise


def _csv_with(*columns: str) -> Callable[[Path], bool]:
    def recognise(path: Path) -> bool:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return set(next(csv.reader([file.readline(2**12)]))) >= set(columns)

    return recognise


def _zip_members(path: Path) -> set[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return set(archive.namelist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return set()


def holds_embeddings(path: Path) -> bool:
    """Whether this is an embeddings file. A truncated .npz counts, so that reading it reports the damage."""
    if path.suffix.lower() != ".npz" or not path.is_file():
        return False
    return not (members := _zip_members(path)) or "embeddings.npy" in members


def _is_embeddings(path: Path) -> bool:
    return _zip_members(path) >= {"embeddings.npy", "subjects.npy", "sampling.npy", "format_version.npy"}


def _is_exported_model(path: Path) -> bool:
    with needs_extra("export"):
        import onnx
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        return False
    return {entry.key for entry in model.metadata_props} >= {"format_version", "weights", "sampling"}


def _is_page(path: Path) -> bool:
    with path.open("rb") as file:
        return PAGE_MAKER.encode() in file.read(256)


def _is_plot(path: Path) -> bool:
    """Whether `plot` wrote this file. A paper that includes a figure has other first bytes."""
    content = path.read_bytes()
    return content.startswith(_MATPLOTLIB_STARTS) and PLOT_MAKER.encode() in content


EMBEDDINGS = Kind("an embeddings file of `embed` or `eval`", _is_embeddings)
SCORES_JSON = Kind("a JSON result of `eval` or `score`", json_with("protocol"))
SCORES_CSV = Kind("a CSV result of `eval` or `score`", _csv_with("protocol", "sampling", "test_subjects"))
SUBMISSION = Kind("a submission of `eval` or `score`", lambda path: _zip_members(path) == {SUBMISSION_TABLE})
ANSWERS = Kind("a result of `identify`", json_with("probes", "gallery", "threshold"))
COMPLEXITY = Kind("a result of `complexity`", json_with("counts", "models"))
ABLATION_JSON = Kind("a JSON result of `ablate`", json_with("config", "rank1"))
ABLATION_CSV = Kind("a CSV result of `ablate`", _csv_with("variant", "probe", "deviation"))
ABLATION_RECORD = Kind("the record of a variant of `ablate`", json_with("data", "config"))
MODEL = Kind("a model that `export` wrote", _is_exported_model)
PAGE = Kind("a page that `inspect` wrote", _is_page)
PLOT = Kind("a figure that `plot` drew", _is_plot)


def check_outputs(outputs: Mapping[Kind, PathLike | None], inputs: Iterable[PathLike | None] = ()) -> None:
    """Check, before the work starts, that every output can safely be written. Paths of None are skipped."""
    taken = {_identity(Path(x)): "one of the inputs, so it is not overwritten" for x in inputs if x}
    for kind, given in outputs.items():
        if given and not ((path := Path(given)).is_fifo() or path.is_char_device()):
            if problem := taken.get(identity := _identity(path)):
                raise InputError(f"{path} is {problem}; each result needs a file of its own")
            taken[identity] = "named for two results"
            _check_replaceable(path, kind)


@contextmanager
def writing(path: PathLike, kind: Kind) -> Iterator[IO[bytes]]:
    """Open an output that the user named. It appears at `path` whole, or not at all."""
    check_outputs({kind: path})
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with replacing(Path(path)) as file:
        yield file


def write_output(path: PathLike, kind: Kind, content: bytes) -> None:
    with writing(path, kind) as file:
        file.write(content)


def _identity(path: Path) -> object:
    """A value that is equal for all the names and links of one file."""
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else os.path.realpath(path)


def _check_replaceable(path: Path, kind: Kind) -> None:
    if path.exists():
        if not path.is_file() or (path.stat().st_size and not kind.recognise(path)):
            raise InputError(f"{path} exists and is not {kind.title}, so it is not overwritten")
        if not os.access(path, os.W_OK):
            raise InputError(f"{path} is write-protected, so it is not overwritten")
    elif (target := Path(os.path.realpath(path))).is_symlink():
        raise InputError(f"{target} is a loop of links")
    folder = next(parent for parent in Path(os.path.realpath(path)).parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"{path} cannot be written: {folder} is not a folder that you can write to")


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path`, and takes its permissions, once it is completely written.

    For a path that the user named, use `writing`, which also checks what it would replace.
    """
    if path.exists() and not path.is_file():  # a pipe or a device, such as /dev/stdout
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()  # a link stays a link
    earlier = path.stat() if path.exists() else None
    unfinished = path.with_name(_UNFINISHED.format(_tag(path) + secrets.token_hex(8)))
    try:
        # A private file's successor is never readable by others, not even while it is written.
        with open(unfinished, "xb", opener=partial(os.open, mode=0o600 if earlier else 0o666)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if earlier:
            _copy_permissions(earlier, unfinished)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _copy_permissions(earlier: os.stat_result, path: Path) -> None:
    """Copy the owner and the mode as far as allowed. Only root may give a file away."""
    now = path.stat()
    if (now.st_uid, now.st_gid) != (earlier.st_uid, earlier.st_gid):
        with suppress(PermissionError):
            os.chown(path, -1, earlier.st_gid)
            os.chown(path, earlier.st_uid, -1)
    if now.st_mode != earlier.st_mode:
        path.chmod(stat.S_IMODE(earlier.st_mode))


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Keep other jobs from writing to the folder. The lock is freed however this process ends."""
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"another job is writing to {folder}") from None
    try:
        for leftover in folder.glob(_UNFINISHED.format("*")):  # of a job that was killed
            leftover.unlink()
        yield
    finally:
        lock.release()


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Wait for other jobs that change this file, and remove the half-written copies of killed ones."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".gaitformer-{_tag(path)}{LOCK}")):
        for leftover in path.parent.glob(_UNFINISHED.format(_tag(path) + "*")):
            leftover.unlink()
        yield


def _tag(path: Path) -> str:
    """Return a short hash of the file's name, which may itself be too long to add a suffix to."""
    return f"{zlib.crc32(os.fsencode(path.name)):08x}"


def csv_bytes(rows: Iterable[Iterable[object]], encoding: str = "utf-8-sig") -> bytes:
    """Encode rows as CSV. Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [
            f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell
            for cell in row
        ]
        for row in rows
    )
    return text.getvalue().encode(encoding)
