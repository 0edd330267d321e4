"""Works out whom imported weights were trained on. A checkpoint does not say, so its config must."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gaitformer.config.split import SplitConfig
from gaitformer.data.description import dataset_named
from gaitformer.data.partitions import Partition, choose_split, read_partition
from gaitformer.opengait.configs.data import Data
from gaitformer.runs.folder import PARTITION
from gaitformer.runs.seen import Seen, Stage


class Subjects(NamedTuple):
    split: SplitConfig
    partition: Partition | None  # to keep in the run's folder
    seen: Seen
    summary: str


def training_subjects(data: Data, given: Path | None, classes: int) -> Subjects:
    """Work out the training subjects. `given` is the user's partition file; `classes` may be 0."""
    dataset = dataset_named(data.dataset)
    split, unknown = SplitConfig(dataset.name), Stage(dataset.name, [], [], [], unlisted="unknown")
    # A file that names two data sets may have been edited to test on the second, after training on the first.
    earlier = () if data.named in (dataset.name, "auto") else (replace(unknown, dataset=data.named),)
    if file := given or (data.partition if data.partition and data.partition.is_file() else None):
        partition = read_partition(file)
        stage = Stage(dataset.name, sorted(partition.train), [], [])
        summary = f"Training subjects: the {len(partition.train):,} of {file}."
        return Subjects(replace(split, partition=PARTITION), partition, Seen((*earlier, stage)), summary)

    reason = f"{data.partition} was not found" if data.partition else "the config names no partition file"
    if data.is_official and not dataset.needs_partition:
        count = len(choose_split(dataset, [], split, None).train)  # 0 if only the subjects' names tell
        if not 0 < count < classes:
            summary = f"Training subjects: those of {dataset.title}'s official split, as the config implies."
            return Subjects(split, None, Seen((*earlier, replace(unknown, unlisted="official"))), summary)
        reason += f", and class_num is more than the {count:,} of {dataset.title}'s official split"
    summary = (
        f"Training subjects: unknown, since {reason}. "
        "To score on that data, give the training's partition file with --partition, here or to eval."
    )
    return Subjects(split, None, Seen((*earlier, unknown)), summary)
