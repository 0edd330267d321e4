"""ArcFace in Triton, around three matrix products that PyTorch runs.

    _unit_rows  scales the features and the class vectors to length 1, in the dtype of the products
    _arcface    owns one row of cosines. It walks the row twice, the second time from the cache: first for the
                loss, and then for the loss's slope with respect to each cosine
    _unit_rows  again in the backward, takes the gradient of the unit vectors back to the vectors

The margin is steep near a cosine of 1, so the own class's cosine is computed again in fp32. The slopes are
those of a row's loss with respect to its logits, at most about 1, so fp16 holds them. The scale and the
incoming gradient multiply them only after the products. Rows are padded to a multiple of 16 for tensor cores.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.language import tensor as Block

from gait_kernels.arcface import reference
from gait_kernels.backend import without_autocast
from gait_kernels.settings import setting
from gait_kernels.tiles import ceil_div, load_tile, load_vector, locate, power_of_two, run, store_tile

_MIN_NORM, _MIN_SINE_SQUARED = constexpr(reference.MIN_NORM), constexpr(reference.MIN_SINE_SQUARED)


@triton.jit
def _inverse_norms(vectors: Block) -> Block:
    return 1 / tl.maximum(tl.sqrt_rn(tl.sum(vectors * vectors, axis=1)), _MIN_NORM)[:, None]


@triton.jit(do_not_specialize=["count", "padded"])
def _unit_rows(
    vectors: Block,
    d_unit: Block,
    factor: Block,
    out: Block,
    count: Block,
    padded: Block,
    D: constexpr,
    TILE_R: constexpr,
    TILE_D: constexpr,
) -> None:
    """Writes the unit vectors [P, padded, D], or the gradient of `vectors` [P, count, D] from `d_unit`."""
    part, tile, _ = locate(tl.cdiv(padded, TILE_R), 1)
    r, d = tile * TILE_R + tl.arange(0, TILE_R), tl.arange(0, TILE_D)
    x = load_tile(vectors + part * count * D, r, count, d, D).to(tl.float32)
    inverse_norms = _inverse_norms(x)
    unit = x * inverse_norms
    if d_unit is None:
        store_tile(out + part * padded * D, r, padded, d, D, unit)
    else:
        g = load_tile(d_unit + part * padded * D, r, count, d, D).to(tl.float32) * tl.load(factor)
        across = g - unit * tl.sum(g * unit, axis=1)[:, None]
        store_tile(out + part * count * D, r, count, d, D, across * inverse_norms)


@triton.jit
def _load_logits(cosines: Block, k: Block, padded: Block, label: Block, target: Block, scale: Block) -> Block:
    return tl.where(
        k == label, target, scale * tl.load(cosines + k, mask=k < padded, other=0.0).to(tl.float32)
    )


@triton.jit(do_not_specialize=["clips", "classes"])
def _arcface(
    cosines: Block,
    slopes: Block,
    features: Block,
    classifier: Block,
    labels: Block,
    losses: Block,
    clips: Block,
    classes: Block,
    padded: Block,
    scale: Block,
    cos_margin: Block,
    sin_margin: Block,
    smoothing: Block,
    D: constexpr,
    TILE_D: constexpr,
    TILE_K: constexpr,
) -> None:
    part, clip, _ = locate(clips, 1)
    row, d = part * clips + clip, tl.arange(0, TILE_D)
    given = tl.load(labels + clip)
    label = tl.minimum(tl.maximum(given, 0), classes - 1).to(tl.int32)
    x, w = load_vector(features, row, d, D), load_vector(classifier, part * classes + label, d, D)
    own = tl.sum(x * _inverse_norms(x) * (w * _inverse_norms(w)))
    own = tl.where(given == label, own, float("nan"))  # a label that names no class must not pass unseen

    sine = tl.sqrt_rn(tl.maximum(1 - own * own, _MIN_SINE_SQUARED))
    turned = own > -cos_margin
    target = scale * tl.where(turned, own * cos_margin - sine * sin_margin, own + cos_margin - 1)
    steepness = tl.where(1 - own * own >= _MIN_SINE_SQUARED, own / sine * sin_margin, 0.0)
    steepness = tl.where(turned, cos_margin + steepness, 1.0)

    cosines += row * padded
    peak, mass, total = target, tl.zeros((TILE_K,), tl.float32), tl.zeros((TILE_K,), tl.float32)
    for start in range(0, padded, TILE_K):
        k = start + tl.arange(0, TILE_K)
        logits = _load_logits(cosines, k, padded, label, target, scale)
        total += logits  # those of the padding are 0
        logits = tl.where(k < classes, logits, -float("inf"))
        higher = tl.maximum(peak, tl.max(logits, axis=0))
        peak, mass = higher, mass * tl.exp(peak - higher) + tl.exp(logits - higher)
    whole = tl.sum(mass, axis=0)
    above_mean = target - tl.sum(total, axis=0) / classes
    tl.store(losses + row, peak - target + tl.log(whole) + smoothing * above_mean)

    for start in range(0, padded, TILE_K):
        k = start + tl.arange(0, TILE_K)
        p = tl.exp(_load_logits(cosines, k, padded, label, target, scale) - peak) / whole
        own_slope = (p - 1 + smoothing * (classes - 1) / classes) * steepness
        slope = tl.where(k == label, own_slope, tl.where(k < classes, p - smoothing / classes, 0.0))
        tl.store(slopes + row * padded + k, slope.to(slopes.dtype.element_ty), mask=k < padded)


def _on_rows(
    vectors: Tensor, d_unit: Tensor | None, factor: Tensor | None, out: Tensor, padded: int
) -> Tensor:
    parts, count, width = vectors.shape
    tile = power_of_two(width)
    rows = max(1, setting("arcface", vectors).tile // tile)
    programs = parts * ceil_div(padded, rows)
    run(_unit_rows, "arcface", programs, vectors, d_unit, factor, out, count, padded, width, rows, tile)
    return out


def forward(
    features: Tensor,
    classifier: Tensor,
    labels: Tensor,
    scale: float,
    margin: float,
    smoothing: float,
    dtype: torch.dtype,
    padded: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For features [P, N, D]: the loss, the slopes [P, N, padded], the unit features and the unit classes."""
    parts, clips, width = features.shape
    directions, centres = (
        _on_rows(vectors, None, None, vectors.new_empty((parts, rows, width), dtype=dtype), rows)
        for vectors, rows in ((features, clips), (classifier, padded))
    )
    with without_autocast(features):
        cosines = directions @ centres.mT
    losses = features.new_empty((parts, clips), dtype=torch.float32)
    slopes = torch.empty_like(cosines)
    tensors = (cosines, slopes, features, classifier, labels, losses)
    numbers = (clips, classifier.shape[1], padded, scale, math.cos(margin), math.sin(margin), smoothing)
    tiles = (width, power_of_two(width), setting("arcface", features).tile)
    run(_arcface, "arcface", parts * clips, *tensors, *numbers, *tiles)
    return losses.mean(), slopes, directions, centres


def backward(
    grad: Tensor,
    features: Tensor,
    classifier: Tensor,
    slopes: Tensor,
    directions: Tensor,
    centres: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    factor = grad * (scale / max(1, features.shape[:2].numel()))
    with without_autocast(features):
        d_features = _on_rows(
            features, slopes @ centres, factor, torch.empty_like(features), features.shape[1]
        )
        d_centres = slopes.mT @ directions
    return d_features, _on_rows(classifier, d_centres, factor, torch.empty_like(classifier), centres.shape[1])
