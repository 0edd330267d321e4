"""Reads the sequences that a run trains on."""

from pathlib import Path

from gaitformer.config.split import SplitConfig
from gaitformer.console import console
from gaitformer.data.partitions import Partition, as_settings, choose_split, select
from gaitformer.data.sequence import Sequence
from gaitformer.data.source import load_sequences, open_dataset
from gaitformer.evaluation.protocols import check_scorable
from gaitformer.run_folder import PARTITION


def load_training_data(
    path: Path, split: SplitConfig, subject_level: int | None = None
) -> tuple[list[Sequence], Partition, SplitConfig]:
    """Read the training subjects' sequences, after checking that the test subjects can be scored later.

    Returns:
        The sequences, the partition, and the split settings that give this partition again.
    """
    with open_dataset(path, split.dataset, subject_level) as dataset:
        partition = choose_split(dataset.name, dataset.labels, split, dataset.partition)
        console.print(f"Test subjects: {partition.origin}.")
        chosen = select(dataset.labels, partition, "training", path)
        if partition.test or dataset.name != "custom":
            tested = select(dataset.labels, partition, "test", path)
            check_scorable(dataset.name, [dataset.labels[index] for index in tested], partition)
        sequences = load_sequences(dataset, chosen, partition.train, "training")
    return sequences, partition, as_settings(dataset.name, split, partition, PARTITION)
