"""Frame pairs: each frame beside one a little later, so that a 2D convolution can see motion."""

import torch
from torch import Tensor

from gait_kernels.backend import is_eager_cpu
from gait_kernels.clips import valid_steps

_BEYOND = 2**62  # the number of a padded frame: later than any frame


def partner_indices(frame_numbers: Tensor, gap: int, lengths: Tensor | None = None) -> Tensor:
    """For each frame, the place in its clip of the frame nearest to `gap` later: [N, T] -> [N, T].

    Of two that are equally near, the later one is taken. A clip's last frame is its own partner.
    """
    numbers, last = frame_numbers.long(), frame_numbers.shape[1] - 1
    if lengths is not None:
        numbers = torch.where(valid_steps(lengths, numbers.shape[1]), numbers, _BEYOND)
    wanted = numbers + gap
    if torch.compiler.is_compiling():  # ONNX has no searchsorted
        earlier = (numbers[:, None, :] < wanted[:, :, None]).long().sum(dim=2)
    else:
        earlier = torch.searchsorted(numbers.contiguous(), wanted.contiguous())
    before, after = (earlier - 1).clamp(min=0), earlier.clamp(max=last)
    return torch.where(numbers.gather(1, after) - wanted <= wanted - numbers.gather(1, before), after, before)


def with_partners(frames: Tensor, frame_numbers: Tensor, gap: int, lengths: Tensor | None = None) -> Tensor:
    """[N, T, H, W] -> [N, T, 2, H, W], channels-last: each frame, and its partner."""
    starts = torch.arange(frames.shape[0], device=frames.device)[:, None] * frames.shape[1]
    places = starts + partner_indices(frame_numbers, gap, lengths)
    partners = frames.flatten(0, 1).index_select(0, places.flatten()).view(frames.shape)
    if is_eager_cpu(frames) and frames.dtype == torch.float32:  # a third of the time that `stack` takes
        return torch.view_as_real(torch.complex(frames, partners)).movedim(4, 2)
    return torch.stack([frames, partners], dim=4).movedim(4, 2)
