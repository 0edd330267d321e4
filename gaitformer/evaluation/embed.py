"""Embeds sequences in batches."""

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from gait_kernels import uses_triton, without_triton
from gaitformer import distributed
from gaitformer.console import track
from gaitformer.data.sampling import Clips, model_input, stack_clips, tsn_indices
from gaitformer.data.sequence import Sequence
from gaitformer.errors import GaitFormerError
from gaitformer.models.embedder import Embedder
from gaitformer.models.gaitformer import GaitFormer

_BATCH_FRAMES = 8192  # padding included; a longer sequence goes alone
_MAX_KERNEL_ERROR = 1e-3


def plan_batches(lengths: list[int], batch_size: int) -> list[list[int]]:
    """Group indices by similar length, which pads least."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batches and len(batches[-1]) < min(batch_size, _BATCH_FRAMES // lengths[index]):
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches


def embed_sequences(
    model: GaitFormer, sequences: list[Sequence], frames: int | None, batch_size: int | None = None,
    progress: bool = True,
) -> Tensor:  # fmt: skip
    """Embeddings [N, parts, dim] on the CPU, from `frames` segment centres or, with None, from all frames.

    This runs in full fp32. In less, rounding would depend on the batch size enough to change a ranking.
    Several processes take turns at the same batches; the first gets all the embeddings, and the others none.
    """
    embedder, rank, size = Embedder(model), distributed.rank(), distributed.size()
    device, shape = embedder.device, (model.config.parts * model.config.tokens, model.config.embedding_dim)
    lengths = [len(sequence.frames) for sequence in sequences]
    picks = [np.arange(length) if frames is None else tsn_indices(length, frames) for length in lengths]
    batches = plan_batches(list(map(len, picks)), batch_size or (64 if device.type == "cuda" else 4))
    rounds = [batches[first : first + size] for first in range(0, len(batches), size)]
    embeddings = torch.empty(0 if rank else len(sequences), *shape)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        for turn in track(rounds, "Embedding") if progress else rounds:
            if rank >= len(turn):
                break
            clips = stack_clips(
                [sequences[index] for index in turn[rank]], [picks[index] for index in turn[rank]]
            )
            own = _embed(embedder, clips)
            if turn is rounds[0] and model.fused and uses_triton(device):
                _check_kernels(embedder, clips, own)
            if rank:
                dist.send(own.contiguous(), 0)
                continue
            embeddings[turn[0]] = own
            for other, batch in enumerate(turn[1:], start=1):
                dist.recv(theirs := torch.empty(len(batch), *shape), other)
                embeddings[batch] = theirs
    return embeddings


def _embed(embedder: Embedder, clips: Clips) -> Tensor:
    clips = clips.to(embedder.device)
    return embedder(model_input(clips.frames), clips.frame_numbers, clips.lengths).cpu()


def _check_kernels(embedder: Embedder, clips: Clips, got: Tensor) -> None:
    with without_triton():
        expected = _embed(Embedder(embedder.model), clips)
    error = (got - expected).norm() / expected.norm()
    if expected.isfinite().all() and not error <= _MAX_KERNEL_ERROR:
        raise GaitFormerError(f"the Triton kernels are off by {error:.2g} from PyTorch. Run without --fused")
