"""A pickle tree: <subject>/<condition>/<view>/<view>.pkl, each one array of aligned frames."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gaitformer.configs.schema import subject_numbers
from gaitformer.data.pickles import read_array
from gaitformer.data.sequence import Sequence, clean_aligned
from gaitformer.errors import InputError

_LAYOUT = "<subject>/<condition>/<view>/<view>.pkl, such as 001/nm-01/090/090.pkl"


@dataclass(frozen=True)
class Entry:
    subject: str
    condition: str
    view: str
    path: Path


def find_entries(root: Path, subjects: str, role: str) -> list[Entry]:
    """List the sequences of a range of subjects without reading them. `role` names the range in errors."""
    if not root.is_dir():
        problem = "is not a folder" if root.exists() else "does not exist"
        raise InputError(f"{root} {problem}; expected a folder holding {_LAYOUT}")
    wanted = subject_numbers(subjects)
    entries: list[Entry] = []
    seen: dict[int, Path] = {}
    for subject in _folders(root):
        if not subject.name.isdecimal() or int(subject.name) not in wanted:
            continue
        if (twin := seen.setdefault(int(subject.name), subject)) != subject:
            raise InputError(f"{twin} and {subject} are the same subject number")
        for view in (view for condition in _folders(subject) for view in _folders(condition)):
            files = [path for path in _visible(view) if path.suffix.lower() == ".pkl"]
            if not files and (nested := next(view.glob("*/*.pkl"), None)):
                raise InputError(f"expected {_LAYOUT}; found {nested.relative_to(root).as_posix()}")
            if len(files) > 1:
                raise InputError(f"{view} holds {len(files)} pickles; expected one, of silhouettes")
            entries += [Entry(subject.name, view.parent.name.lower(), view.name, path) for path in files]
    if not entries:
        raise InputError(
            f"{root} holds none of the {role} subjects ({subjects}): "
            f"expected {_LAYOUT}; found {_example(root)}"
        )
    return entries


def read_entries(entries: Iterable[Entry]) -> tuple[list[Sequence], list[Path]]:
    """Read sequences into memory. Also returns the files left out because they have no frame with a body."""
    sequences, blank = [], []
    for entry in entries:
        array = read_array(entry.path)
        try:
            frames, numbers = clean_aligned(array)
        except InputError as error:
            raise InputError(f"{entry.path}: {error}") from None
        if len(frames):
            sequences.append(Sequence(entry.subject, entry.condition, entry.view, frames, numbers))
        else:
            blank.append(entry.path)
    return sequences, blank


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def _folders(folder: Path) -> list[Path]:
    return [path for path in _visible(folder) if path.is_dir()]


def _example(root: Path) -> str:
    path = root
    for _ in range(8):
        if not path.is_dir() or not (children := _folders(path) or _visible(path)):
            break
        path = children[0]
    return "an empty folder" if path == root else path.relative_to(root).as_posix()
