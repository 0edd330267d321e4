"""The basic types: a sequence (one walk), its label, and a record of something that was left out."""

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
    """Who walks, in which condition and at which view. `path` is where the sequence lies in its source."""

    subject: str
    condition: str
    view: str
    path: str = ""

    @property
    def key(self) -> str:
        """The sequence's name in a partition file. A condition may contain hyphens, so never split a key."""
        return "-".join(filter(None, self[:3]))


@dataclass(frozen=True, slots=True)
class Sequence:
    """One walk's aligned frames."""

    label: Label
    frames: NDArray[np.uint8]  # [T, 64, 64], white on black
    frame_numbers: NDArray[np.int64]  # [T], rising from 0; a missing frame leaves a gap


class Filmed(NamedTuple):
    """What is known of a walk that was found in a video."""

    start: float  # seconds
    end: float
    left_out: dict[str, int]  # frames, by their reason
    unsure: bool  # whether it may be a bystander's: the video shows several people, and none was chosen


class Drop(NamedTuple):
    """Something that was left out of the data, and why."""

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
    """Normalise a file name: compose the accents that macOS stores apart, and escape invalid bytes."""
    return unicodedata.normalize("NFC", name).encode(errors="backslashreplace").decode()


def subject_id(name: str) -> str:
    """The form in which subject names are compared: 001 equals 1, and all white space is alike."""
    name = " ".join(clean_name(name).split())
    return (name.lstrip("0") or "0") if name.isdecimal() else name


def is_person(subject: str) -> bool:
    """Whether a subject names someone, and is not empty or a stand-in such as "probe"."""
    return bool(subject) and not (UNLABELLED.fullmatch(subject) or GALLERY.fullmatch(subject))


def people(labels: Iterable[Label]) -> list[str]:
    """The sorted names of the people in `labels`."""
    return sorted(filter(is_person, {label.subject for label in labels}))
