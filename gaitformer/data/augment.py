"""Augmentations. Each is drawn once per sequence on the host, and applied on the frames' own device."""

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from gaitformer.config.model import FRAME_HEIGHT, FRAME_WIDTH
from gaitformer.config.schema import AugmentConfig
from gaitformer.data.sampling import model_input
from gaitformer.data.sequence import SIZE

_MAX_CORNER_SHIFT = 10  # pixels
_MAX_ROTATION = 10  # degrees
_ERASED_AREA = (0.05, 0.2)


def draw_augmentation(
    count: int, config: AugmentConfig, rng: np.random.Generator
) -> tuple[Tensor | None, Tensor | None]:
    """For `count` sequences: warps [N, 3, 3] and erasures [N, 64, 44], each None if it is switched off."""
    warps = erasures = None
    if config.perspective or config.flip or config.rotate:
        warps = torch.from_numpy(np.stack([_draw_warp(config, rng) for _ in range(count)])).float()
    if config.erase:
        erasures = torch.from_numpy(np.stack([_draw_erasure(config.erase, rng) for _ in range(count)]))
    return warps, erasures


def apply_augmentation(frames: Tensor, warps: Tensor | None, erasures: Tensor | None) -> Tensor:
    """uint8 [N, T, 64, 64] -> the model's input [N, T, 64, 44]. Warps come before the cut to 44 columns."""
    frames = model_input(frames if warps is None else _warp(frames.float(), warps))
    return frames if erasures is None else frames.masked_fill_(erasures[:, None], 0)


def _draw_warp(config: AugmentConfig, rng: np.random.Generator) -> NDArray[np.float64]:
    """The homography from an output position to its source, with the frame spanning -1..1."""
    warp = np.eye(3)
    if rng.random() < config.perspective:
        corners = np.array([[-1, -1], [1, -1], [-1, 1], [1, 1]], np.float32)
        moved = corners.copy()
        moved[:, 0] *= 1 - rng.uniform(0, 2 * _MAX_CORNER_SHIFT / SIZE, 4)
        warp = warp @ cv2.getPerspectiveTransform(moved, corners)
    if rng.random() < config.flip:
        warp = warp @ np.diag([-1, 1, 1])
    if rng.random() < config.rotate:
        rotation = cv2.getRotationMatrix2D((0, 0), rng.uniform(-_MAX_ROTATION, _MAX_ROTATION), 1)
        warp = warp @ np.vstack([rotation, [0, 0, 1]])
    return warp


def _warp(frames: Tensor, warps: Tensor) -> Tensor:
    centres = (2 * torch.arange(SIZE, device=frames.device) + 1) / SIZE - 1
    x, y = torch.meshgrid(centres, centres, indexing="xy")
    sources = torch.einsum("nij,hwj->nhwi", warps, torch.stack([x, y, torch.ones_like(x)], dim=-1))
    return F.grid_sample(frames, sources[..., :2] / sources[..., 2:], align_corners=False)


def _draw_erasure(chance: float, rng: np.random.Generator) -> NDArray[np.bool_]:
    mask = np.zeros((FRAME_HEIGHT, FRAME_WIDTH), bool)
    if rng.random() < chance:
        area = rng.uniform(*_ERASED_AREA) * mask.size
        aspect = 3 ** rng.uniform(-1, 1)
        height, width = round((area * aspect) ** 0.5), round((area / aspect) ** 0.5)
        top, left = rng.integers(FRAME_HEIGHT - height + 1), rng.integers(FRAME_WIDTH - width + 1)
        mask[top : top + height, left : left + width] = True
    return mask
