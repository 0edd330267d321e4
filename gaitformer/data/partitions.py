"""Decides who is trained on and who is tested, and reads the partition files (JSON or CSV) that say so."""

import csv
import hashlib
import io
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gaitformer.config.split import SplitConfig, subject_numbers
from gaitformer.data.description import Dataset
from gaitformer.errors import InputError
from gaitformer.masks.sequence import Label, clean_name, is_person, people, subject_id
from gaitformer.runtime.outputs import PathLike

_MAX_FILE_BYTES = 2**25
_TITLE_ROWS = 20  # the header lies within these
_KEYS = ("TRAIN_SET", "TEST_SET", "PROBE_SET", "GALLERY_SET")

_SEEDED = "a share of {:g} for testing, with seed {}"
DEFAULT_ORIGIN = _SEEDED.format(SplitConfig.DEFAULT_TEST_SHARE, 0)


@dataclass(frozen=True)
class Partition:
    """A split of the subjects. `origin` says where it came from, for messages and results.

    `train` and `test` hold subject ids. `probes` and `gallery`, if given, hold the keys of test sequences.
    """

    origin: str
    train: frozenset[str]
    test: frozenset[str]
    probes: frozenset[str] | None = None
    gallery: frozenset[str] | None = None

    def __post_init__(self) -> None:
        if shared := self.train & self.test:
            raise InputError(
                f"subject {min(shared)} is among both the training and the test subjects ({self.origin})"
            )
        if shared := (self.probes or frozenset()) & (self.gallery or frozenset()):
            raise InputError(f"{min(shared)} is both a probe and in the gallery ({self.origin})")

    def to_json(self) -> dict[str, Any]:
        sets = zip(_KEYS, (self.train, self.test, self.probes, self.gallery), strict=True)
        return {"origin": self.origin} | {key: sorted(names) for key, names in sets if names is not None}


def subject_ids(names: Iterable[object]) -> frozenset[str]:
    return frozenset(subject_id(str(name)) for name in names)


def read_partition(path: Path) -> Partition:
    if not path.is_file():
        raise InputError(f"{path} is not a file; expected a partition file, in JSON or CSV")
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise InputError(f"{path} is over {_MAX_FILE_BYTES >> 20} MiB, too large for a partition file")
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content)).strip()
        if text.startswith(("{", "[")) or path.suffix.lower() == ".json":
            return from_json(json.loads(text, object_pairs_hook=_without_repeats), path.name)
        return _from_table(text, path.name)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not text in UTF-8 or UTF-16; save it as JSON or as CSV UTF-8") from None
    except (ValueError, csv.Error, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None


def listed_people(path: PathLike | None) -> frozenset[str]:
    """Return everyone whom the partition file at `path` lists, or nobody if there is no file."""
    if not path:
        return frozenset()
    partition = read_partition(Path(path))
    return partition.train | partition.test


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise InputError("a key is given twice")
    return dict(pairs)


def from_json(content: Any, origin: str) -> Partition:
    if not isinstance(content, dict) or not set(_KEYS[:2]) <= content.keys():
        raise InputError("expected TRAIN_SET and TEST_SET, each a list of subjects")
    for key, names in content.items():
        if key not in _KEYS and re.search("probe|gallery", key, re.IGNORECASE):
            raise InputError(f"unknown key {key!r}; expected {', '.join(_KEYS)}")
        if key in _KEYS and not (isinstance(names, list) and all(type(name) in (str, int) for name in names)):
            raise InputError(f"{key} must be a list of names")
    probes, gallery = (
        frozenset(clean_name(str(name).strip()) for name in content[key]) if key in content else None
        for key in _KEYS[2:]
    )
    origin = str(content.get("origin", origin))
    return Partition(
        origin, subject_ids(content["TRAIN_SET"]), subject_ids(content["TEST_SET"]), probes, gallery
    )


def _from_table(text: str, origin: str) -> Partition:
    """Read a table like OU-MVLP's ID_list.csv: a column of training subjects, and one of test subjects."""
    readers = (csv.reader(io.StringIO(text, None), delimiter=mark, skipinitialspace=True) for mark in ",;\t|")
    tables = [[[cell.strip() for cell in row] for row in reader] for reader in readers]
    for rows in tables:
        for index, row in enumerate(rows[:_TITLE_ROWS]):
            train, test = _columns_named("train", row), _columns_named("test", row)
            if len(train) == len(test) == 1 and train != test:
                return _from_columns(rows[index + 1 :], train[0], test[0], origin)
    for rows in tables:  # numbers need no header, or one in any language
        body = [row for row in rows if any(row)]
        body = body[1:] if body and not any(map(str.isdecimal, body[0])) else body
        if body and len(body[0]) >= 2 and all(cell.isdecimal() or not cell for row in body for cell in row):
            if any(any(row[2:]) for row in body):
                raise InputError("has more than two columns, and no header that says train and test")
            return _from_columns(body, 0, 1, origin)
    raise InputError("expected JSON, or a table whose header names a training column and a test column")


def _columns_named(word: str, row: list[str]) -> list[int]:
    """Find header cells like "Training subject ID" and "TRAIN_SET", but not a subject like train_01."""
    pattern = re.compile(rf"(?<![a-z\d]){word}(ing)?(?![a-z]|_?\d)", re.IGNORECASE)
    return [column for column, cell in enumerate(row) if pattern.search(cell)]


def _from_columns(rows: list[list[str]], train: int, test: int, origin: str) -> Partition:
    # A column with a blank cell comes back from pandas as 1.0, 3.0; a spreadsheet may show 10,307 or '00001.
    columns = ([row[n] for row in rows if len(row) > n and row[n]] for n in (train, test))
    return Partition(origin, *(subject_ids(map(_plain_number, column)) for column in columns))


def _plain_number(cell: str) -> str:
    match = re.fullmatch(r"""['=]?"?(\d+|\d{1,3}(?:,\d{3})+)(?:\.0{1,2})?"?""", cell)
    return match[1].replace(",", "") if match else cell


def subjects_of(labels: Iterable[Label]) -> frozenset[str]:
    return frozenset(map(subject_id, {label.subject for label in labels}))


def shuffled(subjects: Iterable[str], seed: int) -> list[str]:
    """Shuffle by a hash of each name and the seed, so that the order is the same on every machine."""
    return sorted(subjects, key=lambda subject: hashlib.sha256(f"{seed}/{subject}".encode()).digest())


def seeded_split(present: frozenset[str], share: float, seed: int) -> Partition:
    count = min(max(round(share * len(present)), 1), len(present) - (share < 1)) if share else 0
    test = frozenset(shuffled(present, seed)[:count])
    origin = "all subjects" if share == 1 else _SEEDED.format(share, seed)
    return Partition(origin, present - test, test)


def choose_split(
    dataset: Dataset, labels: list[Label], config: SplitConfig, stored: Partition | None
) -> Partition:
    """Decide who is trained on and who is tested.

    A partition file comes first, then the `stored` split, then the data set's official one or a seeded share.
    Ranges of subject numbers in `config` then replace either side.
    """
    present, seeded = subjects_of(labels), (config.test_share, config.seed) != (None, None)
    base = stored
    if config.partition:
        base = read_partition(Path(config.partition))
    elif not dataset.has_official_split and (seeded or not stored):
        share = SplitConfig.DEFAULT_TEST_SHARE if config.test_share is None else config.test_share
        base = None if config.train or config.test else seeded_split(present, share, config.seed or 0)
    elif seeded:
        raise InputError(f"a seeded split is for own data, and this is {dataset.name}; give a partition file")
    elif not stored and (sides := dataset.split(set(people(labels)))):
        base = Partition("the official split", subject_ids(sides[0]), subject_ids(sides[1]))

    if not (config.train or config.test):
        if base is None:
            raise InputError(f"{dataset.title} has its split in a file: give it with --partition FILE")
        return base
    train, test = (
        subject_ids(subject_numbers(side)) if side else None for side in (config.train, config.test)
    )
    train = train or (base.train if base else present - (test or frozenset()))
    test = test or (base.test if base else present - train)
    origin = config.test or f"training on {config.train}"
    return replace(base, origin=origin, train=train, test=test) if base else Partition(origin, train, test)


def testing_on(partition: Partition, ranges: str) -> Partition:
    """Make the subjects in `ranges` the test subjects, and take them out of the training subjects."""
    test = subject_ids(subject_numbers(ranges))
    return replace(partition, origin=ranges, train=partition.train - test, test=test)


def select(
    labels: list[Label], partition: Partition, role: str, source: object, unlabelled: Iterable[str] = ()
) -> list[int]:
    """The indices of the "training" or the "test" sequences, and of those with a subject in `unlabelled`."""
    wanted = partition.train if role == "training" else partition.test
    found = sorted({label.subject for label in labels})
    names = {name for name in found if subject_id(name) in wanted}
    if not any(map(is_person, names)):
        raise InputError(
            f"{source} holds none of the {role} subjects ({partition.origin}); found {', '.join(found[:5])}"
        )
    names.update(unlabelled)
    return [index for index, label in enumerate(labels) if label.subject in names]


def as_settings(dataset: Dataset, config: SplitConfig, partition: Partition, file_name: str) -> SplitConfig:
    """Settings that reproduce `partition` on any data: ranges if possible, else the file `file_name`."""
    official = dataset.ranges or ("", "")
    train, test = config.train or official[0], config.test or official[1]
    sides = [subject_ids(subject_numbers(side)) for side in (train, test) if side]
    if sides == [partition.train, partition.test] and partition.probes is partition.gallery is None:
        return SplitConfig(dataset.name, train, test)
    return SplitConfig(dataset.name, partition=file_name)
