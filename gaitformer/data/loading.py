"""Loads one side of a split from a pickle tree, and says what it found."""

from gaitformer.configs.schema import subject_numbers
from gaitformer.console import console, track
from gaitformer.data.sequence import Sequence
from gaitformer.data.tree import Entry, read_entries


def load_sequences(entries: list[Entry], subjects: str, role: str) -> list[Sequence]:
    sequences, blank = read_entries(track(entries, f"Reading the {role} sequences"))
    found, wanted = len({sequence.subject for sequence in sequences}), len(subject_numbers(subjects))
    count = str(found) if found == wanted else f"only {found} of the {wanted}"
    frames = sum(len(sequence.frames) for sequence in sequences)
    console.print(
        f"Read {count} {role} subjects ({subjects}): {len(sequences):,} sequences, {frames:,} frames."
    )
    for path in blank:
        console.print(f"  Left out {path}: every frame is blank.")
    return sequences
