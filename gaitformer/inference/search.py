"""Searches a gallery for probes. Either side may be walks, saved embeddings, or both."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gaitformer.data.finder import Finder, is_path
from gaitformer.errors import InputError
from gaitformer.evaluation.distances import all_finite
from gaitformer.evaluation.embeddings_file import Embeddings, read_embeddings
from gaitformer.inference.identify import Answer, Threshold, check_origin, rank_people
from gaitformer.inference.walk_embedder import Embedded, WalkEmbedder
from gaitformer.masks.sequence import is_person
from gaitformer.runtime.console import counted, some
from gaitformer.runtime.outputs import PathLike, holds_embeddings
from gaitformer.video.segment import WALK_FOLDER


class Side:
    """The probes or the gallery. Making it finds the walks and opens the files, and embeds nothing yet.

    The walks in each of `groups` are labelled together.
    """

    def __init__(self, model: WalkEmbedder, groups: list[list[Any]], finder: Finder) -> None:
        given = [x for group in groups for x in group if _is_saved(x)]
        parts = (_open_saved(model, x, number) for number, x in enumerate(given, start=1))
        self._saved = list({part.origins[0]: part for part in parts}.values())
        self._model, self._finder = model, finder
        self._has_walks = not given or len(given) < sum(map(len, groups))
        for group in groups:
            finder.add([x for x in group if not _is_saved(x)])

    def embed(self, skipped: list[str], merge_people: bool, mirror: bool | None = False) -> Embeddings:
        """Return the saved embeddings, followed by those of the walks."""
        parts = list(self._saved)
        if self._has_walks:
            parts.append(self._model.embed_each_once(self._finder, skipped, mirror, has_others=bool(parts)))
        return self._model.join(parts, merge_people)


def _is_saved(given: Any) -> bool:
    """Whether this is embeddings and not a walk. A .npz file can be either."""
    return isinstance(given, Embeddings) or (is_path(given) and holds_embeddings(Path(given)))


def _open_saved(model: WalkEmbedder, given: Embeddings | PathLike, number: int) -> Embedded:
    if isinstance(given, Embeddings):
        name, saved, origin = "a set of embeddings", given, str(Path.cwd() / f"embeddings {number}")
    else:
        name, saved, origin = str(given), read_embeddings(Path(given)), str(Path(given).resolve())
    check_origin(name, saved.weights, saved.sampling, model.origin, "embed it again with this run")
    if saved.values.shape[1:] != model.batches.shape or not all_finite(saved.values):
        raise InputError(f"{name} is damaged: its embeddings are not finite, or have the wrong shape")
    return Embedded(saved, [origin] * len(saved.labels))


def with_subjects(model: WalkEmbedder, gallery: Embeddings) -> Embeddings:
    """Return the rows of the gallery that name a person."""
    named = [index for index, label in enumerate(gallery.labels) if is_person(label.subject)]
    if not named:
        raise InputError("the gallery's walks need their people's names: give a folder for each person")
    if others := len(gallery.labels) - len(named):
        model.warn(f"Left out {others:,} gallery sequences that have no subject.")
    return gallery.rows(named)


def rows_to_mirror(model: WalkEmbedder, probes: Embeddings, mirror: bool | None) -> list[int]:
    """Return the probes whose mirror images are tried too: all, none, or by default those from videos."""
    every, paths = range(len(probes.labels)), [label.path for label in probes.labels]
    filmed = _filled_rows(probes.times)
    if probes.times is None:  # a file of release 0.4.0 shows only by its paths that it came from videos
        filmed = {n for n in every if probes.mirrored is None and WALK_FOLDER.fullmatch(Path(paths[n]).name)}
    wanted, have = filmed if mirror is None else set(every if mirror else ()), _filled_rows(probes.mirrored)
    if lacking := [paths[row] for row in sorted(wanted - have)]:
        problem = (
            f"{counted(len(lacking), 'saved probe')} ({some(lacking)}) cannot be tried walking the other way"
        )
        if mirror:
            raise InputError(
                f"{problem}: give the walks themselves, or a file of `gaitformer embed --mirror`"
            )
        model.warn(f"{problem}. Give the videos themselves, or embed them again.")
    return sorted(wanted & have)


def _filled_rows(tensor: Any) -> set[int]:
    return set() if tensor is None else set(tensor.flatten(1).isfinite().all(1).nonzero().flatten().tolist())


def answer(
    model: WalkEmbedder,
    probes: Embeddings,
    turned: list[int],
    gallery: Embeddings,
    top: int,
    threshold: Threshold | None,
) -> list[Answer]:
    """Rank the gallery's people for each probe. For the rows in `turned`, the nearer of both ways counts."""
    ranking = gallery, top, threshold, model.config.model.period, model.model.device
    answers = rank_people(probes, *ranking)
    if turned and probes.mirrored is not None:
        other_way = rank_people(probes._replace(values=probes.mirrored).rows(turned), *ranking)
        for row, other in zip(turned, other_way, strict=True):
            if other.ranking[0].distance < answers[row].ranking[0].distance:
                answers[row] = replace(other, mirrored=True)
    if probes.times is not None:
        for row in _filled_rows(probes.times):
            start, end = probes.times[row].tolist()
            answers[row] = replace(answers[row], start=start, end=end)
    if twice := sum(x.in_gallery for x in answers):
        model.warn(f"{twice:,} of {len(answers):,} probes are also in the gallery, and match themselves.")
    return answers
