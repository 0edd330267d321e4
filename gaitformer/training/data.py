"""Reads the sequences that a run trains on."""

from pathlib import Path

from gaitformer.config.split import SplitConfig
from gaitformer.console import console
from gaitformer.data.partitions import Partition, as_settings, choose_split, select
from gaitformer.data.sequence import Sequence
from gaitformer.data.source import load_sequences, open_dataset
from gaitformer.evaluation.protocols import protocol_of
from gaitformer.run_folder import PARTITION


def load_training_data(
    path: Path, split: SplitConfig, subject_level: int | None = None
) -> tuple[list[Sequence], Partition, SplitConfig]:
    """Read the training subjects' sequences, after checking that the test subjects can be scored later.

    Returns:
        The sequences, the partition, and the split settings that give this partition again.
    """
    with open_dataset(path, split.dataset, subject_level) as data:
        dataset, labels = data.dataset, data.labels
        partition = choose_split(dataset, labels, split, data.partition)
        console.print(f"Test subjects: {partition.origin}.")
        chosen = select(labels, partition, "training", path)
        if partition.test or dataset.has_official_split:
            tested = select(labels, partition, "test", path)
            protocol_of(dataset).check([labels[index] for index in tested], partition)
        sequences = load_sequences(data, chosen, partition.train, "training")
    return sequences, partition, as_settings(dataset, split, partition, PARTITION)
