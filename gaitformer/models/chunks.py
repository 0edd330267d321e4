"""Cuts a batch into chunks for inference, so that its working memory does not grow with N or T."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from gaitformer.models.layers import Steps

_STEPS_PER_REACH = 12  # a shorter stretch would be mostly overlap


def spans(total: int, most: int) -> list[slice]:
    """Cut a length into the fewest, nearly equal stretches of at most `most`."""
    size = -(-total // -(-total // max(most, 1)))
    return [slice(first, first + size) for first in range(0, total, size)]


def groups(clips: Steps, most: int) -> Iterator[Steps]:
    """Yield groups of whole clips with up to `most` frames. On a CPU, each is cut to its longest clip."""
    frames, numbers, lengths = clips
    for span in spans(len(frames), most // frames.shape[1]):
        own, steps = None if lengths is None else lengths[span], frames.shape[1]
        if own is not None and own.is_cpu:
            shortest, steps = map(int, own.aminmax())
            own = own if shortest < steps else None
        yield Steps(frames[span, :steps], numbers[span, :steps], own)


def singly(clips: Steps) -> Iterator[Steps]:
    """Yield each clip alone, without its padding."""
    frames, numbers, lengths = clips
    for index, length in enumerate([None] * len(frames) if lengths is None else lengths.tolist()):
        yield Steps(frames[index, None, :length], numbers[index, None, :length], None)


def stretches(clip: Steps, most: int, reach: int, stride: int) -> Iterator[tuple[Steps, slice]]:
    """An unpadded clip in stretches of time, and which steps to keep of each stretch's output.

    A step of the output stands for `stride` frames, and depends on `reach` steps to either side.
    """
    frames, numbers, _ = clip
    for span in spans(max(1, frames.shape[1] // stride), max(most // stride, _STEPS_PER_REACH * reach)):
        first = max(0, span.start - reach)
        taken = slice(stride * first, stride * (span.stop + reach))
        yield Steps(frames[:, taken], numbers[:, taken], None), slice(span.start - first, span.stop - first)


def join(chunks: list[Steps]) -> Steps:
    """The features [N, P, T, C] of several groups of clips as one batch, padded to the longest."""
    if len(chunks) == 1:
        return chunks[0]
    sizes = [chunk.values.shape[2] for chunk in chunks]
    padded = [(*chunk, size, max(sizes) - size) for chunk, size in zip(chunks, sizes, strict=True)]
    features = torch.cat([F.pad(x, (0, 0, 0, gap)) if gap else x for x, _, _, _, gap in padded])
    numbers = torch.cat([F.pad(x, (0, gap)) for _, x, _, _, gap in padded])
    if len(set(sizes)) == 1 and all(chunk.lengths is None for chunk in chunks):
        return Steps(features, numbers, None)
    lengths = [numbers.new_full(x.shape[:1], size) if own is None else own for x, _, own, size, _ in padded]
    return Steps(features, numbers, torch.cat(lengths))


def over_parts(aggregate: Callable[[Tensor], Tensor], features: Tensor, most: int) -> Tensor:
    """Apply `aggregate` to a few body parts at a time, of at most `most` elements unless it is one."""
    parts = spans(features.shape[1], most // features[:, 0].numel())
    return torch.cat([aggregate(features[:, span]) for span in parts], dim=1)
