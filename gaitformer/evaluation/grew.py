"""GREW's protocol (Table 2). Its probes have no labels: the benchmark's server scores a submission."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gaitformer.console import track
from gaitformer.data.description import DISTRACTOR, PROBE
from gaitformer.data.sequence import Label, subject_id
from gaitformer.errors import InputError
from gaitformer.evaluation.distances import Comparisons, distance_rows
from gaitformer.evaluation.report import Report, format_scores
from gaitformer.evaluation.retrieval import RANKS, Search, match_ranks, summarise
from gaitformer.outputs import SUBMISSION, SUBMISSION_TABLE, csv_bytes, write_output

PROXY_NOTE = "An offline proxy, not comparable with published figures"
_NO_SUBJECT = -1


def _indices(labels: list[Label], subject: str | None, condition: str | None = None) -> list[int]:
    """`subject` is PROBE, DISTRACTOR, or None for the labelled gallery."""
    return [
        index
        for index, label in enumerate(labels)
        if (label.subject == subject if subject else label.subject not in (PROBE, DISTRACTOR))
        and condition in (None, label.condition)
    ]


def plan_proxy(labels: list[Label]) -> Search:
    search = Search(_indices(labels, None, "02"), _indices(labels, None, "01"), "proxy")
    if not {labels[index].subject for index in search.probes} & {
        labels[index].subject for index in search.gallery
    }:
        raise InputError(
            "no GREW test subject has two gallery sequences (01 and 02), so nothing can be scored"
        )
    return search


def report(comparisons: Comparisons) -> Report:
    """Each subject's second gallery sequence is searched among the first ones, then the distractors too."""
    labels = comparisons.labels
    proxy, distractors = plan_proxy(labels), _indices(labels, DISTRACTOR)
    searches = {"proxy": proxy}
    if distractors:
        searches["proxy_with_distractors"] = Search(proxy.probes, proxy.gallery + distractors, proxy.method)
    scores: dict[str, Any] = {}
    for name, search in searches.items():
        counted = (
            comparisons
            if search is proxy
            else Comparisons(comparisons.embeddings, labels, comparisons.device)
        )
        ranks = [own for own in match_ranks(counted, search) if own]
        scores[name] = {key: value for key, value in summarise(ranks).items() if key.startswith("rank")}
    counts = {"probes": len(ranks), "probes_without_match": len(proxy.probes) - len(ranks)}
    counts |= {"gallery": len(proxy.gallery), "distractors": len(distractors)}
    text = (
        f"{PROXY_NOTE}: {len(ranks):,} subjects' second gallery sequence against "
        f"{len(proxy.gallery):,} first ones. There are {len(distractors):,} distractors.\n"
        f"{format_scores(scores)}\nThe official figures come from the benchmark's server: see --submission."
    )
    rows = [{"search": name, **values, **counts, "note": PROXY_NOTE} for name, values in scores.items()]
    return Report(text, scores | counts | {"note": PROXY_NOTE}, rows, scores["proxy"]["rank1"])


def check_submittable(labels: list[Label]) -> None:
    if not _indices(labels, PROBE):
        raise InputError("a submission needs GREW's unlabelled probes (test/probe), and there are none")
    if (count := len(_indices(labels, None))) < RANKS[-1]:
        raise InputError(f"a submission ranks {RANKS[-1]} gallery sequences, and there are only {count}")


def write_submission(path: Path, embeddings: Tensor, labels: list[Label], device: torch.device) -> str:
    """Says what it wrote. rank1_distractor is -1 where a distractor is nearest, or none was searched."""
    check_submittable(labels)
    probes, gallery, distractors = (_indices(labels, subject) for subject in (PROBE, None, DISTRACTOR))
    subjects = [subject_id(labels[index].subject) for index in gallery]
    rows: list[list[object]] = []
    searched = (
        pair
        for chunk, block in distance_rows(embeddings, probes, gallery + distractors, device)
        for pair in zip(chunk, block, strict=True)
    )
    for _, (probe, row) in zip(track(probes, "Ranking"), searched, strict=True):
        distances, nearest = row[: len(gallery)].topk(RANKS[-1], largest=False)
        ranked = [subjects[place] for place in nearest.tolist()]
        stands = bool(distractors) and bool(distances[0] < row[len(gallery) :].min())
        rows.append([labels[probe].view, *ranked, ranked[0] if stands else _NO_SUBJECT])
    header = ["videoId", *(f"rank{k}" for k in range(1, RANKS[-1] + 1)), "rank1_distractor"]
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(SUBMISSION_TABLE, csv_bytes([header, *rows], "utf-8"))
    write_output(path, SUBMISSION, content.getvalue())
    return f"Wrote {path}: {len(probes):,} probes, {len(distractors):,} distractors."
