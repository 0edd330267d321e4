"""The samplers of GaitBase and DeepGaitV2: any frames of a walk, or most of the frames in a window."""

from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gaitformer.config.limits import require
from gaitformer.data.sampling import Clips
from gaitformer.masks.sequence import Sequence
from gaitformer.registry import register
from gaitformer.training.samplers import BatchSampler

_ALL = slice(None)


@register("sampler", "random")
class RandomFrames(BatchSampler):
    """Any frames of a walk, put in order. Frames repeat only if the walk has too few.

    Args:
        span: Sample from a random stretch of at most this many frames. 0 is the whole walk.
        fewest_frames: If not 0, each batch draws its clips' length from this number to batch.frames.
    """

    def __init__(self, span: int = 0, fewest_frames: int = 0, **settings: Any) -> None:
        super().__init__(span=span or np.iinfo(np.int64).max, **settings)
        require(locals(), "batch.", "fewest_frames", 0, self.batch.frames)
        self.fewest_frames = fewest_frames

    def draw(self, rng: np.random.Generator, share: slice = _ALL) -> tuple[Clips, Tensor]:
        sampler = copy(self)  # several threads draw at once
        if self.fewest_frames:
            frames = int(rng.integers(self.fewest_frames, self.batch.frames + 1))
            sampler.batch = replace(self.batch, frames=frames)
        return BatchSampler.draw(sampler, rng, share)

    @property
    def window(self) -> int:
        return self.span

    def pick_frames(self, length: int, rng: np.random.Generator) -> NDArray[np.int64]:
        window, count = min(self.window, length), self.batch.frames
        return rng.integers(length - window + 1) + np.sort(rng.choice(window, count, replace=window < count))


@register("sampler", "window")
class WindowFrames(RandomFrames):
    """Consecutive frames, less a few that are skipped at random. A short walk is looped.

    Args:
        skipped_frames: How many more frames the window has than the clip.
    """

    def __init__(self, skipped_frames: int = 4, **settings: Any) -> None:
        super().__init__(**settings)
        require(locals(), "batch.", "skipped_frames", 0)
        self.skipped_frames = skipped_frames

    @property
    def window(self) -> int:
        return min(self.span, self.batch.frames + self.skipped_frames)

    def pick_walks(self, walks: list[Sequence], rng: np.random.Generator) -> list[Sequence]:
        return [_looped(walk, self.window) for walk in super().pick_walks(walks, rng)]


def _looped(walk: Sequence, least: int) -> Sequence:
    """The walk, repeated until it has `least` frames. Its frame numbers go on counting."""
    numbers, laps = walk.frame_numbers, -(-least // len(walk.frames))
    if laps == 1:
        return walk
    later = np.arange(laps)[:, None] * (numbers[-1] - numbers[0] + 1)
    return replace(walk, frames=np.tile(walk.frames, (laps, 1, 1)), frame_numbers=(later + numbers).ravel())
