"""Augmentations. Each is drawn once for a sequence on the host, and applied on the frames' own device.

An augmentation is a function of a random generator, `rng`. It returns a warp [3, 3], or a mask [64, 44] of
pixels to erase. Or it also takes one clip's `frames`, and returns them changed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from gaitformer.config.model import FRAME_HEIGHT, FRAME_WIDTH
from gaitformer.config.schema import AugmentConfig
from gaitformer.data.sampling import model_input
from gaitformer.errors import InputError
from gaitformer.masks.sequence import SIZE
from gaitformer.registry import Part, asked_for, register

_WARP, _MASK = (3, 3), (FRAME_HEIGHT, FRAME_WIDTH)
_ERASED_AREA = (0.05, 0.2)
# These take their turn at the generator even when they are off, so a seed's other draws stay the same.
_USUAL_WARPS = dict.fromkeys(["perspective", "flip", "rotate"], 0.0)


@register("augment", "perspective")
def perspective(rng: np.random.Generator, pixels: float = 10) -> NDArray[Any]:
    """Move the top and bottom corners inward.

    Args:
        pixels: The most that a corner moves.
    """
    corners = np.array([[-1, -1], [1, -1], [-1, 1], [1, 1]], np.float32)
    moved = corners.copy()
    moved[:, 0] *= 1 - rng.uniform(0, 2 * pixels / SIZE, 4)
    return cv2.getPerspectiveTransform(moved, corners)


@register("augment", "flip")
def flip(rng: np.random.Generator) -> NDArray[Any]:
    """Mirror left and right."""
    return np.diag([-1, 1, 1])


@register("augment", "rotate")
def rotate(rng: np.random.Generator, degrees: float = 10) -> NDArray[Any]:
    """Rotate about the frame's centre.

    Args:
        degrees: The largest angle, either way.
    """
    return np.vstack([cv2.getRotationMatrix2D((0, 0), rng.uniform(-degrees, degrees), 1), [0, 0, 1]])


@register("augment", "erase")
def erase(rng: np.random.Generator) -> NDArray[Any]:
    """Erase one rectangle of 5 to 20 percent of the area."""
    mask = np.zeros(_MASK, bool)
    area = rng.uniform(*_ERASED_AREA) * mask.size
    aspect = 3 ** rng.uniform(-1, 1)
    height, width = round((area * aspect) ** 0.5), round((area / aspect) ** 0.5)
    top, left = rng.integers(FRAME_HEIGHT - height + 1), rng.integers(FRAME_WIDTH - width + 1)
    mask[top : top + height, left : left + width] = True
    return mask


class Drawn(NamedTuple):
    """The augmentations of N clips. A tensor is None if nothing of its kind is switched on."""

    warps: Tensor | None  # [N, 3, 3], from an output position to its source, with the frame spanning -1..1
    erasures: Tensor | None  # [N, 64, 44]
    edits: list[list[Callable[..., Tensor]]]  # for each clip, the functions of its frames


def draw_augmentation(count: int, config: AugmentConfig, rng: np.random.Generator, share: slice) -> Drawn:
    """Draw for `count` clips, and keep a `share` of them. The share changes no draw."""
    kinds: dict[Any, list[tuple[float, Any]]] = {_WARP: [], _MASK: [], None: []}
    for name, chance in (_USUAL_WARPS | dict(sorted(config.added.items()))).items():
        draw = config.parts.get(name, Part("augment", name)).build()
        kind = (
            None
            if "frames" in asked_for(draw, "frames rng")
            else np.shape(draw(rng=np.random.default_rng(0)))
        )
        if kind not in kinds:
            raise InputError(
                f"the augmentation {name} must take `frames`, or return a warp [3, 3] or a mask [64, 44]"
            )
        kinds[kind].append((chance, draw))

    def combined(kind: Any, nothing: NDArray[Any], join: Any) -> Tensor | None:
        if not any(chance for chance, _ in kinds[kind]):
            return None
        results = [nothing] * count
        for clip in range(count):
            for chance, draw in kinds[kind]:
                if rng.random() < chance:
                    results[clip] = join(results[clip], draw(rng=rng))
        return torch.from_numpy(np.stack(results[share]))

    warps, erasures = (
        combined(_WARP, np.eye(3), np.matmul),
        combined(_MASK, np.zeros(_MASK, bool), np.logical_or),
    )
    edits = [
        [_seeded(edit, rng) for chance, edit in kinds[None] if rng.random() < chance] for _ in range(count)
    ]
    return Drawn(None if warps is None else warps.float(), erasures, edits[share])


def _seeded(edit: Any, rng: np.random.Generator) -> Callable[..., Tensor]:
    return partial(edit, rng=rng.spawn(1)[0]) if "rng" in asked_for(edit, "frames rng") else edit


def apply_augmentation(frames: Tensor, drawn: Drawn) -> Tensor:
    """uint8 [N, T, 64, 64] -> the model's input [N, T, 64, 44]. Warps come before the cut to 44 columns."""
    frames = model_input(frames if drawn.warps is None else _warp(frames.float(), drawn.warps))
    if drawn.erasures is not None:
        frames.masked_fill_(drawn.erasures[:, None], 0)
    for clip, edits in enumerate(drawn.edits):
        for edit in edits:
            frames[clip] = edit(frames=frames[clip].clone())
    return frames


def _warp(frames: Tensor, warps: Tensor) -> Tensor:
    centres = (2 * torch.arange(SIZE, device=frames.device) + 1) / SIZE - 1
    x, y = torch.meshgrid(centres, centres, indexing="xy")
    sources = torch.einsum("nij,hwj->nhwi", warps, torch.stack([x, y, torch.ones_like(x)], dim=-1))
    return F.grid_sample(frames, sources[..., :2] / sources[..., 2:], align_corners=False)
