"""A trained run, ready to use: what `gaitformer.load` gives."""

import os
import warnings
from collections.abc import Callable, Hashable
from functools import cached_property
from itertools import compress, count, groupby
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from gaitformer.console import counting, printable, some
from gaitformer.data.archives import Archives
from gaitformer.data.inputs import Inputs, Item, Purpose, absolute, from_memory, gather, keep_apart
from gaitformer.data.labels import is_person, people
from gaitformer.data.sampling import Sampling
from gaitformer.data.sequence import Label, Sequence, subject_id
from gaitformer.data.source import describe_drops
from gaitformer.devices import DTYPES, describe_path, pick_device
from gaitformer.errors import InputError, needs_extra
from gaitformer.evaluation.embeddings_file import Embeddings, read_embeddings
from gaitformer.inference.embedding import BatchEmbedder, embed_items
from gaitformer.inference.identify import (
    Identification,
    Origin,
    check_origin,
    choose_threshold,
    rank_people,
    read_thresholds,
)
from gaitformer.outputs import holds_embeddings
from gaitformer.runs import Run, load_run, weights_digest

PathLike = str | os.PathLike[str]


class _Part(NamedTuple):
    embeddings: Embeddings
    origins: list[str]  # of each row: see `Item`
    trained_on: list[bool] | None  # whether the weights have seen each row's subject


def load(
    run: PathLike, fused: bool = False, *, device: str = "auto", all_frames: bool = False,
    batch_size: int | None = None, precision: str = "fp32",
) -> "Recognizer":  # fmt: skip
    """A run folder, on a GPU if there is one. It samples frames as `eval` does, or takes them all.

    `precision` is what the network computes in: fp32, bf16 or fp16. Embeddings are fp32 in all three.
    """
    if precision not in DTYPES:
        raise InputError(f"precision must be one of {', '.join(DTYPES)}, got {precision!r}")
    if batch_size is not None and batch_size < 1:
        raise InputError(f"batch_size must be at least 1, got {batch_size}")
    where, saved = pick_device(str(device)), load_run(Path(run), fused)
    saved.model.to(where)
    frames = 0 if all_frames else saved.config.test_frames
    return Recognizer(saved, Sampling(frames, saved.config.model.period), batch_size, precision)


class Recognizer:
    """Its methods take one of these or a list of them: the path of a walk's folder of frames or of its one
    file, or of a folder, archive or store of many; masks [T, height, width]; a result of `read_sequence`.
    """

    def __init__(self, run: Run, sampling: Sampling, batch_size: int | None, precision: str) -> None:
        self.config, self.model, self.sampling = run.config, run.model, sampling
        self.path = describe_path(run.model.fused, run.model.device, precision, run.config.model)
        self.warn: Callable[[str], None] = lambda text: warnings.warn(printable(text), stacklevel=4)
        self._seen = run.seen
        self._batches = BatchEmbedder(run.model, sampling, batch_size, precision)

    @cached_property
    def weights(self) -> str:
        return weights_digest(self.model)

    @property
    def origin(self) -> Origin:
        return Origin(self.weights, str(self.sampling))

    def embed(self, sequences: Any) -> Tensor:
        """[N, parts, dim] on the CPU, in the order given. A bad sequence raises, so no row shifts."""
        with Archives(scratch=None) as archives:
            inputs = _collect([_as_list(sequences)], archives, Purpose(named=False))
            return self._embed(inputs, inputs.items, _refuse).embeddings.values

    def embed_labelled(
        self, sequences: Any, *, subject_level: int | None = None, merge_people: bool = False
    ) -> tuple[Embeddings, list[str]]:
        """Each once, with its label. A bad one is skipped with a warning; the list has each one's cause.

        `subject_level` is the depth of the people's folders within each path: 1 for its entries, 0 for the
        path itself. A name that several trees hold is several people, unless `merge_people`.
        """
        skipped: list[str] = []
        with Archives(scratch=None) as archives:
            inputs = _collect([_as_list(sequences)], archives, Purpose(subject_level=subject_level))
            part = self._embed_each_once(inputs, skipped)
        return self._join([part], merge_people), skipped

    def identify(
        self,
        probes: Any,
        gallery: Any,
        *,
        top: int = 5,
        calibration: PathLike | None = None,
        far: float | None = None,
        subject_level: int | None = None,
        merge_people: bool = False,
    ) -> Identification:
        """`gallery` has a folder for each person; a list of lists is several galleries, searched together.

        Both may include embeddings files of these weights. `calibration` is the JSON of `eval` or `score`,
        and `far` one of its false-accept rates, in percent. `subject_level` and `merge_people` are those of
        `embed_labelled`, for the gallery.
        """
        if top < 1 or (far is not None and calibration is None):
            raise InputError("top must be at least 1, and a false-accept rate needs a calibration")
        thresholds = read_thresholds(Path(calibration), self.origin, self._seen, far) if calibration else []
        given = _as_list(gallery)
        galleries = given if all(isinstance(x, list) for x in given) else [given]
        skipped: list[str] = []
        with Archives(scratch=None) as archives:  # what can be refused is refused before any embedding
            sides = [
                self._open(groups, archives, purpose)
                for groups, purpose in (
                    ([_as_list(probes)], Purpose(named=False)),
                    (galleries, Purpose(subject_level=subject_level, gallery=True)),
                )
            ]
            asked, known = (
                saved + ([self._embed_each_once(inputs, skipped, bool(saved))] if inputs else [])
                for saved, inputs in sides
            )
        enrolled = self._enrolled(self._join(known, merge_people))
        threshold = choose_threshold(thresholds, len(enrolled.labels)) if far is None else thresholds[0]
        period, device = self.config.model.period, self.model.device
        answers = rank_people(self._join(asked, True), enrolled, top, threshold, period, device)
        if twice := sum(answer.in_gallery for answer in answers):
            self.warn(f"{twice:,} of {len(answers):,} probes are also in the gallery, and match themselves.")
        names = sorted({subject_id(label.subject): label.subject for label in enrolled.labels}.values())
        too_loose = thresholds[-1] if thresholds and not threshold else None
        return Identification(answers, threshold, names, len(enrolled.labels), skipped, too_loose)

    def export(self, path: PathLike) -> float:
        """Write an ONNX file once it has passed its check. Gives the largest relative error in that."""
        with needs_extra("export"):
            from gaitformer.inference.export import export_onnx

            return export_onnx(self.model, Path(path), self.origin._asdict())

    def _open(
        self, groups: list[list[Any]], archives: Archives, purpose: Purpose
    ) -> tuple[list[_Part], Inputs | None]:
        """What is embedded already, and the rest if there is any."""
        given = [x for group in groups for x in group if _is_saved(x)]
        parts = (self._saved(x, number) for number, x in enumerate(given, start=1))
        saved = list({part.origins[0]: part for part in parts}.values())
        rest = [own for group in groups if (own := [x for x in group if not _is_saved(x)])]
        return saved, _collect(rest, archives, purpose) if rest or not saved else None

    def _saved(self, given: Embeddings | PathLike, number: int) -> _Part:
        if isinstance(given, Embeddings):
            name, saved, origin = "a set of embeddings", given, str(Path.cwd() / f"embeddings {number}")
        else:
            name, saved, origin = str(given), read_embeddings(Path(given)), str(Path(given).resolve())
        check_origin(
            name, saved.weights, saved.sampling, self.origin, "embed its sequences again with this run"
        )
        if saved.values.shape[1:] != self._batches.shape or not saved.values.isfinite().all():
            raise InputError(
                f"{name} is damaged: its embeddings are not finite, or not of this model's shape"
            )
        return _Part(saved, [origin] * len(saved.labels), None)

    def _embed_each_once(self, inputs: Inputs, skipped: list[str], has_others: bool = False) -> _Part:
        def skip(problem: str) -> None:
            skipped.append(problem)
            self.warn(f"Skipped: {problem}")

        items: dict[Hashable, Item] = {}
        for item in inputs.items:
            first = items.setdefault(item.identity, item)
            if absolute(Path(first.label.path)) != absolute(Path(item.label.path)):
                inputs.notes.append(f"Left out {item.label.path}, a link to {first.label.path}")
        several = has_others or len(inputs.items) + len(inputs.skipped) > 1
        return self._embed(inputs, list(items.values()), skip if several else _refuse)

    def _embed(self, inputs: Inputs, items: list[Item], on_error: Callable[[str], None]) -> _Part:
        for problem in inputs.skipped:
            on_error(problem)
        result = embed_items(self._batches, items, on_error)
        for line in inputs.notes + describe_drops(result.lost_files):
            self.warn(line.strip())
        kept = [items[index] for index in result.kept]
        labels = [item.label for item in kept]
        embeddings = Embeddings(result.values, labels, str(self.sampling), self.weights, result.frames)
        return _Part(embeddings, [item.origin for item in kept], self._trained_on(kept))

    def _trained_on(self, items: list[Item]) -> list[bool] | None:
        if self._seen is None:
            return None
        trees: dict[tuple[str, str], list[Label]] = {}
        for item in items:
            trees.setdefault((item.dataset, item.origin), []).append(item.label)
        seen = {tree: self._seen.among(tree[0], labels) for tree, labels in trees.items()}
        return [subject_id(x.label.subject) in seen[x.dataset, x.origin] for x in items]

    def _join(self, parts: list[_Part], merge_people: bool) -> Embeddings:
        labels = [label for part in parts for label in part.embeddings.labels]
        if not labels:
            raise InputError("none of the sequences can be embedded")
        apart = labels if merge_people else keep_apart(labels, [x for part in parts for x in part.origins])
        if renamed := sorted({new.subject for new, old in zip(apart, labels, strict=True) if new != old}):
            self.warn(
                f"Folders of one name in different places are taken for different people: {some(renamed)}. "
                "If they are the same people, add --merge-people."
            )
        if len(parts) == 1:
            embeddings, _, flags = parts[0]
            trained_on = None if flags is None else people(compress(apart, flags))
            return embeddings._replace(labels=apart, trained_on=trained_on)
        sets, period = [part.embeddings for part in parts], self.config.model.period
        frames = [length for x in sets for length in x.frames or [period] * len(x.labels)]
        return Embeddings(
            torch.cat([x.values for x in sets]), apart, str(self.sampling), self.weights, frames
        )

    def _enrolled(self, gallery: Embeddings) -> Embeddings:
        named = [index for index, label in enumerate(gallery.labels) if is_person(label.subject)]
        if not named:
            raise InputError(
                "the gallery's sequences need their people's names: give a folder for each person"
            )
        if others := len(gallery.labels) - len(named):
            self.warn(f"Left out {others:,} gallery sequences that have no subject.")
        return gallery.rows(named)


def _refuse(problem: str) -> NoReturn:
    raise InputError(problem)


def _is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def _is_saved(given: Any) -> bool:
    """A .npz file holds either embeddings or a walk."""
    return isinstance(given, Embeddings) or (_is_path(given) and holds_embeddings(Path(given)))


def _as_list(given: Any) -> list[Any]:
    single = _is_path(given) or isinstance(given, Sequence | Embeddings) or getattr(given, "ndim", 4) < 4
    return [given] if single else list(given)


def _collect(groups: list[list[Any]], archives: Archives, purpose: Purpose) -> Inputs:
    """Each group's paths are labelled together."""
    if (level := purpose.subject_level) is not None and level < 0:
        raise InputError(f"subject_level must be at least 0, got {level}")
    inputs, places = Inputs(), count()
    with counting("Looking for sequences") as progress:
        for given in groups:
            for are_paths, group in groupby(given, _is_path):
                walks = [(next(places), walk) for walk in group]
                if are_paths:
                    found = gather([Path(path) for _, path in walks], archives, progress, purpose)
                    inputs.items += found.items
                    inputs.skipped += found.skipped
                    inputs.notes += found.notes
                else:
                    inputs.items += [from_memory(walk, f"sequence {index}") for index, walk in walks]
    return inputs
