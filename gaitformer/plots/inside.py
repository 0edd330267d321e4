"""What a model computes on the way through one walk, on the reference path."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gait_kernels.decomposition.reference import decompose
from gaitformer.data.sampling import model_input
from gaitformer.data.sequence import Sequence
from gaitformer.fusion.transform import plain_copy
from gaitformer.models.model import GaitModel
from gaitformer.models.temporal.tam import CrossAttention
from gaitformer.models.temporal.tpa import TPA


@dataclass(frozen=True)
class Inside:
    """Features are [P, T, C]. A step is a frame, or three in GaitGL. What the model lacks is None."""

    title: str
    silhouettes: Tensor  # [T, 64, 44], of each step
    numbers: NDArray[np.int64]
    period: int
    features: Tensor
    positioned: Tensor | None = None
    trend: Tensor | None = None
    seasonal: Tensor | None = None
    attention: Tensor | None = None  # [blocks, streams, P, T], the mean over heads and tokens


@torch.no_grad()
def look_inside(model: GaitModel, walk: Sequence, frames: int, title: str) -> Inside:
    """On the walk's first `frames` frames, all of them."""
    clip, given = model_input(torch.tensor(walk.frames[:frames])), torch.tensor(walk.frame_numbers[:frames])
    model = plain_copy(model)
    vars(model.backbone)["max_before_bands"] = False  # the figures need every step
    features, numbers, _ = model.encode(clip[None], given[None])
    silhouettes, tpa = clip[torch.searchsorted(given, numbers[0])], model.temporal
    known = (title, silhouettes, numbers[0].numpy(), model.config.period, features[0])
    if not isinstance(tpa, TPA):
        return Inside(*known)

    weights: list[Tensor] = []
    hooks = [
        module.register_forward_pre_hook(lambda own, inputs: weights.append(own.weights(*inputs[:2])[0]))
        for module in tpa.modules()
        if isinstance(module, CrossAttention)
    ]
    tpa(features, numbers)
    for hook in hooks:
        hook.remove()
    attention = torch.stack(weights).mean(dim=(2, 3)).unflatten(0, (len(tpa.blocks), -1))
    full = tpa.add_positions(features, numbers)
    trend, seasonal = (x[0] for x in decompose(full, numbers, tpa.period)) if tpa.decompose else (None, None)
    return Inside(*known, None if tpa.position == "none" else full[0], trend, seasonal, attention)
