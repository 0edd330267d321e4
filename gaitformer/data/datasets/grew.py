"""GREW: 26,000 subjects filmed in the wild. Its probes are unlabelled, so its server scores a submission."""

import re
import zipfile
from collections import Counter
from collections.abc import Hashable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gaitformer.data.description import Dataset, Sides
from gaitformer.data.partitions import Partition
from gaitformer.errors import InputError
from gaitformer.evaluation.protocols import RANKS, Protocol, summarise
from gaitformer.evaluation.report import Report, format_scores
from gaitformer.masks.sequence import Label, subject_id
from gaitformer.registry import register
from gaitformer.runtime.console import track
from gaitformer.runtime.outputs import SUBMISSION, SUBMISSION_TABLE, csv_bytes, writing

if TYPE_CHECKING:
    from gaitformer.evaluation.distances import Comparisons

PROBE, DISTRACTOR = "probe", "distractor"  # stand in for the subject of an unlabelled sequence
_FIRST, _SECOND, _PROBES, _DISTRACTORS = "01", "02", "03", "04"  # conditions, as in OpenGait's pickle tree
_TRAIN = "train"  # is added to the training subjects' numbers, which the test set uses for other people
_NOTE = "An offline proxy, not comparable with published figures"
_NO_SUBJECT = -1


def _with_subject(labels: list[Label], subject: str) -> list[int]:
    return [index for index, label in enumerate(labels) if label.subject == subject]


def _gallery(labels: list[Label], condition: str | None = None) -> list[int]:
    """The indices of the labelled test sequences: all of them, or each subject's first or second."""
    named = [index for index, label in enumerate(labels) if label.subject not in (PROBE, DISTRACTOR)]
    return [index for index in named if condition in (None, labels[index].condition)]


class GrewProtocol(Protocol):
    """Writes the submission, and scores an offline proxy: each subject's second sequence is the probe."""

    def unlabelled(self, probes: bool, distractors: bool) -> list[str]:
        return [name for name, wanted in ((PROBE, probes), (DISTRACTOR, distractors)) if wanted]

    def check(self, labels: list[Label], partition: Partition) -> None:
        first, second = ({labels[index].subject for index in _gallery(labels, x)} for x in (_FIRST, _SECOND))
        if not first & second:
            raise InputError("no GREW test subject has two gallery sequences, so nothing can be scored")

    def score(self, comparisons: "Comparisons", partition: Partition) -> Report:
        labels = comparisons.labels
        probes, gallery = _gallery(labels, _SECOND), _gallery(labels, _FIRST)
        galleries = {"proxy": gallery}
        if distractors := _with_subject(labels, DISTRACTOR):
            galleries["proxy_with_distractors"] = gallery + distractors
        scores: dict[str, Any] = {}
        for name, searched in galleries.items():
            ranks = list(filter(None, comparisons.match_ranks(probes, searched, counted=searched is gallery)))
            scores[name] = {key: value for key, value in summarise(ranks).items() if key.startswith("rank")}
        counts = {"probes": len(ranks), "probes_without_match": len(probes) - len(ranks)}
        counts |= {"gallery": len(gallery), "distractors": len(distractors)}
        text = (
            f"{_NOTE}: {len(ranks):,} subjects' second gallery sequence against {len(gallery):,} first ones. "
            f"There are {len(distractors):,} distractors.\n{format_scores(scores)}\n"
            "The official figures come from the benchmark's server: see --submission."
        )
        rows = [{"search": name, **values, **counts, "note": _NOTE} for name, values in scores.items()]
        return Report(text, scores | counts | {"note": _NOTE}, rows, scores["proxy"]["rank1"])

    def check_submission(self, labels: list[Label]) -> None:
        if not _with_subject(labels, PROBE):
            raise InputError("a submission needs GREW's unlabelled probes (test/probe), and there are none")
        if (count := len(_gallery(labels))) < RANKS[-1]:
            raise InputError(f"a submission ranks {RANKS[-1]} gallery sequences, and there are only {count}")

    def write_submission(self, path: Path, comparisons: "Comparisons") -> str:
        """Write the zip for GREW's server. rank1_distractor is -1 if a distractor wins, or none exists."""
        labels, gallery = comparisons.labels, _gallery(comparisons.labels)
        probes, distractors = _with_subject(labels, PROBE), _with_subject(labels, DISTRACTOR)
        rows: list[list[object]] = [
            ["videoId", *(f"rank{k + 1}" for k in range(RANKS[-1])), "rank1_distractor"]
        ]
        searches = comparisons.rows(probes, gallery + distractors, counted=False)
        for probe, row in zip(track(probes, "Ranking"), searches, strict=True):
            distances, nearest = row[: len(gallery)].topk(RANKS[-1], largest=False)
            ranked = [subject_id(labels[gallery[place]].subject) for place in nearest.tolist()]
            beats_distractors = bool(distractors) and bool(distances[0] < row[len(gallery) :].min())
            rows.append([labels[probe].view, *ranked, ranked[0] if beats_distractors else _NO_SUBJECT])
        with writing(path, SUBMISSION) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(SUBMISSION_TABLE, csv_bytes(rows, "utf-8"))
        return f"Wrote {path}: {len(probes):,} probes, {len(distractors):,} distractors."


@register("dataset", "grew")
class Grew(Dataset):
    title, published, protocol = "GREW", True, GrewProtocol()
    opengait_evaluators = (
        "GREW_submission",
        "evaluate_real_scene",
        "identification_GREW_submission",
        "identification_real_scene",
    )
    layout = (  # `view` holds the sequence's name
        r"(train|gallery)/(?P<subject>\d+)/(?P<view>[^/]+)",
        r"(?P<subject>probe)/(03/)?(?P<view>[^/]+)",
        r"(?P<subject>distractor)s?/([^/]+/)*(?P<view>[^/]+)",
        r"(?P<subject>\d+train)/(?P<condition>00)/(?P<view>[^/]+)",
        r"(?P<subject>\d+)/(?P<condition>0[12])/(?P<view>[^/]+)",
    )
    example = (
        "train/00001/<sequence> and test/gallery/00001/<sequence>, or 00001train/00/<sequence> as pickles"
    )
    signature = r"(train/\d{5}|test/gallery/\d+|test/probe|probe/03|\d+train/00)/[^/]+"

    def labels(self, paths: list[str]) -> list[Label | None]:
        """Label the paths. The download has no conditions, so its sequences get those of the pickle tree."""
        numbered: Counter[str] = Counter()

        def complete(label: Label) -> Label:
            if label.condition:
                return label
            if (role := label.subject.lower()) in (PROBE, DISTRACTOR):
                return label._replace(subject=role, condition=_PROBES if role == PROBE else _DISTRACTORS)
            if label.path.split("/")[-3].lower() == _TRAIN:
                return label._replace(subject=label.subject + _TRAIN, condition="00")
            numbered[label.subject] += 1
            return label._replace(condition=f"{numbered[label.subject]:02d}")

        return [label and complete(label) for label in super().labels(paths)]

    def contains(self, label: Label) -> bool:
        is_numbered = re.fullmatch(rf"\d{{5}}({_TRAIN})?", label.subject) is not None
        return label.subject in (PROBE, DISTRACTOR) or (is_numbered and label.condition <= _SECOND)

    def identity(self, label: Label) -> Hashable:
        return label.path if label.subject == DISTRACTOR else label[:3]

    def split(self, subjects: set[str]) -> Sides:
        train = {subject for subject in subjects if subject.endswith(_TRAIN)}
        return train, subjects - train
