"""Embeds sequences in batches."""

import numpy as np
import torch
from torch import Tensor

from gait_kernels import uses_triton, without_triton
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
    model: GaitFormer, sequences: list[Sequence], frames: int | None, batch_size: int | None = None
) -> Tensor:
    """Embeddings [N, parts, dim] on the CPU, from `frames` segment centres or, with None, from all frames.

    This runs in full fp32. In less, rounding would depend on the batch size enough to change a ranking.
    """
    embedder = Embedder(model)
    device = embedder.device
    lengths = [len(sequence.frames) for sequence in sequences]
    picks = [np.arange(length) if frames is None else tsn_indices(length, frames) for length in lengths]
    batches = plan_batches(list(map(len, picks)), batch_size or (64 if device.type == "cuda" else 4))
    embeddings = torch.empty(
        len(sequences), model.config.parts * model.config.tokens, model.config.embedding_dim
    )
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for batch in track(batches, "Embedding"):
            clips = stack_clips([sequences[index] for index in batch], [picks[index] for index in batch])
            embeddings[batch] = _embed(embedder, clips)
            if batch is batches[0] and model.fused and uses_triton(device):
                _check_kernels(embedder, clips, embeddings[batch])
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
