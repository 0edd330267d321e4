"""A 3x3 convolution for inference on a CPU, with a quarter of the multiplications: Winograd's F(4x4, 3x3).

PyTorch's CPU convolutions multiply directly, and are nearly all of an embedding's time. Here each 4x4 tile of
the output comes from 36 products a pair of channels, in place of 144. The transforms are matrix products
along the height and the width, with the tiling and the padding written into their matrices.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_TILE = 4
_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)  # and infinity. In fp32 these err less than 0, +-1, +-2
_SIZE = len(_POINTS) + 1


def _evaluation(terms: int) -> Tensor:
    """A polynomial's coefficients -> its values at the points, and its leading coefficient."""
    powers = torch.tensor(_POINTS, dtype=torch.float64)[:, None] ** torch.arange(terms)
    return torch.cat([powers, torch.eye(terms, dtype=torch.float64)[-1:]])


def _axis(length: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """For one axis: [6 tiles, length] into the points, and [length, 6 tiles] back out of them."""
    starts = range(0, length, _TILE)
    reach, gather, scatter = starts[-1] + _SIZE, _evaluation(_SIZE).inverse().T, _evaluation(_TILE).T
    into = torch.stack([F.pad(gather, (start, reach - start - _SIZE)) for start in starts], dim=1)
    back = torch.stack([F.pad(scatter, (0, 0, start, starts[-1] - start)) for start in starts], dim=2)
    return into[..., 1 : length + 1].flatten(0, 1).to(dtype), back[:length].flatten(1).to(dtype)


class Winograd(NamedTuple):
    """For maps of one height and width."""

    weight: Tensor  # [36, C, O]
    rows: tuple[Tensor, Tensor]
    columns: tuple[Tensor, Tensor]

    def convolve(self, maps: Tensor) -> Tensor:
        """[F, C, H, W] -> [F, O, H, W]. Both are quickest with the pixels outermost in memory."""
        frames, channels, height, width = maps.shape
        x = self.columns[0].expand(height, -1, -1).bmm(maps.permute(2, 3, 0, 1).reshape(height, width, -1))
        x = self.rows[0].expand(_SIZE, -1, -1).bmm(x.view(height, _SIZE, -1).transpose(0, 1))
        x = x.view(_SIZE**2, -1, channels) @ self.weight
        x = self.rows[1].expand(_SIZE, -1, -1).bmm(x.view(_SIZE, len(self.rows[0]), -1))
        x = (
            self.columns[1]
            .expand(height, -1, -1)
            .bmm(x.transpose(0, 1).reshape(height, len(self.columns[0]), -1))
        )
        return x.view(height, width, frames, -1).permute(2, 3, 0, 1)


def pays_off(weight: Tensor, height: int, width: int) -> bool:
    """The transforms' cost grows with the maps, and the saving with the channels. 16 bits would not do."""
    wide = weight.shape[2:] == (3, 3) and weight.shape[0] >= 128 and weight.shape[1] >= 64
    return weight.is_cpu and weight.itemsize >= 4 and wide and height * width <= 256


def transform(weight: Tensor, height: int, width: int) -> Winograd:
    """`weight` [O, C, 3, 3], for a stride of 1 and a padding of 1."""
    points = _evaluation(3)
    both = torch.kron(points, points).to(weight.dtype) @ weight.permute(3, 2, 1, 0).reshape(9, -1)
    return Winograd(
        both.view(-1, *weight.shape[1::-1]), _axis(height, weight.dtype), _axis(width, weight.dtype)
    )
