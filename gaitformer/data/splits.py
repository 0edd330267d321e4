"""Decides a dataset's split, and picks each side's sequences."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from gaitformer.config.split import SplitConfig, subject_numbers
from gaitformer.data.layouts import DISTRACTOR, OU_MVLP_SUBJECTS, PROBE, TRAIN_SUFFIX
from gaitformer.data.partitions import Partition, read_partition, subject_ids
from gaitformer.data.sequence import Label, subject_id
from gaitformer.errors import InputError

CASIA_B_TRAIN, CASIA_B_TEST = "001-074", "075-124"
_SEEDED = "a share of {:g} for testing, with seed {}"
DEFAULT_ORIGIN = _SEEDED.format(SplitConfig.DEFAULT_TEST_SHARE, 0)


def subjects_of(labels: Iterable[Label]) -> frozenset[str]:
    return frozenset(map(subject_id, {label.subject for label in labels}))


def official_split(dataset: str, present: frozenset[str]) -> Partition | None:
    origin = "the official split"
    if dataset == "casia-b":
        return Partition(
            origin, *(subject_ids(subject_numbers(side)) for side in (CASIA_B_TRAIN, CASIA_B_TEST))
        )
    if dataset == "ou-mvlp":  # the odd ids, but for the last
        train = subject_ids(range(1, OU_MVLP_SUBJECTS, 2))
        return Partition(origin, train, subject_ids(range(1, OU_MVLP_SUBJECTS + 1)) - train)
    if dataset == "grew":
        train = frozenset(subject for subject in present if subject.endswith(TRAIN_SUFFIX))
        return Partition(origin, train, present - train - {PROBE, DISTRACTOR})
    return None


def shuffled(subjects: Iterable[str], seed: int) -> list[str]:
    """An order that depends on each name and the seed alone, on any machine and with any library."""
    return sorted(subjects, key=lambda subject: hashlib.sha256(f"{seed}/{subject}".encode()).digest())


def seeded_split(present: frozenset[str], share: float, seed: int) -> Partition:
    count = min(max(round(share * len(present)), 1), len(present) - (share < 1)) if share else 0
    test = frozenset(shuffled(present, seed)[:count])
    origin = "all subjects" if share == 1 else _SEEDED.format(share, seed)
    return Partition(origin, present - test, test)


def choose_split(
    dataset: str, labels: list[Label], config: SplitConfig, stored: Partition | None
) -> Partition:
    """A partition file comes first, then the store's split or the dataset's. Ranges of numbers amend it."""
    present = subjects_of(labels)
    if config.partition:
        base: Partition | None = read_partition(Path(config.partition))
    elif dataset == "custom" and (config.test_share is not None or config.seed is not None or not stored):
        share = SplitConfig.DEFAULT_TEST_SHARE if config.test_share is None else config.test_share
        base = None if config.train or config.test else seeded_split(present, share, config.seed or 0)
    elif config.test_share is not None or config.seed is not None:
        raise InputError(f"a seeded split is for own data, and this is {dataset}; give a partition file")
    else:
        base = stored or official_split(dataset, present)

    if not (config.train or config.test):
        if base is None:
            raise InputError(f"the split of {dataset} is a list: give it with --partition FILE")
        return base
    train, test = (
        subject_ids(subject_numbers(side)) if side else None for side in (config.train, config.test)
    )
    train = train or (base.train if base else present - (test or frozenset()))
    test = test or (base.test if base else present - train)
    origin = config.test or f"training on {config.train}"
    return replace(base, origin=origin, train=train, test=test) if base else Partition(origin, train, test)


def testing_on(partition: Partition, ranges: str) -> Partition:
    """With other test subjects, whichever side they were on."""
    test = subject_ids(subject_numbers(ranges))
    return replace(partition, origin=ranges, train=partition.train - test, test=test)


def select(
    labels: list[Label], partition: Partition, role: str, source: object, unlabelled: bool = False
) -> list[int]:
    """The indices of one side's sequences. `role` is training or test. `unlabelled` adds GREW's such ones."""
    wanted = partition.train if role == "training" else partition.test
    names = {name for name in {label.subject for label in labels} if subject_id(name) in wanted}
    if not names - {PROBE, DISTRACTOR}:
        found = ", ".join(sorted({label.subject for label in labels})[:5])
        raise InputError(f"{source} holds none of the {role} subjects ({partition.origin}); found {found}")
    names |= {PROBE, DISTRACTOR} if unlabelled else set()
    return [index for index, label in enumerate(labels) if label.subject in names]


def as_settings(dataset: str, config: SplitConfig, partition: Partition, file_name: str) -> SplitConfig:
    """Settings that give `partition` again, whatever the data: ranges if they can, else a partition file."""
    split = replace(config, partition=file_name, train="", test="", test_share=None, seed=None)
    train, test = config.train, config.test
    if dataset == "casia-b":
        train, test = train or CASIA_B_TRAIN, test or CASIA_B_TEST
    sides = [subject_ids(subject_numbers(side)) for side in (train, test) if side]
    if sides == [partition.train, partition.test] and partition.probes is partition.gallery is None:
        split = replace(split, partition="", train=train, test=test)
    return replace(split, dataset=cast(Any, dataset))
