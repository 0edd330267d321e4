"""Embeds sequences in batches."""

import numpy as np
import torch
from torch import Tensor

from gaitformer.console import track
from gaitformer.data.sampling import model_input, stack_clips, tsn_indices
from gaitformer.data.sequence import Sequence
from gaitformer.models.gaitformer import GaitFormer


@torch.no_grad()
def embed_sequences(
    model: GaitFormer, sequences: list[Sequence], frames: int | None, batch_size: int | None = None
) -> Tensor:
    """Embeddings [N, parts, dim] on the CPU, from `frames` segment centres or, with None, from all frames.

    This runs in full fp32. In less, rounding would depend on the batch size enough to change a ranking.
    """
    model.eval()
    device = model.head.projection.device
    batch_size = batch_size or (64 if device.type == "cuda" else 4)
    lengths = [len(sequence.frames) for sequence in sequences]
    picks = [np.arange(length) if frames is None else tsn_indices(length, frames) for length in lengths]
    order = sorted(range(len(sequences)), key=lambda index: len(picks[index]))  # similar lengths pad least
    embeddings = torch.empty(
        len(sequences), model.config.parts * model.config.tokens, model.config.embedding_dim
    )
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for start in track(range(0, len(order), batch_size), "Embedding"):
            batch = order[start : start + batch_size]
            clips = stack_clips([sequences[index] for index in batch], [picks[index] for index in batch]).to(
                device
            )
            embeddings[batch] = model(model_input(clips.frames), clips.frame_numbers, clips.lengths).cpu()
    return embeddings
