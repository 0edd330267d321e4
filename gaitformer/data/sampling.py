"""Chooses the frames of a walk that a model sees, and stacks them into a batch of clips."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gaitformer.config.schema import Config
from gaitformer.masks.sequence import MARGIN, SIZE, Sequence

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
    """Cut aligned frames [..., 64, 64] to 44 columns, and scale them from 0..255 to 0..1."""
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
