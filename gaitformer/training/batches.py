"""Training batches: drawn on the host, ahead of their step, and finished on the device."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gaitformer.config.schema import Config
from gaitformer.errors import InputError
from gaitformer.runtime import distributed
from gaitformer.runtime.cores import in_order
from gaitformer.training.augment import Drawn, apply_augmentation, draw_augmentation
from gaitformer.training.samplers import BatchSampler
from gaitformer.training.step import Batch


class HostBatch(NamedTuple):
    tensors: list[Any]  # uint8 frames [N, T, 64, 64], their numbers, the labels, and any warps and erasures
    edits: list[list[Callable[..., Tensor]]]

    def finish(self, device: torch.device) -> Batch:
        """Copy, scale and augment. From pinned memory, none of it waits for the device."""
        moved: list[Any] = [None if x is None else x.to(device, non_blocking=True) for x in self.tensors]
        frames, numbers, labels, warps, erasures = moved
        # A clip's partners, if it has them, are augmented as further frames of it.
        augmented = apply_augmentation(frames.flatten(1, -3), Drawn(warps, erasures, self.edits))
        return Batch(augmented.unflatten(1, frames.shape[1:-2]), numbers, labels)


def draw_on_host(
    sampler: BatchSampler, config: Config, step: int, device: torch.device, share: slice | None = None
) -> HostBatch:
    """Draw a step's batch. It depends only on the data, the seed and the step, not on the processes."""
    rng = np.random.default_rng([config.seed, step])
    share = share or distributed.share(config.batch.subjects * config.batch.sequences)
    clips, labels = sampler.draw(rng, share)
    if clips.lengths is not None or (clips.frame_numbers.diff() < 0).any():
        raise InputError(
            f"the sampler {config.batch.sampler} must give clips of one length, with frames in order"
        )
    warps, erasures, edits = draw_augmentation(len(labels), config.augment, rng, share)
    tensors = [clips.frames, clips.frame_numbers, labels, warps, erasures]
    if device.type != "cuda":
        return HostBatch(tensors, edits)
    with torch.cuda.device(device):  # a new thread starts on GPU 0
        return HostBatch([None if x is None else x.pin_memory() for x in tensors], edits)


def draw_batch(
    sampler: BatchSampler, config: Config, step: int, device: torch.device, share: slice | None = None
) -> Batch:
    return draw_on_host(sampler, config, step, device, share).finish(device)


def stream_batches(
    sampler: BatchSampler, config: Config, steps: range, device: torch.device, workers: int
) -> Generator[Batch, None, None]:
    """The batches of `steps`, with `workers` threads drawing ahead. Their number changes no batch."""
    if workers == 0:
        yield from (draw_batch(sampler, config, step, device) for step in steps)
        return
    with closing(in_order(lambda step: draw_on_host(sampler, config, step, device), steps, workers)) as drawn:
        yield from (batch.finish(device) for batch in drawn)
