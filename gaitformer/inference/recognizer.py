"""`gaitformer.load` gives a `Recognizer`: a trained run that embeds walks and identifies people."""

from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor

from gaitformer.data.finder import is_path
from gaitformer.data.footage import Videos, Walks
from gaitformer.data.sampling import Sampling
from gaitformer.errors import InputError, needs_extra
from gaitformer.evaluation.embeddings_file import Embeddings, write_embeddings
from gaitformer.evaluation.report import write_results
from gaitformer.inference.embedding import check_precision, device_for
from gaitformer.inference.identify import Identification, choose_threshold, read_thresholds
from gaitformer.inference.search import Side, answer, rows_to_mirror, with_subjects
from gaitformer.inference.walk_embedder import WalkEmbedder
from gaitformer.masks.sequence import Sequence, subject_id
from gaitformer.runs.run import load_run
from gaitformer.runtime.devices import pick_device
from gaitformer.runtime.outputs import ANSWERS, EMBEDDINGS, PathLike, check_outputs
from gaitformer.video.segmenters import Choice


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


class Recognizer(WalkEmbedder):
    """A trained run that embeds walks and identifies people. `gaitformer.load` makes one.

    Wherever a method takes walks, pass one of these or a list of them: the path of a walk (a folder of
    frames, or one file); the path of a video, or of a folder, archive or store of many; masks
    [T, height, width] as an array or a tensor; or a result of `read_sequence`. `axes` is the order of the
    arrays' axes, as in `read_sequence`.
    """

    def embed(self, sequences: Any, *, axes: str = "", segmenter: Choice = "background") -> Tensor:
        """Return the embeddings [N, parts, dim] on the CPU, in the order given.

        A walk that cannot be read raises ValueError, so that the rows always line up with the input. A video
        gives a row for each of its walks.
        """
        with self.finder(Videos(segmenter), axes, needs_subjects=False) as finder:
            finder.add(as_list(sequences))
            return self.embed_found(finder).embeddings.values

    def embed_labelled(
        self,
        sequences: Any,
        *,
        subject_level: int | None = None,
        merge_people: bool = False,
        out: PathLike | None = None,
        mirror: bool | None = None,
        axes: str = "",
        walks: Walks = None,
        segmenter: Choice = "background",
    ) -> tuple[Embeddings, list[str]]:
        """Embed each walk once, and label it by its path. This is `gaitformer embed`.

        Args:
            subject_level: How deep the people's folders lie in each path: 0 for itself, 1 for its entries.
            merge_people: Take a name that occurs in several paths for one person, not for several.
            out: A .npz file to write the embeddings to.
            mirror: Also embed each walk's mirror image, for `identify`. By default only a video's.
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
        with self.finder(Videos(segmenter, walks), axes, subject_level) as finder:
            finder.add(given)
            finder.videos.check()
            embeddings = self.join([self.embed_each_once(finder, skipped, mirror)], merge_people)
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
        axes: str = "",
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
        with (
            self.finder(videos, axes, needs_subjects=False) as probe_finder,
            self.finder(videos, axes, subject_level) as gallery_finder,
        ):
            sides = Side(self, [probes], probe_finder), Side(self, galleries, gallery_finder)
            videos.check()  # all bad input is refused before anything is embedded
            asked = sides[0].embed(skipped, True, mirror)
            turned = rows_to_mirror(self, asked, mirror)
            enrolled = with_subjects(self, sides[1].embed(skipped, merge_people))
        tries = 2 if turned else 1
        threshold = (
            choose_threshold(thresholds, tries * len(enrolled.labels)) if far is None else thresholds[0]
        )
        answers = answer(self, asked, turned, enrolled, top, threshold)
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


def as_list(given: Any) -> list[Any]:
    """Return one walk, path or set of embeddings as a list of one, and several as a list."""
    single = is_path(given) or isinstance(given, Sequence | Embeddings) or getattr(given, "ndim", 4) < 4
    return [given] if single else list(given)
