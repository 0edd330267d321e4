"""One walk: who it is, and its frames."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gaitformer.config.model import FRAME_HEIGHT, FRAME_WIDTH

SIZE = FRAME_HEIGHT
MARGIN = (SIZE - FRAME_WIDTH) // 2  # the columns on each side that the model does not see

# Folder names that give sequences a role, and name no person
GALLERY = re.compile("gallery", re.I)
UNLABELLED = re.compile("probes?|quer(y|ies)|distractors?|unknown|unlabell?ed", re.I)

Parts = tuple[str, ...]  # a path, a name for each folder


class Label(NamedTuple):
    subject: str
    condition: str
    view: str
    path: str = ""  # within the source

    @property
    def key(self) -> str:
        """Its name in a partition file. Conditions contain hyphens, so keys are compared and never split."""
        return "-".join(filter(None, self[:3]))


@dataclass(frozen=True, slots=True)
class Sequence:
    label: Label
    frames: NDArray[np.uint8]  # [T, 64, 64], white on black
    frame_numbers: NDArray[np.int64]  # [T], rising from 0; a missing frame leaves a gap


class Drop(NamedTuple):
    """Something that was left out."""

    what: str  # frame, file, link, sequence or folder; with "spare" in front if no walk is lost with it
    reason: str
    path: str
    number: int = 1  # of files, where the path is a pattern such as walk/*.txt

    @property
    def is_spare(self) -> bool:
        return self.what.startswith("spare")

    @property
    def shown(self) -> str:
        return self.path if self.number == 1 else f"{self.path} ({self.number:,} files)"


def clean_name(name: str) -> str:
    """One spelling for a name that macOS stores decomposed, and a printable one for stray bytes."""
    return unicodedata.normalize("NFC", name).encode(errors="backslashreplace").decode()


def subject_id(name: str) -> str:
    """What makes two names the same subject. Spreadsheets turn 001 into 1, and have other spaces."""
    name = " ".join(clean_name(name).split())
    return (name.lstrip("0") or "0") if name.isdecimal() else name


def is_person(subject: str) -> bool:
    """False for an empty subject, and for a stand-in such as "probe"."""
    return bool(subject) and not (UNLABELLED.fullmatch(subject) or GALLERY.fullmatch(subject))


def people(labels: Iterable[Label]) -> list[str]:
    """The sorted names of the people in `labels`."""
    return sorted(filter(is_person, {label.subject for label in labels}))
