"""Whom `eval` and `score` test: never a person that the weights were trained on, nor an unlabelled probe."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gaitformer.config.split import SplitConfig
from gaitformer.console import some
from gaitformer.data.labels import is_person
from gaitformer.data.partitions import Partition, choose_split, subject_ids, subjects_of, testing_on
from gaitformer.data.seen import names_of
from gaitformer.data.sequence import Label
from gaitformer.data.source import Dataset
from gaitformer.errors import InputError
from gaitformer.evaluation.embeddings_file import Embeddings
from gaitformer.runs import Run

_IF_NAMESAKES = "if they only share their names, add --other-people"


class Choice(NamedTuple):
    """What the user has said about the test subjects."""

    partition: Path | None = None
    ranges: str | None = None
    other_people: bool = False  # the data's subjects only share their names with the training subjects


def for_dataset(dataset: Dataset, run: Run, choice: Choice) -> Partition:
    """The run's own split if it fits the data, else the data's. Own data without one is tested whole.

    A split that someone chose is never altered, so one with training subjects on its test side is refused.
    """
    labels, trained = dataset.labels, run.config.split
    own, present = choose_split(trained.dataset, [], trained, None), subjects_of(labels)
    seen = frozenset() if choice.other_people or not run.seen else run.seen.among(dataset.name, labels)
    related = dataset.name == trained.dataset and not (choice.other_people or choice.partition)
    if related and (present & own.test or choice.ranges):
        partition = _amended(own, dataset.name, labels, choice)
    else:
        stored = dataset.partition if dataset.split_given else None
        partition = _chosen(dataset.name, labels, choice, stored)
        if dataset.name == "custom" and not (stored or choice.partition or choice.ranges):
            partition = _without(seen, partition, labels)
    if shared := partition.test & seen:
        raise InputError(
            f"subject {names_of(shared, labels)[0]} is among both the run's training subjects and the test "
            f"subjects ({partition.origin}); {_IF_NAMESAKES}"
        )
    return partition


def for_embeddings(protocol: str, embeddings: Embeddings, choice: Choice) -> Partition:
    """The protocol's or the chosen test subjects, without those that the file records as trained on."""
    seen = subject_ids(() if choice.other_people else embeddings.trained_on or ())
    return _without(seen, _chosen(protocol, embeddings.labels, choice, None), embeddings.labels)


def _chosen(dataset: str, labels: list[Label], choice: Choice, stored: Partition | None) -> Partition:
    everyone = dataset == "custom" and not (choice.partition or stored)
    config = SplitConfig(partition=str(choice.partition or ""), test_share=1.0 if everyone else None)
    return _amended(choose_split(dataset, labels, config, stored), dataset, labels, choice)


def _amended(partition: Partition, dataset: str, labels: list[Label], choice: Choice) -> Partition:
    partition = testing_on(partition, choice.ranges) if choice.ranges else partition
    nobody = subjects_of(label for label in labels if not is_person(label.subject))
    if dataset == "custom" and nobody == subjects_of(labels):
        raise InputError("no sequence has a subject, and unlabelled probes cannot be scored")
    return replace(partition, test=partition.test - nobody)


def _without(seen: frozenset[str], partition: Partition, labels: list[Label]) -> Partition:
    if not (shared := partition.test & seen):
        return partition
    if shared >= partition.test & subjects_of(labels):
        raise InputError(
            f"the weights were trained on all the test subjects ({some(names_of(shared, labels))}); "
            f"{_IF_NAMESAKES}"
        )
    origin = f"{partition.origin}, without the {len(shared):,} that the weights were trained on"
    return replace(partition, origin=origin, test=partition.test - shared)
