"""Embeds sequences in batches."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from gait_kernels import uses_triton, without_triton
from gaitformer import distributed
from gaitformer.console import counting, track
from gaitformer.data.inputs import Item
from gaitformer.data.reading import Reading
from gaitformer.data.sampling import Clips, Sampling, model_input, stack_clips
from gaitformer.data.sequence import Drop, Sequence
from gaitformer.data.source import default_workers, in_order
from gaitformer.devices import DTYPES, full_precision
from gaitformer.errors import GaitFormerError, InputError
from gaitformer.models.base import GaitModel
from gaitformer.models.embedder import Embedder

MAX_ERRORS = {"fp32": 1e-3, "fp16": 2**-7, "bf16": 2**-4}  # relative to the embeddings in fp32
_GPU_LOADERS = 2
_BATCH_FRAMES = 8192  # padding included; a longer sequence goes alone

_HELD_FRAMES = 2**15  # 128 MiB


def plan_batches(lengths: list[int], batch_size: int) -> list[list[int]]:
    """Group indices by similar length, which pads least."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batches and len(batches[-1]) < min(batch_size, _BATCH_FRAMES // lengths[index]):
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches


class BatchEmbedder:
    """Sequences -> fp32 embeddings [N, parts, dim] on the CPU.

    With Triton kernels or in 16 bits, the first batch is checked against PyTorch's operations in fp32.
    """

    def __init__(
        self, model: GaitModel, sampling: Sampling, batch_size: int | None = None, precision: str = "fp32"
    ) -> None:
        self.embedder, self.sampling, self.precision = Embedder(model, DTYPES[precision]), sampling, precision
        self.shape = (model.config.parts * model.config.tokens, model.config.embedding_dim)
        self._on_gpu = model.device.type == "cuda"
        self._batch_size = batch_size or (64 if self._on_gpu else 4)
        self._unchecked = (model.fused and uses_triton(model.device)) or precision != "fp32"

    def plan(self, sequences: list[Sequence]) -> list[list[int]]:
        return plan_batches([self.sampling.count(len(x.frames)) for x in sequences], self._batch_size)

    def each(self, sequences: list[Sequence], batches: list[list[int]]) -> Generator[Tensor, None, None]:
        """Each batch's embeddings. While a GPU works on one batch, threads gather the next ones."""

        def gather(index: int) -> Clips:
            batch = [sequences[member] for member in batches[index]]
            return stack_clips(batch, [self.sampling.indices(len(x.frames)) for x in batch])

        order = range(len(batches))
        gathered = in_order(gather, order, _GPU_LOADERS) if self._on_gpu else (gather(n) for n in order)
        with closing(gathered):
            for clips in gathered:
                embeddings = _embed(self.embedder, clips)
                # fp16 can overflow in any batch.
                if self._unchecked or (self.precision != "fp32" and not embeddings.isfinite().all()):
                    self._check(clips, embeddings)
                    self._unchecked = False
                yield embeddings

    def _check(self, clips: Clips, got: Tensor) -> None:
        with without_triton():
            expected = _embed(Embedder(self.embedder.model), clips)
        error = (got - expected).norm() / expected.norm()
        if error <= MAX_ERRORS[self.precision] or not expected.isfinite().all():
            return
        if self.precision == "fp32":
            raise GaitFormerError(
                f"the Triton kernels are off by {error:.2g} from PyTorch. Run without --fused"
            )
        problem = f"off by {error:.2g} from fp32's" if error.isfinite() else "not finite"
        raise GaitFormerError(
            f"in {self.precision}, this model's embeddings are {problem}. Run with --precision fp32"
        )


def embed_sequences(
    model: GaitModel, sequences: list[Sequence], frames: int, batch_size: int | None = None,
    precision: str = "fp32", progress: bool = True,
) -> Tensor:  # fmt: skip
    """Embeddings [N, parts, dim] on the CPU, from the frames that `Sampling` picks.

    Several processes take turns at the same batches; the first gets all the embeddings, and the others none.
    """
    embed = BatchEmbedder(model, Sampling(frames, model.config.period), batch_size, precision)
    batches, rank, size = embed.plan(sequences), distributed.rank(), distributed.size()
    rounds = [batches[first : first + size] for first in range(0, len(batches), size)]
    embeddings = torch.empty(0 if rank else len(sequences), *embed.shape)
    own_batches = embed.each(sequences, batches[rank::size])
    for turn, own in zip(track(rounds, "Embedding") if progress else rounds, own_batches, strict=False):
        if rank:
            dist.send(own.contiguous(), 0)
            continue
        embeddings[turn[0]] = own
        for other, batch in enumerate(turn[1:], start=1):
            dist.recv(theirs := torch.empty(len(batch), *embed.shape), other)
            embeddings[batch] = theirs
    return embeddings


def _embed(embedder: Embedder, clips: Clips) -> Tensor:
    clips = clips.to(embedder.device)
    with full_precision():
        return embedder(model_input(clips.frames), clips.frame_numbers, clips.lengths).float().cpu()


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
