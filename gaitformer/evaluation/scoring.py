"""Scores embeddings: chooses the test subjects, applies the data set's protocol, and writes the results.

No score includes a subject that the weights were trained on, or an unlabelled probe.
"""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gaitformer.config.split import SplitConfig
from gaitformer.data.description import Dataset, dataset_named
from gaitformer.data.partitions import Partition, choose_split, select, subject_ids, subjects_of, testing_on
from gaitformer.errors import InputError
from gaitformer.evaluation.distances import Comparisons
from gaitformer.evaluation.embeddings_file import Embeddings, read_embeddings
from gaitformer.evaluation.protocols import Protocol, protocol_of
from gaitformer.evaluation.report import Report, format_columns
from gaitformer.masks.sequence import Label, is_person, people
from gaitformer.registry import lookup
from gaitformer.runs.seen import names_of
from gaitformer.runtime.console import console, counted, some
from gaitformer.runtime.devices import pick_device
from gaitformer.runtime.outputs import (
    EMBEDDINGS,
    SCORES_CSV,
    SCORES_JSON,
    SUBMISSION,
    PathLike,
    check_outputs,
)

IF_NAMESAKES = "if they only share their names, add --other-people"
_CPU = torch.device("cpu")


def score(file: PathLike, protocol: str, *, device: str = "auto", **options: Any) -> Report:
    """Score saved embeddings, from any model, by a data set's protocol. This is `gaitformer score`.

    Args:
        file: A .npz with `embeddings` [N, parts, dim] or [N, dim], and `subjects`, `conditions` and `views`.
        protocol: The name of the data set whose split and protocol apply.
        device: Where the distances are computed: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        **options: `partition`, `subjects`, `other_people`, `json`, `csv` and `submission`, as in `evaluate`.

    Example:
        gaitformer.score("embeddings.npz", "casia-b").rank1["NM"]
    """
    lookup("dataset", protocol)  # refuses "auto": embeddings have no folders to recognise
    scoring, dataset = Scoring(**options), dataset_named(protocol)
    scoring.check_outputs(file)
    where, embeddings = pick_device(str(device)), read_embeddings(Path(file))
    if embeddings.digests and not dataset.published:
        embeddings = _without_copies(embeddings, embeddings.digests)
    labels, seen = embeddings.labels, subject_ids(() if scoring.other_people else embeddings.trained_on or ())
    partition = without_seen(seen, scoring.split(dataset, labels), labels)
    tested = embeddings.rows(scoring.select(dataset, labels, partition, file))

    left_out, unlabelled = len(labels) - len(tested.labels), sum(not label.subject for label in labels)
    others = len(subjects_of(labels) - subjects_of(tested.labels) - {""})
    summary = f"Scoring {len(tested.labels):,} sequences."
    if others:
        summary += f" Left out {left_out - unlabelled:,}, of {others:,} subjects not under test."
    if unlabelled:
        summary += f" Left out {unlabelled:,} unlabelled probes."
    console.print(summary)
    return scoring.report(dataset, tested, partition, where, {"sequences_left_out": left_out})


def _without_copies(embeddings: Embeddings, digests: list[str]) -> Embeddings:
    """Keep one row for each walk, since a copy would match itself."""
    first = {digest or row: row for row, digest in reversed(list(enumerate(digests)))}
    if copies := len(digests) - len(first):
        console.print(f"Left out {counted(copies, 'sequence')} whose frames are those of another.")
    return embeddings.rows(sorted(first.values()))


@dataclass(frozen=True)
class Scoring:
    """The options and the steps that `evaluate` and `score` share. `evaluate` documents the options."""

    partition: PathLike | None = None
    subjects: str | None = None
    other_people: bool = False
    json: PathLike | None = None
    csv: PathLike | None = None
    submission: PathLike | None = None

    def check_outputs(self, source: PathLike, embeddings: PathLike | None = None) -> None:
        outputs = {SCORES_JSON: self.json, SCORES_CSV: self.csv, SUBMISSION: self.submission}
        check_outputs(outputs | {EMBEDDINGS: embeddings}, [source, self.partition])

    def split(self, dataset: Dataset, labels: list[Label], default: Partition | None = None) -> Partition:
        """The partition file's split, else `default`, else the official one, else everyone is tested."""
        everyone = not (self.partition or default or dataset.has_official_split)
        config = SplitConfig(partition=str(self.partition or ""), test_share=1.0 if everyone else None)
        partition = choose_split(dataset, labels, config, default)
        partition = testing_on(partition, self.subjects) if self.subjects else partition
        nobody = subjects_of(label for label in labels if not is_person(label.subject))
        if nobody == subjects_of(labels):
            raise InputError("no sequence has a subject, and unlabelled probes cannot be scored")
        return replace(partition, test=partition.test - nobody)

    def select(
        self,
        dataset: Dataset,
        labels: list[Label],
        partition: Partition,
        source: PathLike,
        **unlabelled: bool,
    ) -> list[int]:
        """The indices of the test sequences, which are checked to be enough for the protocol."""
        protocol = protocol_of(dataset)
        extra = protocol.unlabelled(**{"probes": True, "distractors": True} | unlabelled)
        chosen = select(labels, partition, "test", source, extra)
        protocol.check(tested := [labels[index] for index in chosen], partition)
        if self.submission:
            protocol.check_submission(tested)
        return chosen

    def report(
        self,
        dataset: Dataset,
        tested: Embeddings,
        split: Partition,
        device: torch.device,
        method: dict[str, Any],
        run: dict[str, Any] | None = None,
    ) -> Report:
        """Score the test sequences and write the files. All record `method`, and the JSON `run` too."""
        protocol, labels = protocol_of(dataset), tested.labels
        report = apply_protocol(protocol, tested.values, labels, split, device)
        unchecked = tested.trained_on is None and not self.other_people
        trained = "not recorded" if unchecked else "other people" if self.other_people else "left out"
        method = {
            "protocol": dataset.name,
            "sampling": tested.sampling,
            "test_subjects": split.origin,
        } | method
        method |= {"subjects": len(subjects_of(labels) & split.test), "sequences": len(labels)}
        report = report.with_method(
            method | {"weights": tested.weights or None, "training_subjects": trained}
        )
        scored = who_is_scored(split, labels)
        walks = "\n".join(sorted(label.key for label in labels if is_person(label.subject)))
        report.json.update(
            run or {},
            scored_subjects=scored,
            test_set=hashlib.sha256(walks.encode()).hexdigest()[:16],
        )
        if unchecked:
            report.json["unchecked_subjects"] = people(labels)
        report.write_json(self.json, SCORES_JSON)
        report.write_csv(self.csv, SCORES_CSV)
        lines = [f"Protocol: {dataset.name}. Sampling: {tested.sampling}. Split: {scored}.", report.text]
        if self.submission:
            comparisons = Comparisons(tested.values, labels, device)
            lines.append(protocol.write_submission(Path(self.submission), comparisons))
        if unchecked and not dataset.has_official_split:
            lines.append("The file does not list the training subjects; leave them out with --partition.")
        return replace(report, text="\n".join(lines))


def who_is_scored(split: Partition, labels: list[Label]) -> str:
    """Describe the test subjects: by the split alone if all of them are in `labels`, and else by name."""
    if len(names := names_of(split.test, labels)) == len(split.test):
        return split.origin
    return f"{', '.join(names) if len(names) < 9 else some(names)} ({len(names):,} of {split.origin})"


def without_seen(seen: frozenset[str], partition: Partition, labels: list[Label]) -> Partition:
    """Take the subjects that the weights were trained on out of the test subjects."""
    if not (shared := partition.test & seen):
        return partition
    if shared >= partition.test & subjects_of(labels):
        names = some(names_of(shared, labels))
        raise InputError(f"the weights were trained on all the test subjects ({names}); {IF_NAMESAKES}")
    origin = f"{partition.origin}, without the {len(shared):,} that the weights were trained on"
    return replace(partition, origin=origin, test=partition.test - shared)


def apply_protocol(
    protocol: Protocol, values: Tensor, labels: list[Label], partition: Partition, device: torch.device = _CPU
) -> Report:
    """Score embeddings [N, parts, dim], one for each label, and add the verification error rates."""
    comparisons = Comparisons(values, labels, device)
    protocol.check(labels, partition)
    report = protocol.score(comparisons, partition)
    lines = [report.text]
    if rates := comparisons.error_rates():
        rows = [[f"{x['far']:g}%", f"{x['frr']:.1f}%", f"{x['threshold']:.4g}"] for x in rates["thresholds"]]
        lines += [
            f"Verification, on {rates['same_person_pairs']:,} pairs of one person and "
            f"{rates['other_pairs']:,} of two.",
            f"The equal-error rate is {rates['eer']:.2f}%, at a distance of {rates['eer_threshold']:.4g}.",
            format_columns([["False accepts", "False rejects", "Threshold"], *rows], gap="  "),
        ]
    return replace(report, text="\n".join(lines), json=report.json | {"verification": rates})
