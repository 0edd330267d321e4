"""Samplers draw a training batch: its people, their walks, and frames of each walk."""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gaitformer.config.model import ModelConfig
from gaitformer.config.schema import BatchConfig, Config
from gaitformer.data.sampling import Clips, Sampling, stack_clips, tsn_indices
from gaitformer.errors import InputError
from gaitformer.masks.sequence import Sequence
from gaitformer.registry import register

_ALL = slice(None)


@register("sampler", "tsn")
class BatchSampler:
    """Draws people, walks of each, and one random frame from each equal segment of a walk (TSN).

    For a sampler of your own, derive from it and override `pick_walks` or `pick_frames`.

    Args:
        span: Sample from a random stretch of at most this many frames. 0 is 7 periods: a usual walk.
    """

    motion_gap = 0  # `build_sampler` sets it to the model's; each frame then comes with its partner

    def __init__(
        self, sequences: list[Sequence], batch: BatchConfig, period: int = ModelConfig.period, span: int = 0
    ) -> None:
        by_subject: dict[str, list[Sequence]] = {}
        for sequence in sequences:
            by_subject.setdefault(sequence.label.subject, []).append(sequence)
        self.batch, self.span = batch, span or Sampling(batch.frames, period).stretch
        self.classes = [by_subject[subject] for subject in sorted(by_subject)]
        if self.span < batch.frames:
            raise InputError(f"batch.span must be 0 or at least batch.frames ({batch.frames}), got {span}")
        if len(self.classes) < batch.subjects:
            raise InputError(
                f"batch.subjects is {batch.subjects}, but the data has {len(self.classes)} training subjects"
            )

    def draw(self, rng: np.random.Generator, share: slice = _ALL) -> tuple[Clips, Tensor]:
        """A share of the clips, and the class labels [N] of all. The share changes no draw."""
        labels = rng.choice(len(self.classes), self.batch.subjects, replace=False)
        chosen = [walk for label in labels for walk in self.pick_walks(self.classes[label], rng)]
        picks = [self.pick_frames(len(walk.frames), rng) for walk in chosen]
        clips = stack_clips(chosen[share], picks[share])
        if self.motion_gap:
            later = [_partners(x, pick, self.motion_gap) for x, pick in zip(chosen, picks, strict=True)]
            pairs = torch.stack([clips.frames, stack_clips(chosen[share], later[share]).frames], dim=2)
            clips = Clips(pairs, clips.frame_numbers, clips.lengths)
        return clips, torch.from_numpy(labels.repeat(self.batch.sequences))

    def pick_walks(self, walks: list[Sequence], rng: np.random.Generator) -> list[Sequence]:
        """`batch.sequences` of one person's walks. If there are too few, they repeat in turn."""
        return [walks[index] for index in np.resize(rng.permutation(len(walks)), self.batch.sequences)]

    def pick_frames(self, length: int, rng: np.random.Generator) -> NDArray[np.int64]:
        """`batch.frames` indices into a walk of `length` frames. They must never decrease."""
        span = min(self.span, length)
        first = rng.integers(length - span + 1) if span < length else 0
        return first + tsn_indices(span, self.batch.frames, rng)


def _partners(walk: Sequence, pick: NDArray[np.int64], gap: int) -> NDArray[np.int64]:
    """For each picked frame, the walk's frame nearest to `gap` later, as the model would pair them."""
    numbers = walk.frame_numbers
    return np.abs(numbers - numbers[pick, None] - (gap + 0.25)).argmin(axis=1)  # a tie goes to the later


@register("sampler", "balanced")
class BalancedSampler(BatchSampler):
    """As tsn, but a person's walks in a batch cover their kinds of condition, such as nm, bg and cl.

    A kind is a condition's name without the number at its end, so `coat-01` and `coat2` are one kind. Each
    kind gives the same number of walks, and places that are left over go to any of the person's other walks.
    """

    def pick_walks(self, walks: list[Sequence], rng: np.random.Generator) -> list[Sequence]:
        kinds: dict[str, list[int]] = {}
        for index in rng.permutation(len(walks)).tolist():
            kinds.setdefault(condition_kind(walks[index].label.condition), []).append(index)
        count, groups = self.batch.sequences, list(kinds.values())
        if len(groups) > count:
            groups = [groups[index] for index in rng.choice(len(groups), count, replace=False)]
        taken = [index for group in groups for index in group[: count // len(groups)]]
        rest = [index for index in rng.permutation(len(walks)).tolist() if index not in taken]
        return [walks[index] for index in np.resize(taken + rest, count)]


@cache
def condition_kind(condition: str) -> str:
    """Return a condition without the number at its end: nm-01 gives nm."""
    return condition.rstrip("0123456789").rstrip(" -_#.").casefold()


def build_sampler(config: Config, sequences: list[Sequence]) -> BatchSampler:
    part = config.batch.parts["sampler"]
    sampler = part.build(sequences=sequences, batch=config.batch, period=config.model.period)
    sampler.motion_gap = config.model.motion_gap
    return sampler
