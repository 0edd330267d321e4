"""Evaluates a run: embeds a data set's test subjects, and scores them."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from gaitformer.config.settings import flatten_config
from gaitformer.data.description import dataset_named
from gaitformer.data.footage import Videos
from gaitformer.data.labels import Naming
from gaitformer.data.partitions import Partition, choose_split, listed_people, subjects_of
from gaitformer.data.source import Data, load_sequences, open_dataset
from gaitformer.errors import InputError
from gaitformer.evaluation.embeddings_file import Embeddings, write_embeddings
from gaitformer.evaluation.report import Report
from gaitformer.evaluation.scoring import IF_NAMESAKES, Scoring, without_seen
from gaitformer.inference.embedding import device_for
from gaitformer.inference.recognizer import load
from gaitformer.runs.run import Run
from gaitformer.runs.seen import UNSURE, names_of
from gaitformer.runtime import distributed
from gaitformer.runtime.console import console, counting
from gaitformer.runtime.outputs import PathLike


def evaluate(
    run: PathLike,
    data: PathLike,
    *,
    dataset: str = "auto",
    subject_level: int | None = None,
    axes: str = "",
    fused: bool = False,
    device: str = "auto",
    precision: str = "fp32",
    all_frames: bool = False,
    batch_size: int | None = None,
    distractors: bool = True,
    embeddings: PathLike | None = None,
    **options: Any,
) -> Report | None:
    """Score a run on a data set's test subjects, by that data set's protocol. This is `gaitformer eval`.

    Args:
        run: A folder that `train` wrote.
        data: A store, or a folder or archive of silhouettes.
        dataset: The data set's name. By default it is recognised from the folder names.
        subject_level: How deep the subjects' folders lie in `data`: 1 for its entries, 2 for theirs.
        axes: The order of the axes of the arrays in `data`, as in `read_sequence`.
        fused, device, precision, all_frames, batch_size: As in `load`.
        distractors: Whether to search the data set's unlabelled distractors too, if it has any.
        embeddings: A .npz file to write the embeddings to.
        **options: Any of these.
            partition: A JSON or CSV file that lists the training and the test subjects.
            subjects: The numbers of the subjects to test on, such as "075-100".
            other_people: True if the subjects only share their names with the training subjects.
            json, csv: Files to write the results to.
            submission: A .zip file to write for the benchmark's server.

    Returns:
        The results, whose attributes are the keys of the JSON file. Under torchrun, all processes but the
        first get None.

    Example:
        gaitformer.evaluate("runs/small", data="data/casia-b", fused=True).rank1["NM"]
    """
    scoring = Scoring(**options)
    scoring.check_outputs(data, embeddings)
    with distributed.join(device_for(device, precision)) as where:
        model = load(
            run, fused, device=str(where), all_frames=all_frames, batch_size=batch_size, precision=precision
        )
        with open_for(model.run, data, scoring, Naming(dataset, subject_level), axes) as opened:
            unsure = check_unsure(opened, model.run, scoring)
            partition, described = split_to_test(opened, model.run, scoring), opened.dataset
            unlabelled = {"probes": bool(scoring.submission or embeddings), "distractors": distractors}
            chosen = scoring.select(described, opened.labels, partition, data, **unlabelled)
            sequences = load_sequences(opened, chosen, partition.test, "test")

        best = "" if model.run.validation is None else ", the best in validation"
        console.print(f"{model.path}\nWeights of step {model.run.step:,} of {model.config.steps:,}{best}.")
        with counting("Embedding", len(sequences)) as advance:
            values = model.batches(sequences, advance, shared=True)
        if distributed.rank():
            return None
        labels, lengths = [x.label for x in sequences], [len(x.frames) for x in sequences]
        tested = Embeddings(
            values, labels, str(model.sampling), model.weights, lengths, None if unsure else []
        )
        if embeddings:
            write_embeddings(embeddings, tested)
        # `compare` takes results of one recipe for its seeds.
        recipe = json.dumps(flatten_config(model.config) | {"seed": None}, sort_keys=True, default=str)
        method = {"step": model.run.step, "path": model.path}
        run_of = {"seed": model.config.seed, "recipe": hashlib.sha256(recipe.encode()).hexdigest()[:16]}
        return scoring.report(described, tested, partition, where, method, run_of)


@contextmanager
def open_for(
    run: Run, path: PathLike, scoring: Scoring, naming: Naming, axes: str, videos: Videos | None = None
) -> Iterator[Data]:
    """Open a data set to test a run on. Masks are prepared as the run's training frames were."""
    naming = replace(naming, prefer=run.config.split.dataset, people=listed_people(scoring.partition))
    with open_dataset(path, naming, run.method._replace(axes=axes), videos) as data:
        if data.method[:2] != run.method[:2] and not data.dataset.published:
            console.print(
                "This store was prepared with another --align or --no-clean than the training frames."
            )
        elif run.method.describe() and not data.dataset.published:
            console.print(run.method.describe())
        yield data


def check_unsure(data: Data, run: Run, scoring: Scoring) -> bool:
    """Return whether the run's training subjects are unknown. Then the user has to say whom to test."""
    if scoring.other_people or not (run.seen and run.seen.is_unsure(data.dataset.name, data.labels)):
        return False
    if not (scoring.partition or scoring.subjects):
        raise InputError(f"{run.folder} {UNSURE}, or give that file here. For new people, add --other-people")
    console.print("The run does not record its training subjects, so the split that you gave is not checked.")
    return True


def split_to_test(data: Data, run: Run, scoring: Scoring) -> Partition:
    """Use the run's own split if it fits the data, and otherwise the data's.

    If the data has no split, everyone whom the weights have not seen is tested. A split that someone chose
    is never altered, so it is refused if it tests a training subject.
    """
    dataset, labels, trained = data.dataset, data.labels, run.config.split
    source = dataset_named(trained.dataset)
    lacks_file = source.needs_partition and not (trained.partition or trained.train)  # after an import
    own = None if lacks_file else choose_split(source, [], trained, None)
    seen = frozenset() if scoring.other_people or not run.seen else run.seen.among(dataset.name, labels)
    related = dataset.name == trained.dataset and not (scoring.other_people or scoring.partition)
    stored = data.partition if data.split_given else None
    default = own if own and related and (subjects_of(labels) & own.test or scoring.subjects) else stored
    partition = scoring.split(dataset, labels, default)
    if not (default or scoring.partition or scoring.subjects or dataset.has_official_split):
        partition = without_seen(seen, partition, labels)
    if shared := partition.test & seen:
        raise InputError(
            f"subject {names_of(shared, labels)[0]} is among both the run's training subjects and the test "
            f"subjects ({partition.origin}); {IF_NAMESAKES}"
        )
    return partition
