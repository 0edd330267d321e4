"""Both streams from one tensor of frames, in PyTorch operations. The kernels follow the same steps.

With A the averaging matrix, the seasonal part is (I - A) x. So its scores are (I - A) (x u), its output is
((I - A)^T p)^T x, and it need not exist. Those weights sum to zero, and rounded to 16 bits they would let
part of the frames' offset through. Hence the mean over time is taken out first, and I - A applied in fp32.
"""

import torch
from torch import Tensor

from gait_kernels.clips import fill_padding, valid_steps
from gait_kernels.temporal.decomposition.reference import averaging_matrix
from gait_kernels.temporal.decomposition.windows import trend_windows
from gait_kernels.temporal.position_add.reference import add_position
from gait_kernels.temporal.two_streams.reference import Streams, from_rows, stretch_weights, to_rows


def open_streams(
    frames: Tensor, table: Tensor, frame_numbers: Tensor, lengths: Tensor | None, tokens: int
) -> Streams:
    steps, wide = frames.shape[2], torch.promote_types(frames.dtype, torch.float32)
    average = averaging_matrix(trend_windows(frame_numbers, table.shape[0], lengths), wide)  # [N, T, T]
    detrend = torch.eye(steps, dtype=wide, device=frames.device) - average

    full = add_position(frames, table, frame_numbers, lengths)
    count = steps if lengths is None else lengths[:, None, None, None]
    # The results are the same for any constant here, so it needs no gradient.
    mean = (full.detach().sum(dim=2, keepdim=True, dtype=wide) / count).to(frames.dtype)
    centred = fill_padding(full - mean, lengths)
    offsets = torch.stack([mean, torch.zeros_like(mean)])[:, None]

    def on_seasonal_rows(rows: Tensor, matrix: Tensor) -> Tensor:
        full_rows, seasonal_rows = rows.chunk(2, dim=2)
        return torch.cat([full_rows, (seasonal_rows.flatten(1, 2) @ matrix).view_as(seasonal_rows)], dim=2)

    def attend(queries: Tensor) -> Tensor:
        rows = to_rows(queries).contiguous()  # or a CPU copies each of the many small matrices on its own
        scores = on_seasonal_rows((rows @ centred.mT).to(wide), detrend.mT)  # [N, P, 2 H K, T]
        if lengths is not None:
            scores = torch.where(valid_steps(lengths, steps)[:, None, None], scores, -torch.inf)
        weights = on_seasonal_rows(scores.softmax(dim=-1), detrend).to(frames.dtype)
        mixed = weights @ centred
        if mixed.requires_grad and not torch.compiler.is_compiling():
            mixed.register_hook(lambda grad: grad if grad is None else grad.contiguous())
        return offsets + from_rows(mixed, tokens)

    pooling = (stretch_weights(frames, tokens, lengths, wide) @ average[:, None]).to(frames.dtype)
    return Streams(mean + pooling @ centred, attend)
