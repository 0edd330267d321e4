"""The sequences that a run trains on, and the training subjects that it holds out for validation."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gaitformer.config.schema import Config
from gaitformer.config.split import SplitConfig
from gaitformer.data.description import dataset_named
from gaitformer.data.labels import TWO_PEOPLE, Naming
from gaitformer.data.partitions import (
    Partition,
    as_settings,
    choose_split,
    listed_people,
    select,
    subjects_of,
)
from gaitformer.data.sampling import Sampling
from gaitformer.data.source import load_sequences, open_dataset
from gaitformer.errors import InputError
from gaitformer.evaluation.protocols import Protocol, protocol_of
from gaitformer.evaluation.scoring import apply_protocol
from gaitformer.inference.embedding import BatchEmbedder
from gaitformer.masks.pipeline import Method
from gaitformer.masks.sequence import Sequence, people, subject_id
from gaitformer.models.model import GaitModel
from gaitformer.runs.folder import PARTITION
from gaitformer.runtime.console import console, some


class TrainingData(NamedTuple):
    sequences: list[Sequence]  # of the training subjects
    partition: Partition
    split: SplitConfig  # the settings that give this partition again
    method: Method  # how the frames were prepared


def load_training_data(
    path: Path, split: SplitConfig, subject_level: int | None, method: Method
) -> TrainingData:
    """Read the training subjects' sequences, after checking that the test subjects can be scored later."""
    naming = Naming(split.dataset, subject_level, people=listed_people(split.partition))
    with open_dataset(path, naming, method) as data:
        dataset, labels = data.dataset, data.labels
        if len(names := people(labels)) < 2:
            raise InputError(
                f"{path} holds only {some(names) or 'walks without a subject'}, and {TWO_PEOPLE}"
            )
        partition = choose_split(dataset, labels, split, data.partition)
        console.print(f"Test subjects: {partition.origin}.")
        chosen = select(labels, partition, "training", path)
        if partition.test or dataset.has_official_split:
            tested = select(labels, partition, "test", path)
            protocol_of(dataset).check([labels[index] for index in tested], partition)
        sequences = load_sequences(data, chosen, partition.train, "training")
    return TrainingData(sequences, partition, as_settings(dataset, split, partition, PARTITION), data.method)


@dataclass(frozen=True)
class Validation:
    """Scores the model during training, on held-out training subjects. The test subjects are never read."""

    protocol: Protocol
    partition: Partition
    sequences: list[Sequence]
    sampling: Sampling

    def rank1(self, model: GaitModel) -> float | None:
        """The mean rank-1 of the probe sets. All processes embed, but only the first gets the score."""
        embeddings = BatchEmbedder(model, self.sampling)(self.sequences, shared=True)
        if not len(embeddings):
            return None
        labels = [sequence.label for sequence in self.sequences]
        return apply_protocol(self.protocol, embeddings, labels, self.partition, model.device).headline


def hold_out(
    sequences: list[Sequence], config: Config, held: frozenset[str]
) -> tuple[list[Sequence], Validation | None]:
    """Split the training sequences into those to train on, and a validation on the subjects in `held`."""
    subjects, count = subjects_of(sequence.label for sequence in sequences), config.validation.subjects
    if count == 0:
        return sequences, None
    if count + config.batch.subjects > len(subjects):
        raise InputError(
            f"validation.subjects is {count} and batch.subjects {config.batch.subjects}, "
            f"but the data has {len(subjects)} training subjects"
        )
    if len(held) < count:
        raise InputError(
            f"validation.subjects is {count}, but the weights of --init were trained on all but {len(held)} "
            "of the training subjects"
        )
    kept, validating = (
        [s for s in sequences if (subject_id(s.label.subject) in held) == side] for side in (False, True)
    )
    partition, labels = Partition("validation", subjects - held, held), [s.label for s in validating]
    protocol = protocol_of(dataset_named(config.split.dataset)).for_validation(labels)
    protocol.check(labels, partition)
    console.print(f"Holding out {count:,} training subjects ({len(validating):,} sequences) for validation.")
    sampling = Sampling.of(config)
    return kept, Validation(protocol, partition, validating, sampling)
