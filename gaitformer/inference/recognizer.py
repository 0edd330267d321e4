"""A trained run, ready to use: what `gaitformer.load` gives."""

import os
import warnings
from collections.abc import Callable
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor

from gaitformer.console import counting
from gaitformer.data.archives import Archives
from gaitformer.data.inputs import Inputs, from_memory, gather
from gaitformer.data.sampling import Sampling
from gaitformer.data.sequence import Sequence, subject_id
from gaitformer.data.source import describe_drops
from gaitformer.devices import DTYPES, describe_path, pick_device
from gaitformer.errors import InputError, needs_extra
from gaitformer.evaluation.embed import BatchEmbedder
from gaitformer.evaluation.embeddings_file import Embeddings, read_embeddings
from gaitformer.inference.calibration import Origin, check_origin, choose_threshold, read_thresholds
from gaitformer.inference.identify import Identification, rank_people
from gaitformer.inference.stream import embed_items
from gaitformer.runs import Run, load_run, weights_digest

PathLike = str | os.PathLike[str]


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
    """Its methods take one of these or a list of them: the path of a folder of frames, of a pickle or .npy
    file, or of a folder, archive or store of many; masks [T, height, width]; a result of `read_sequence`.
    """

    def __init__(self, run: Run, sampling: Sampling, batch_size: int | None, precision: str) -> None:
        self.config, self.model, self.sampling = run.config, run.model, sampling
        self.path = describe_path(run.model.fused, run.model.device, precision, run.config.model)
        self.warn: Callable[[str], None] = lambda text: warnings.warn(text, stacklevel=4)
        self._batches = BatchEmbedder(run.model, sampling, batch_size, precision)

    @cached_property
    def weights(self) -> str:
        return weights_digest(self.model)

    @property
    def origin(self) -> Origin:
        return Origin(self.weights, str(self.sampling))

    def embed(self, sequences: Any) -> Tensor:
        """[N, parts, dim] on the CPU, in the order given. A bad sequence raises, so no row shifts."""
        return self._embed(sequences, _refuse, each_once=False).values

    def embed_labelled(self, sequences: Any) -> tuple[Embeddings, list[str]]:
        """Each once, with its label. A bad one is skipped with a warning; the list has each one's cause."""
        skipped: list[str] = []

        def skip(problem: str) -> None:
            skipped.append(problem)
            self.warn(f"Skipped: {problem}")

        embeddings = self._embed(sequences, skip, each_once=True)
        if not embeddings.labels:
            raise InputError("none of the sequences can be embedded")
        return embeddings, skipped

    def identify(
        self, probes: Any, gallery: Any, *, top: int = 5, calibration: PathLike | None = None,
        far: float | None = None,
    ) -> Identification:  # fmt: skip
        """`gallery` is a folder with one for each person. Either may be an embeddings file of these weights.

        `calibration` is the JSON of `eval` or `score`, and `far` one of its false-accept rates, in percent.
        """
        if top < 1 or (far is not None and calibration is None):
            raise InputError("top must be at least 1, and a false-accept rate needs a calibration")
        probes, gallery = _as_list(probes), _as_list(gallery)
        thresholds = [] if calibration is None else read_thresholds(Path(calibration), self.origin, far)
        saved_probes, saved_gallery = self._saved(probes), self._saved(gallery)  # refused before any work
        asked, skipped = saved_probes or self.embed_labelled(probes)
        known, also_skipped = saved_gallery or self.embed_labelled(gallery)
        if not all(label.subject for label in known.labels):
            raise InputError(
                "the gallery's sequences need their people's names: give a folder for each person"
            )
        threshold = choose_threshold(thresholds, len(known.labels)) if thresholds else None
        answers = rank_people(asked, known, top, threshold, self.config.model.period, self.model.device)
        people = sorted({subject_id(label.subject): label.subject for label in known.labels}.values())
        return Identification(answers, threshold, people, len(known.labels), skipped + also_skipped)

    def export(self, path: PathLike) -> float:
        """Write an ONNX file once it has passed its check. Gives the largest relative error in that."""
        with needs_extra("export"):
            from gaitformer.inference.export import export_onnx

            return export_onnx(self.model, Path(path), self.origin._asdict())

    def _saved(self, given: list[Any]) -> tuple[Embeddings, list[str]] | None:
        first, *others = given or [None]
        if isinstance(first, Embeddings) and not others:
            name, saved = "a set of embeddings", first
        elif _is_path(first) and Path(first).suffix.lower() == ".npz" and not others:
            name, saved = first, read_embeddings(Path(first))
        else:
            return None
        check_origin(
            name, saved.weights, saved.sampling, self.origin, "embed its sequences again with this run"
        )
        if saved.values.shape[1:] != self._batches.shape or not saved.values.isfinite().all():
            raise InputError(
                f"{name} is damaged: its embeddings are not finite, or not of this model's shape"
            )
        return saved, []

    def _embed(self, sequences: Any, on_error: Callable[[str], None], each_once: bool) -> Embeddings:
        with Archives(scratch=None) as archives:
            inputs = _collect(_as_list(sequences), archives)
            on_error = on_error if len(inputs.items) + len(inputs.skipped) > 1 else _refuse
            for problem in inputs.skipped:
                on_error(problem)
            items = list({x.identity: x for x in inputs.items}.values()) if each_once else inputs.items
            result = embed_items(self._batches, items, on_error)
        for line in describe_drops(result.lost_files):
            self.warn(line.strip())
        labels = [items[index].label for index in result.kept]
        return Embeddings(result.values, labels, str(self.sampling), self.weights, result.frames)


def _refuse(problem: str) -> NoReturn:
    raise InputError(problem)


def _is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def _as_list(given: Any) -> list[Any]:
    single = _is_path(given) or isinstance(given, Sequence | Embeddings) or getattr(given, "ndim", 4) < 4
    return [given] if single else list(given)


def _collect(given: list[Any], archives: Archives) -> Inputs:
    inputs = Inputs()
    with counting("Looking for sequences") as progress:
        for are_paths, group in groupby(enumerate(given), lambda pair: _is_path(pair[1])):
            if are_paths:
                found = gather([Path(path) for _, path in group], archives, progress)
                inputs.items += found.items
                inputs.skipped += found.skipped
            else:
                inputs.items += [from_memory(walk, f"sequence {index}") for index, walk in group]
    return inputs
