"""Embeds sequences in batches."""

from contextlib import AbstractContextManager

import torch
import torch.distributed as dist
from torch import Tensor

from gait_kernels import uses_triton, without_triton
from gaitformer import distributed
from gaitformer.console import track
from gaitformer.data.sampling import Clips, Sampling, model_input, stack_clips
from gaitformer.data.sequence import Sequence
from gaitformer.devices import DTYPES
from gaitformer.errors import GaitFormerError
from gaitformer.models.base import GaitModel
from gaitformer.models.embedder import Embedder

MAX_PATH_ERROR = 1e-3
_BATCH_FRAMES = 8192  # padding included; a longer sequence goes alone


def full_precision() -> AbstractContextManager[None]:
    """In less than fp32, rounding would depend on the batch size enough to change a ranking."""
    return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)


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
    """Sequences -> embeddings [N, parts, dim] on the CPU. The first batch checks the Triton kernels."""

    def __init__(
        self, model: GaitModel, sampling: Sampling, batch_size: int | None = None, precision: str = "fp32"
    ) -> None:
        self.embedder, self.sampling = Embedder(model, DTYPES[precision]), sampling
        self.shape = (model.config.parts * model.config.tokens, model.config.embedding_dim)
        self._batch_size = batch_size or (64 if model.device.type == "cuda" else 4)
        self._unchecked = model.fused and uses_triton(model.device)

    def plan(self, sequences: list[Sequence]) -> list[list[int]]:
        return plan_batches([self.sampling.count(len(x.frames)) for x in sequences], self._batch_size)

    def __call__(self, batch: list[Sequence]) -> Tensor:
        clips = stack_clips(batch, [self.sampling.indices(len(x.frames)) for x in batch])
        embeddings = _embed(self.embedder, clips)
        if self._unchecked:
            _check_kernels(self.embedder, clips, embeddings)
            self._unchecked = False
        return embeddings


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
    for turn in track(rounds, "Embedding") if progress else rounds:
        if rank >= len(turn):
            break
        own = embed([sequences[index] for index in turn[rank]])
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


def _check_kernels(embedder: Embedder, clips: Clips, got: Tensor) -> None:
    with without_triton():
        expected = _embed(Embedder(embedder.model), clips)
    error = (got - expected).norm() / expected.norm()
    if expected.isfinite().all() and not error <= MAX_PATH_ERROR:
        raise GaitFormerError(f"the Triton kernels are off by {error:.2g} from PyTorch. Run without --fused")
