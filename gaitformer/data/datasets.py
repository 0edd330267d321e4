"""Opens what `--data` names, a store or a source, and loads one side of its split."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gaitformer.console import console
from gaitformer.data.archives import Archives
from gaitformer.data.labels import Naming
from gaitformer.data.layouts import LAYOUTS
from gaitformer.data.sequence import Sequence
from gaitformer.data.source import Source, describe_drops
from gaitformer.data.splits import subjects_of
from gaitformer.data.store import Store, is_store
from gaitformer.errors import InputError

Dataset = Store | Source


@contextmanager
def open_dataset(
    path: Path, name: str = "auto", subject_level: int | None = None, prefer: str | None = None
) -> Iterator[Dataset]:
    """A source can be read only within the block. What was read stays valid after it.

    The other arguments are those of `Naming`.
    """
    if is_store(path):
        store = Store(path)
        if name not in ("auto", "custom", store.name):
            raise InputError(f"{path} is a store of {store.name}, not of {name}")
        if name == "custom" != store.name:
            store.name, store.partition, store.split_given = name, None, False
        notes = store.settle_subjects(subject_level)
        summary = f"Opened a store of {LAYOUTS[store.name].title}: {len(store.labels):,} sequences."
        console.print("\n".join([summary, *notes]))
        yield store
        return
    with Archives(scratch=None) as archives:
        source = Source(path, Naming(name, subject_level, prefer), archives)
        console.print("\n".join([source.describe(), *describe_drops(source.drops)]))
        yield source


def load_sequences(dataset: Dataset, indices: list[int], wanted: frozenset[str], role: str) -> list[Sequence]:
    sequences = dataset.read(indices)
    missing = sorted(
        wanted - subjects_of(sequence.label for sequence in sequences), key=lambda x: (len(x), x)
    )
    count = f"only {len(wanted) - len(missing):,} of the {len(wanted):,}" if missing else f"{len(wanted):,}"
    frames = sum(len(sequence.frames) for sequence in sequences)
    console.print(f"Read {count} {role} subjects: {len(sequences):,} sequences, {frames:,} frames.")
    if missing:
        console.print(f"  Not in the data: {', '.join(map(repr, missing[:5]))}{', ...' * (len(missing) > 5)}")
    return sequences
