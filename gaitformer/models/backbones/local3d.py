"""3DLocal (Huang et al., ICCV 2021): six body parts, each located and convolved in space and time."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gait_kernels.maximum import maximum
from gaitformer.errors import InputError
from gaitformer.models.backbones.gaitset import SetEncoder
from gaitformer.models.layers import SMALL_STAGES, Widths, clip_conv
from gaitformer.registry import register

_ROWS, _COLUMNS = 16, 11
# Where each part is expected: its height and width in the maps' pixels, and its centre's x and y in 0..1
BODY_PARTS = {
    "head": (2, 4, 0.5, 1 / 16),
    "torso": (8, 10, 0.5, 3 / 8),
    "left_arm": (3, 3, 0.3, 0.5),
    "right_arm": (3, 3, 0.7, 0.5),
    "left_leg": (6, 5, 0.3, 0.8),
    "right_leg": (6, 5, 0.7, 0.8),
}


@register("architecture", "3dlocal")
class Local3D:
    """Huang et al., 2021: 3D convolutions on located body parts, and the triplet loss alone."""

    title = "3DLocal"
    backbone, temporal, head = "3dlocal", "biased-micro-motion", "linear"


class _Pool(nn.Module):
    """A 3x3x3 max of stride 2, as two 2D pools. On a GPU, the 3D pool's backward is not deterministic."""

    def forward(self, maps: Tensor) -> Tensor:
        x = F.max_pool2d(maps.flatten(0, 1), 3, 2, 1)
        pooled = F.max_pool2d(x.flatten(2)[:, None], (3, 1), (2, 1), (1, 0))[:, 0]
        return pooled.unflatten(2, x.shape[2:]).unflatten(0, maps.shape[:2])


class _Octants(nn.Module):
    """An adaptive max pool to 2x2x2, flattened. PyTorch's own exports for one T only."""

    def forward(self, maps: Tensor) -> Tensor:
        for axis in (4, 3, 2):
            size = maps.shape[axis]
            halves = (maps.narrow(axis, first, size - size // 2) for first in (0, size // 2))
            maps = torch.stack([maximum(half, axis) for half in halves], dim=axis)
        return maps.flatten(1)


def _gaussians(centre: Tensor, step: Tensor, variance: Tensor, samples: int, size: int) -> Tensor:
    """The weights [N, samples, size] with which evenly spaced samples read an axis. Arguments are [N]."""
    offsets = torch.arange(samples, device=step.device, dtype=step.dtype) - samples / 2
    places = centre[:, None] + offsets * step[:, None]
    gaps = places[..., None] - torch.arange(size, device=step.device, dtype=step.dtype)
    return (-gaps.square() / (2 * variance[:, None, None])).softmax(dim=2)


class LocalBranch(nn.Module):
    """Finds one body part in `deep`, and convolves a sample of `maps` there. All are [N, C, T, 16, 11]."""

    def __init__(self, width: int, deep_width: int, prior: tuple[float, ...]) -> None:
        super().__init__()
        self.prior = prior
        self.locate = nn.Sequential(
            *(nn.BatchNorm3d(deep_width), nn.ReLU(), _Pool()),
            *(clip_conv(deep_width, width, (1, 1, 1)), nn.BatchNorm3d(width), nn.ReLU()),
            *(clip_conv(width, width), nn.BatchNorm3d(width), nn.ReLU(), _Pool()),
            *(clip_conv(width, width), nn.ReLU(), _Octants()),
            *(nn.Linear(8 * width, 7), nn.BatchNorm1d(7)),
        )
        self.convolve = nn.Sequential(clip_conv(width, width), nn.ReLU(), clip_conv(width, width), nn.ReLU())

    def forward(self, maps: Tensor, deep: Tensor) -> Tensor:
        found = self.locate(deep.detach())
        found = found.to(torch.promote_types(found.dtype, torch.float32))  # 16 bits cannot number 300 frames
        dt, dx, dy, blur, pace, zoom, gain = found.unbind(dim=1)
        (height, width, x, y), frames = self.prior, maps.shape[2]
        variance, step, rows = (
            0.1 * blur.exp(),
            zoom.exp() * width / _COLUMNS,
            round(_COLUMNS * height / width),
        )
        when = _gaussians((1 + dt.tanh()) * frames / 2, 0.4 * pace.exp(), variance, frames, frames)
        down = _gaussians(_ROWS * y + dy.tanh() * height / 2, step, variance, rows, _ROWS)
        across = _gaussians(_COLUMNS * x + dx.tanh() * width / 2, step, variance, _COLUMNS, _COLUMNS)
        part = torch.einsum("nst,ncthw->ncshw", when * gain.sigmoid()[:, None, None], maps)
        part = down[:, None, None] @ part @ across[:, None, None].mT
        above = (_ROWS - rows) // 2
        return self.convolve(F.pad(part, (0, 0, above, _ROWS - rows - above)))


@register("backbone", "3dlocal")
class LocalEncoder(nn.Module):
    """GaitSet's convolutions on each frame, joined by a branch for each of six body parts.

    Args:
        stages: Widths of the convolutions in three stages. The branches have the second stage's width.
    """

    def __init__(self, stages: Widths = SMALL_STAGES) -> None:
        super().__init__()
        if len(stages) != 3:
            raise InputError(f"model.stages must be 3 lists of widths, got {stages}")
        self.frames = SetEncoder(stages)
        width, deep = stages[1][-1], stages[2][-1]
        self.branches = nn.ModuleDict({name: LocalBranch(width, deep, x) for name, x in BODY_PARTS.items()})
        self.join = clip_conv(deep + len(BODY_PARTS) * width, deep, (1, 1, 1))

    def forward(self, frames: Tensor) -> Tensor:
        """[N, T, 64, 44] -> [N, T, C, 16, 11]."""
        maps, deep = (level.transpose(1, 2) for level in self.frames(frames)[1:])
        parts = [branch(maps, deep) for branch in self.branches.values()]
        return F.relu(self.join(torch.cat([deep, *parts], dim=1))).transpose(1, 2)
