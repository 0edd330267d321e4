"""Embeds any number of sequences, holding the frames of only a few hundred at a time."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gaitformer.console import counting
from gaitformer.data.inputs import Item
from gaitformer.data.reading import Reading
from gaitformer.data.sequence import Drop, Sequence
from gaitformer.data.source import default_workers, in_order
from gaitformer.errors import InputError
from gaitformer.evaluation.embed import BatchEmbedder

_HELD_FRAMES = 2**15  # 128 MiB


@dataclass
class Embedded:
    values: Tensor
    kept: list[int] = field(default_factory=list)  # the item of each row
    frames: list[int] = field(default_factory=list)
    lost_files: list[Drop] = field(default_factory=list)  # unreadable frames of sequences that were kept


def embed_items(embed: BatchEmbedder, items: list[Item], on_error: Callable[[str], None]) -> Embedded:
    """`on_error` hears why a sequence has no row, and may raise."""
    result = Embedded(torch.empty(len(items), *embed.shape))
    with counting("Embedding", len(items)) as progress, closing(_windows(items, result, on_error)) as windows:
        for sequences in windows:
            done = first = len(result.kept) - len(sequences)
            batches = embed.plan(sequences)
            for batch, values in zip(batches, embed.each(sequences, batches), strict=True):
                if not values.isfinite().all():
                    raise InputError("the model gives embeddings that are not finite")
                result.values[[first + index for index in batch]] = values
                progress(done := done + len(batch))
    result.values = result.values[: len(result.kept)]
    return result


def _windows(
    items: list[Item], result: Embedded, on_error: Callable[[str], None]
) -> Generator[list[Sequence], None, None]:
    def read(index: int) -> Reading | str:
        try:
            return items[index].read()
        except (InputError, OSError) as error:
            return str(error)

    window, held = [], 0
    with closing(in_order(read, range(len(items)), default_workers())) as readings:
        for index, reading in enumerate(readings):
            if isinstance(reading, str):
                on_error(reading)
                continue
            label = items[index].label
            result.kept.append(index)
            result.frames.append(len(reading.frames))
            result.lost_files += [
                drop._replace(path=f"{label.path}/{drop.path}")
                for drop in reading.drops
                if drop.what != "frame"
            ]
            window.append(Sequence(label, reading.frames, reading.numbers))
            if (held := held + len(reading.frames)) >= _HELD_FRAMES:
                yield window
                window, held = [], 0
    yield window
