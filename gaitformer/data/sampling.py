"""From sequences to batches of clips: TSN sampling, and the draw of subjects for the triplet loss."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gaitformer.config.model import ModelConfig
from gaitformer.config.schema import BatchConfig, Config
from gaitformer.data.sequence import MARGIN, SIZE, Sequence
from gaitformer.errors import InputError
from gaitformer.registry import register

_ALL = slice(None)
_GOLDEN = (5**0.5 - 1) / 2
_STRETCH_PERIODS = 7  # 210 frames; CASIA-B's longest walk has 204
_RUN = 4  # samples in a row that are each other's partners


@dataclass(frozen=True)
class Clips:
    frames: Tensor  # uint8 [N, T, 64, 64], or with partners [N, T, 2, 64, 64]
    frame_numbers: Tensor  # [N, T]
    lengths: Tensor | None  # [N], or None where nothing is padded

    def to(self, device: torch.device) -> "Clips":
        lengths = None if self.lengths is None else self.lengths.to(device)
        return Clips(self.frames.to(device), self.frame_numbers.to(device), lengths)


def model_input(frames: Tensor) -> Tensor:
    """[..., 64, 64] in 0..255 -> [..., 64, 44] in 0..1."""
    cut = frames[..., MARGIN:-MARGIN]
    return cut / 255 if cut.is_floating_point() else cut.to(torch.get_default_dtype()).div_(255)


def tsn_indices(length: int, count: int, rng: np.random.Generator | None = None) -> NDArray[np.int64]:
    """One frame from each of `count` equal segments: a random one, or the centre one without `rng`."""
    # floor((i + r) L / T) in integers: only the whole part of r L matters.
    offsets = length // 2 if rng is None else rng.integers(length, size=count)
    return (np.arange(count) * length + offsets) // count


def _uneven_indices(length: int, count: int) -> NDArray[np.int64]:
    segments = np.arange(count)
    return (segments * length + ((0.5 + segments * _GOLDEN) % 1 * length).astype(np.int64)) // count


@dataclass(frozen=True)
class Sampling:
    """The frames that an embedding is taken from: `frames` segment centres, or with 0 all of them.

    A recording longer than a usual walk gives that many for each stretch of it. Spread over the whole, they
    would lie so far apart that a trend's window held one, and the seasonal part would vanish. Their places
    in the segments advance by the golden ratio, since an even pace can keep meeting the same few poses.
    With a `limit`, the frames after that many are left out first.

    A model that pairs frames `gap` apart needs its partners among the samples. Where these would lie over 1.5
    gaps apart, they come in runs of 4, `gap` apart, and it is the runs that are spread over the walk.
    """

    frames: int
    period: int
    limit: int = 0
    gap: int = 0

    @classmethod
    def of(cls, config: Config) -> "Sampling":
        return cls(config.test_frames, config.model.period, config.test_limit, config.model.motion_gap)

    @property
    def stretch(self) -> int:
        return max(_STRETCH_PERIODS * self.period, self.frames)

    def count(self, length: int) -> int:
        length = min(length, self.limit or length)
        return self.frames * -(-length // self.stretch) or length

    def indices(self, length: int) -> NDArray[np.int64]:
        count, length = self.count(length), min(length, self.limit or length)
        if 0 < 1.5 * self.gap * count < length:
            skipped = _uneven_indices(length - self.gap * (count - 1), -(-count // _RUN))
            return self.gap * np.arange(count) + skipped.repeat(_RUN)[:count]
        if length <= self.stretch or not self.frames:
            return tsn_indices(length, count)
        return _uneven_indices(length, count)

    def __str__(self) -> str:
        taken = f"{self.frames} samples of every {self.stretch} frames" if self.frames else "all frames"
        return f"{taken} among the first {self.limit}" if self.limit else taken


def stack_clips(sequences: list[Sequence], picks: list[NDArray[np.int64]]) -> Clips:
    """Take the picked frames of each sequence, padded with zeros to the longest pick."""
    lengths = [len(pick) for pick in picks]
    frames = np.zeros((len(picks), max(lengths), SIZE, SIZE), np.uint8)
    numbers = np.zeros(frames.shape[:2], np.int64)
    for row, (sequence, pick) in enumerate(zip(sequences, picks, strict=True)):
        frames[row, : len(pick)] = sequence.frames[pick]
        numbers[row, : len(pick)] = sequence.frame_numbers[pick]
    padded = min(lengths) < max(lengths)
    return Clips(
        torch.from_numpy(frames), torch.from_numpy(numbers), torch.tensor(lengths) if padded else None
    )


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
    """nm-01 -> nm"""
    return condition.rstrip("0123456789").rstrip(" -_#.").casefold()


def build_sampler(config: Config, sequences: list[Sequence]) -> BatchSampler:
    part = config.batch.parts["sampler"]
    sampler = part.build(sequences=sequences, batch=config.batch, period=config.model.period)
    sampler.motion_gap = config.model.motion_gap
    return sampler
