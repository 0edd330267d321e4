"""`gaitformer.load` gives a `Recognizer`: a trained run that embeds walks and identifies people."""

import hashlib
import warnings
from collections.abc import Callable, Generator, Hashable
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import chain, compress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from gaitformer.console import counting, printable, some
from gaitformer.data.folders import Archives
from gaitformer.data.inputs import Inputs, Item, absolute, is_path, keep_apart
from gaitformer.data.labels import Naming
from gaitformer.data.reading import Reading
from gaitformer.data.sampling import Sampling
from gaitformer.data.sequence import Drop, Label, Sequence, is_person, people, subject_id
from gaitformer.data.source import default_workers, describe_drops, in_order
from gaitformer.devices import pick_device
from gaitformer.errors import InputError, needs_extra
from gaitformer.evaluation.distances import all_finite
from gaitformer.evaluation.embeddings_file import Embeddings, read_embeddings, write_embeddings
from gaitformer.evaluation.report import write_results
from gaitformer.inference.embedding import BatchEmbedder, check_precision, device_for
from gaitformer.inference.identify import (
    Identification,
    Origin,
    check_origin,
    choose_threshold,
    rank_people,
    read_thresholds,
)
from gaitformer.outputs import ANSWERS, EMBEDDINGS, PathLike, check_outputs, holds_embeddings
from gaitformer.runs import Run, load_run, weights_digest
from gaitformer.video.inputs import Videos, Walks
from gaitformer.video.segmenters import Choice

_HELD_FRAMES = 2**15  # read before they are embedded: 128 MiB


class _Part(NamedTuple):
    """Embeddings from one file, or from one batch of inputs."""

    embeddings: Embeddings
    origins: list[str]  # of each row: see `Item`
    trained_on: list[bool] | None  # whether the weights have seen each row's subject
    items: list[Item | None] | None = None  # None for a file


def load(
    run: PathLike,
    fused: bool = False,
    *,
    device: str = "auto",
    all_frames: bool = False,
    batch_size: int | None = None,
    precision: str = "fp32",
) -> "Recognizer":
    """Load a trained run, to embed walks and to identify people.

    Args:
        run: A folder that `train` wrote.
        fused: Use the fused operations, which are faster and give the same result.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        all_frames: Embed every frame of a walk. By default frames are sampled, as the run's config says.
        batch_size: Sequences in a batch. By default 64 on a GPU, and 4 to 32 on a CPU.
        precision: What the network computes in: "fp32", "bf16", "fp16" or "int8". int8 is fused, and runs on
            the CPU. The embeddings are always fp32.

    Example:
        embeddings = gaitformer.load("runs/small", fused=True).embed("people/alice/walk1")  # [1, parts, dim]
    """
    if batch_size is not None and batch_size < 1:
        raise InputError(f"batch_size must be at least 1, got {batch_size}")
    where = pick_device(device_for(device, precision))
    saved = load_run(Path(run), fused or precision == "int8")
    saved.model.to(where)
    sampling = Sampling(0, saved.config.model.period) if all_frames else Sampling.of(saved.config)
    return Recognizer(saved, sampling, batch_size, precision)


class Recognizer:
    """A trained run that embeds walks and identifies people. `gaitformer.load` makes one.

    Wherever a method takes walks, pass one of these or a list of them: the path of a walk (a folder of
    frames, or one file); the path of a video, or of a folder, archive or store of many; masks
    [T, height, width] as an array or a tensor; or a result of `read_sequence`.
    """

    def __init__(self, run: Run, sampling: Sampling, batch_size: int | None, precision: str) -> None:
        self.run, self.config, self.model, self.sampling = run, run.config, run.model, sampling
        self.warn: Callable[[str], None] = lambda text: warnings.warn(printable(text), stacklevel=4)
        self.batches = BatchEmbedder(run.model, sampling, batch_size, precision)

    @property
    def path(self) -> str:
        """The line that says which path, device and precision compute the embeddings."""
        return self.batches.path

    @cached_property
    def weights(self) -> str:
        """A digest of the model, which is stored with its embeddings and results."""
        return weights_digest(self.model)

    @property
    def origin(self) -> Origin:
        return Origin(self.weights, str(self.sampling))

    def embed(self, sequences: Any, *, segmenter: Choice = "background") -> Tensor:
        """Return the embeddings [N, parts, dim] on the CPU, in the order given.

        A walk that cannot be read raises ValueError, so that the rows always line up with the input. A video
        gives a row for each of its walks.
        """
        with Archives(scratch=None) as archives:
            inputs = Inputs(archives, self.naming(), Videos(segmenter), needs_subjects=False)
            inputs.add(as_list(sequences))
            return self._embed(inputs, inputs.items, _refuse).embeddings.values

    def embed_labelled(
        self,
        sequences: Any,
        *,
        subject_level: int | None = None,
        merge_people: bool = False,
        out: PathLike | None = None,
        walks: Walks = None,
        segmenter: Choice = "background",
    ) -> tuple[Embeddings, list[str]]:
        """Embed each walk once, and label it by its path. This is `gaitformer embed`.

        Args:
            subject_level: How deep the people's folders lie in each path: 0 for itself, 1 for its entries.
            merge_people: Take a name that occurs in several paths for one person, not for several.
            out: A .npz file to write the embeddings to.
            walks, segmenter: As in `enroll`. If a video shows several people, only chosen walks get a name.

        Returns:
            The embeddings, with `values` [N, parts, dim] and `labels`; and a line for each walk that could
            not be read, and was skipped with a warning.

        Example:
            gallery, skipped = model.embed_labelled("people", out="gallery.npz")
        """
        if out and Path(out).suffix.lower() != ".npz":
            raise InputError(f"--out must end in .npz, got {out}")
        check_outputs({EMBEDDINGS: out}, filter(is_path, given := as_list(sequences)))
        skipped: list[str] = []
        with Archives(scratch=None) as archives:
            inputs = Inputs(archives, self.naming(subject_level), videos := Videos(segmenter, walks))
            inputs.add(given)
            videos.check()
            embeddings = self._join([self._embed_each_once(inputs, skipped)], merge_people)
        if out:
            write_embeddings(out, embeddings)
        return embeddings, skipped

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
        json: PathLike | None = None,
        mirror: bool | None = None,
        walks: Walks = None,
        segmenter: Choice = "background",
    ) -> Identification:
        """Rank the gallery's people for each probe. This is `gaitformer identify`.

        Args:
            probes: Walks, or embeddings that these weights made: a file, or a result of `embed_labelled`.
            gallery: The same, with a folder for each person. A list of lists is several galleries.
            top: How many people to list for each probe.
            calibration: The JSON of `evaluate` or `score` for this run. Without it, people are only ranked.
            far: One of the calibration's false-accept rates, in percent. By default it suits the gallery.
            subject_level, merge_people: As in `embed_labelled`, for the gallery.
            json: A file to write the answers to.
            mirror: Also try each probe's mirror image, which walks the other way. By default only a video's.
            walks, segmenter: As in `enroll`.

        Example:
            model.identify("walks/unknown-1", gallery="people").answers[0].ranking[0].subject
        """
        if top < 1:
            raise InputError(f"top must be at least 1, got {top}")
        if far is not None and calibration is None:
            raise InputError("a false-accept rate needs a calibration")
        probes, given = as_list(probes), as_list(gallery)
        galleries = given if all(isinstance(x, list) for x in given) else [given]
        check_outputs({ANSWERS: json}, filter(is_path, chain(probes, *galleries, [calibration])))
        thresholds = (
            read_thresholds(Path(calibration), self.origin, self.run.seen, far) if calibration else []
        )
        skipped, videos = list[str](), Videos(segmenter, walks)
        with Archives(scratch=None) as archives:
            sides = [  # both are opened first, so that bad input is refused before any embedding
                self._open([probes], Inputs(archives, self.naming(), videos, needs_subjects=False)),
                self._open(galleries, Inputs(archives, self.naming(subject_level), videos, is_gallery=True)),
            ]
            videos.check()
            asked, known = (
                saved + ([self._embed_each_once(inputs, skipped, bool(saved))] if inputs else [])
                for saved, inputs in sides
            )
            items = [item for part in asked for item in part.items or [None] * len(part.origins)]
            turned = {n: x for n, x in enumerate(items) if x and (x.filmed if mirror is None else mirror)}
            other_way = self._embed(None, list(map(_mirrored, turned.values())), _refuse).embeddings
        enrolled, tries = self._enrolled(self._join(known, merge_people)), 2 if turned else 1
        threshold = (
            choose_threshold(thresholds, tries * len(enrolled.labels)) if far is None else thresholds[0]
        )
        ranking = enrolled, top, threshold, self.config.model.period, self.model.device
        answers = rank_people(self._join(asked, True), *ranking)
        for index, answer in zip(turned, rank_people(other_way, *ranking), strict=True):
            if answer.ranking[0].distance < answers[index].ranking[0].distance:
                answers[index] = replace(answer, mirrored=True)
        for index, item in enumerate(items):
            if item and item.filmed:
                answers[index] = replace(answers[index], start=item.filmed.start, end=item.filmed.end)
        if twice := sum(answer.in_gallery for answer in answers):
            self.warn(f"{twice:,} of {len(answers):,} probes are also in the gallery, and match themselves.")
        names = sorted({subject_id(label.subject): label.subject for label in enrolled.labels}.values())
        too_loose = thresholds[-1] if thresholds and not threshold else None
        found = Identification(answers, threshold, names, len(enrolled.labels), skipped, too_loose, tries)
        if json:
            write_results(json, ANSWERS, self.origin._asdict() | found.to_json())
        return found

    def export(self, path: PathLike, precision: str | None = None) -> float:
        """Write the model as an ONNX file, after checking it. Return the check's largest error.

        The file has `precision`, which by default is the one that the run was loaded with.
        """
        check_precision(precision := precision or self.batches.precision)
        with needs_extra("export"):
            from gaitformer.inference.export import export_onnx

            return export_onnx(self.model, Path(path), self.origin._asdict(), precision)

    def embed_new(
        self, inputs: Inputs, is_new: Callable[[Label, str], bool], merge_people: bool
    ) -> tuple[Embeddings, list[str]]:
        """As `embed_labelled`, but only for walks whose label and digest pass `is_new`. There may be none."""
        skipped: list[str] = []
        part = self._embed_each_once(inputs, skipped, is_new=is_new)
        return self._join([part], merge_people) if part.origins else part.embeddings, skipped

    def nothing(self) -> Embeddings:
        """This model's embeddings of no walk at all."""
        return Embeddings(
            torch.empty(0, *self.batches.shape), [], str(self.sampling), self.weights, [], [], []
        )

    def naming(self, subject_level: int | None = None) -> Naming:
        return Naming(subject_level=subject_level, prefer=self.config.split.dataset)

    def _open(self, groups: list[list[Any]], inputs: Inputs) -> tuple[list[_Part], Inputs | None]:
        """Read the saved embeddings among `groups`, and add the rest to `inputs` (None if no rest)."""
        given = [x for group in groups for x in group if _is_saved(x)]
        parts = (self._saved(x, number) for number, x in enumerate(given, start=1))
        saved = list({part.origins[0]: part for part in parts}.values())
        for group in groups:
            inputs.add([x for x in group if not _is_saved(x)])
        return saved, None if saved and len(given) == sum(map(len, groups)) else inputs

    def _saved(self, given: Embeddings | PathLike, number: int) -> _Part:
        if isinstance(given, Embeddings):
            name, saved, origin = "a set of embeddings", given, str(Path.cwd() / f"embeddings {number}")
        else:
            name, saved, origin = str(given), read_embeddings(Path(given)), str(Path(given).resolve())
        check_origin(name, saved.weights, saved.sampling, self.origin, "embed it again with this run")
        if saved.values.shape[1:] != self.batches.shape or not all_finite(saved.values):
            raise InputError(f"{name} is damaged: its embeddings are not finite, or have the wrong shape")
        return _Part(saved, [origin] * len(saved.labels), None)

    def _embed_each_once(
        self, inputs: Inputs, skipped: list[str], has_others: bool = False, **options: Any
    ) -> _Part:
        """Embed `inputs` without repeats. A bad walk is skipped, unless it is the only input."""

        def skip(problem: str) -> None:
            skipped.append(problem)
            self.warn(f"Skipped: {problem}")

        items: dict[Hashable, Item] = {}
        for item in inputs.items:
            if item.filmed and item.filmed.unsure and item.label.subject:
                inputs.notes.append(
                    f"{item.label.path} gets no name, as its video shows several people; see --walks"
                )
                item = item._replace(label=item.label._replace(subject=""))
            first = items.setdefault(item.identity, item)
            if absolute(Path(first.label.path)) != absolute(Path(item.label.path)):
                inputs.notes.append(f"Left out {item.label.path}, a link to {first.label.path}")
        several = has_others or len(inputs.items) + len(inputs.skipped) > 1
        return self._embed(inputs, list(items.values()), skip if several else _refuse, **options)

    def _embed(
        self,
        inputs: Inputs | None,
        items: list[Item],
        on_error: Callable[[str], None],
        is_new: Callable[[Label, str], bool] = lambda *_: True,
    ) -> _Part:
        """Read and embed `items`, a few hundred at a time. `on_error` is told why a walk gets no row."""
        for problem in inputs.skipped if inputs else ():
            on_error(problem)
        values, kept = torch.empty(len(items), *self.batches.shape), list[Item]()
        frames, digests, lost = list[int](), list[str](), list[Drop]()
        with counting("Embedding", len(items)) as advance, closing(_read(items, on_error)) as windows:
            for read in windows:
                marked = [(pair, _digest(pair[1])) for pair in read]
                new = [(pair, digest) for pair, digest in marked if is_new(pair[0].label, digest)]
                window, digests = [pair for pair, _ in new], digests + [digest for _, digest in new]
                embedded = self.batches([Sequence(x.label, y.frames, y.numbers) for x, y in window], advance)
                if not embedded.isfinite().all():
                    raise InputError("the model gives embeddings that are not finite")
                values[len(kept) : len(kept) + len(window)] = embedded
                for item, reading in window:
                    kept.append(item)
                    frames.append(len(reading.frames))
                    files = [drop for drop in reading.drops if drop.what != "frame"]
                    lost += [drop._replace(path=f"{item.label.path}/{drop.path}") for drop in files]
        for line in inputs.notes + describe_drops(lost) if inputs else ():
            self.warn(line.strip())
        labels = [item.label for item in kept]
        embeddings = Embeddings(
            values[: len(kept)], labels, str(self.sampling), self.weights, frames, None, digests
        )
        return _Part(embeddings, [item.origin for item in kept], self._trained_on(kept), [*kept])

    def _trained_on(self, items: list[Item]) -> list[bool] | None:
        """Whether the weights were trained on each item's subject. None if the run does not record that."""
        if (record := self.run.seen) is None:
            return None
        trees: dict[tuple[str, str], list[Label]] = {}
        for item in items:
            trees.setdefault((item.dataset, item.origin), []).append(item.label)
        if any(record.is_unsure(tree[0], labels) for tree, labels in trees.items()):
            return None
        seen = {tree: record.among(tree[0], labels) for tree, labels in trees.items()}
        return [subject_id(x.label.subject) in seen[x.dataset, x.origin] for x in items]

    def _join(self, parts: list[_Part], merge_people: bool) -> Embeddings:
        """Concatenate the parts, keeping people of the same name apart unless `merge_people`."""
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
            embeddings, _, flags, _ = parts[0]
            trained_on = None if flags is None else people(compress(apart, flags))
            return embeddings._replace(labels=apart, trained_on=trained_on)
        sets, period = [part.embeddings for part in parts], self.config.model.period
        frames = [length for x in sets for length in x.frames or [period] * len(x.labels)]
        return Embeddings(
            torch.cat([x.values for x in sets]), apart, str(self.sampling), self.weights, frames
        )

    def _enrolled(self, gallery: Embeddings) -> Embeddings:
        """The rows of the gallery that have a subject."""
        named = [index for index, label in enumerate(gallery.labels) if is_person(label.subject)]
        if not named:
            raise InputError("the gallery's walks need their people's names: give a folder for each person")
        if others := len(gallery.labels) - len(named):
            self.warn(f"Left out {others:,} gallery sequences that have no subject.")
        return gallery.rows(named)


def _refuse(problem: str) -> NoReturn:
    raise InputError(problem)


def _digest(reading: Reading) -> str:
    return hashlib.sha256(reading.frames.tobytes()).hexdigest()[:24]


def _mirrored(item: Item) -> Item:
    def read() -> Reading:
        reading = item.read()
        return reading._replace(frames=reading.frames[:, :, ::-1])

    return item._replace(read=read)


def _read(
    items: list[Item], on_error: Callable[[str], None]
) -> Generator[list[tuple[Item, Reading]], None, None]:
    """Read the walks in threads, and yield them in windows of about `_HELD_FRAMES` frames."""

    def read(index: int) -> Reading | str:
        try:
            return items[index].read()
        except (InputError, OSError) as error:
            return str(error)

    window, held = [], 0
    with closing(in_order(read, range(len(items)), default_workers())) as readings:
        for item, reading in zip(items, readings, strict=True):
            if isinstance(reading, str):
                on_error(reading)
                continue
            window.append((item, reading))
            if (held := held + len(reading.frames)) >= _HELD_FRAMES:
                yield window
                window, held = [], 0
    yield window


def _is_saved(given: Any) -> bool:
    """A .npz file holds either embeddings or a walk."""
    return isinstance(given, Embeddings) or (is_path(given) and holds_embeddings(Path(given)))


def as_list(given: Any) -> list[Any]:
    single = is_path(given) or isinstance(given, Sequence | Embeddings) or getattr(given, "ndim", 4) < 4
    return [given] if single else list(given)
