"""Norm, activation and an optional max pool or shortcut in Triton, on pixels [F, ..., C].

A program owns a tile of cells (see max_pool/kernel.py) and a chunk of channels. The forward reads the pixels
once and writes the output.

The backward takes two passes, since each pixel's gradient needs sums over the whole batch. The first reads
the output's gradient and the pixels (after a pool, only the picked ones) and writes partial sums. If a
convolution needs the output for its weight's gradient, that pass writes it again. The second pass writes the
pixels' gradient. A pixel that is in no window still has its share in the statistics, and so a gradient.

The activation never falls, so the pool can come before it.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.language import tensor as Block

from gait_kernels.backbone.batch_norm import rows
from gait_kernels.backbone.batch_norm.kernel import (
    TILES_PER_SUM,
    leak,
    load_batch_terms,
    load_gradients,
    load_norm,
    normalize,
    store_sums,
)
from gait_kernels.backbone.max_pool.kernel import (
    Tiling,
    load_sign,
    load_window,
    locate_cells,
    pixel_at,
    route_gradient,
    window_at,
)
from gait_kernels.backbone.max_pool.reference import empty_pooled
from gait_kernels.tiles import load_rows, load_tile, locate, store_rows, store_tile

_SCALE = constexpr(rows.SCALE)


@triton.jit(do_not_specialize=["count"])
def _activate(
    pixels: Block,
    coefficients: Block,
    shortcut: Block,
    shortcut_coefficients: Block,
    out: Block,
    count: Block,
    H: constexpr,
    W: constexpr,
    C: constexpr,
    POOL: constexpr,
    STRIDE: constexpr,
    TILE_R: constexpr,
    TILE_C: constexpr,
    SLOPE: constexpr,
) -> None:
    block, _, chunk = locate(1, tl.cdiv(C, TILE_C))
    c = chunk * TILE_C + tl.arange(0, TILE_C)
    cells = locate_cells(block * TILE_R, count, H, W, STRIDE, TILE_R)
    x = load_window(pixels, cells, load_sign(coefficients, _SCALE, c, C), c, H, W, C, POOL, STRIDE)[1]
    y = normalize(x, load_norm(coefficients, c, C))[1]
    index, exists = window_at(cells, 0, 0, H, W, POOL, STRIDE)
    if shortcut is not None:
        other = load_rows(shortcut, index, exists, c, C).to(tl.float32)
        if shortcut_coefficients is not None:
            other = normalize(other, load_norm(shortcut_coefficients, c, C))[1]
        y += other
    store_rows(out, index, exists, c, C, leak(y, y, SLOPE))


@triton.jit(do_not_specialize=["count"])
def _activate_backward_sums(
    pixels: Block,
    grad: Block,
    other_grad: Block,
    coefficients: Block,
    partials: Block,
    d_sum: Block,
    out: Block,
    activated: Block,
    shortcut: Block,
    shortcut_coefficients: Block,
    shortcut_partials: Block,
    count: Block,
    H: constexpr,
    W: constexpr,
    C: constexpr,
    POOL: constexpr,
    STRIDE: constexpr,
    TILE_R: constexpr,
    TILE_C: constexpr,
    SLOPE: constexpr,
    TILES: constexpr,
) -> None:
    """With a shortcut or a second gradient, dy goes to `d_sum`. With a shortcut, its signs come from the
    output `activated`, unless the shortcut has a norm: then `shortcut` is read anyway, for that norm's sums.
    """
    block, _, chunk = locate(1, tl.cdiv(C, TILE_C))
    c = chunk * TILE_C + tl.arange(0, TILE_C)
    norm = load_norm(coefficients, c, C)
    first = block * (TILES * TILE_R)

    products, gradients = tl.zeros((TILE_R, TILE_C), tl.float32), tl.zeros((TILE_R, TILE_C), tl.float32)
    others = tl.zeros((TILE_R, TILE_C), tl.float32)
    for start in range(0, tl.minimum(count - first, TILES * TILE_R).to(tl.int32), TILE_R):
        r = first + start + tl.arange(0, TILE_R)
        centred, y = normalize(load_tile(pixels, r, count, c, C), norm)
        if shortcut is not None:
            own_norm = load_norm(shortcut_coefficients, c, C)
            other_centred, other = normalize(load_tile(shortcut, r, count, c, C), own_norm)
            y += other
        if activated is not None:
            y = load_tile(activated, r, count, c, C).to(tl.float32)
        dy = leak(y, load_gradients(grad, other_grad, r, count, c, C), SLOPE)
        if d_sum is not None:
            store_tile(d_sum, r, count, c, C, dy)
            dy = dy.to(d_sum.dtype.element_ty).to(tl.float32)  # sum what the second pass will read
        products += dy * centred
        gradients += dy
        if shortcut is not None:
            others += dy * other_centred
        if out is not None:
            store_tile(out, r, count, c, C, leak(y, y, SLOPE))
    store_sums(partials, block, coefficients, products, gradients, c, C)
    if shortcut is not None:
        store_sums(shortcut_partials, block, shortcut_coefficients, others, gradients, c, C)


@triton.jit(do_not_specialize=["count"])
def _activate_backward(
    grad: Block,
    pixels: Block,
    coefficients: Block,
    sums: Block,
    places: Block,
    d_pixels: Block,
    count: Block,
    H: constexpr,
    W: constexpr,
    C: constexpr,
    POOL: constexpr,
    STRIDE: constexpr,
    TILE_R: constexpr,
    TILE_C: constexpr,
    SLOPE: constexpr,
) -> None:
    block, _, chunk = locate(1, tl.cdiv(C, TILE_C))
    c = chunk * TILE_C + tl.arange(0, TILE_C)
    norm = load_norm(coefficients, c, C)
    slope, offset = load_batch_terms(coefficients, sums, c, C)
    cells = locate_cells(block * TILE_R, count, H, W, STRIDE, TILE_R)

    window = load_window(pixels, cells, load_sign(coefficients, _SCALE, c, C), c, H, W, C, STRIDE, STRIDE)
    routed = route_gradient(grad, places, window[2], cells, c, H, W, C, POOL, STRIDE)
    for k in tl.static_range(STRIDE * STRIDE):
        centred, y = normalize(window[0][k], norm)
        dx = norm[1] * (leak(y, routed[k], SLOPE) - (slope * centred + offset))
        index, exists = pixel_at(cells, k // STRIDE, k % STRIDE, H, W, STRIDE)
        store_rows(d_pixels, index, exists, c, C, dx)


def forward(
    pixels: Tensor,
    coefficients: Tensor,
    slope: float,
    pool: int = 1,
    shortcut: Tensor | None = None,
    shortcut_coefficients: Tensor | None = None,
) -> Tensor:
    out = empty_pooled(pixels, pool)
    tensors = (pixels, coefficients, shortcut, shortcut_coefficients, out)
    Tiling(pixels, pool, "norm_activation").run(_activate, tensors, slope)
    return out


def backward_sums(
    pixels: Tensor,
    coefficients: Tensor,
    slope: float,
    grad: Tensor,
    other_grad: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, float, Tensor]:
    """Run the backward's first pass, which sums over the batch. If given, `out` gets the output.

    Returns:
        The gradient and the slope for the second pass, and partial sums [blocks, 2, C].
    """
    family = "norm_activation_sums" if other_grad is None else "residual_sums"
    tiling = Tiling(pixels, 1, family, TILES_PER_SUM)
    partials = pixels.new_empty((tiling.blocks, 2, pixels.shape[-1]), dtype=torch.float32)
    d_sum = None if other_grad is None else torch.empty_like(grad)
    tensors = (pixels, grad, other_grad, coefficients, partials, d_sum, out, *[None] * 4)
    tiling.run(_activate_backward_sums, tensors, slope, TILES_PER_SUM)
    return (grad, slope, partials) if d_sum is None else (d_sum, 1.0, partials)


def shortcut_sums(
    pixels: Sequence[Tensor],
    coefficients: Sequence[Tensor],
    slope: float,
    activated: Tensor | None,
    grad: Tensor,
    other_grad: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Run the backward's first pass with a shortcut. The lists have an entry for each norm.

    Returns:
        The gradient of the sum, and partial sums [norms, blocks, 2, C].
    """
    tiling, d_sum = Tiling(pixels[0], 1, "residual_sums", TILES_PER_SUM), torch.empty_like(grad)
    partials = grad.new_empty((len(pixels), tiling.blocks, 2, grad.shape[-1]), dtype=torch.float32)
    own_norm = (pixels[1], coefficients[1], partials[1]) if len(pixels) > 1 else [None] * 3
    tensors = (pixels[0], grad, other_grad, coefficients[0], partials[0], d_sum, None, activated, *own_norm)
    tiling.run(_activate_backward_sums, tensors, slope, TILES_PER_SUM)
    return d_sum, partials


def backward(
    grad: Tensor,
    pixels: Tensor,
    coefficients: Tensor,
    sums: Tensor,
    slope: float,
    pool: int = 1,
    places: Tensor | None = None,
) -> Tensor:
    """Run the backward's second pass, which gives the input's gradient. The 3x3 pool needs `places`."""
    d_pixels = torch.empty_like(pixels)
    tensors = (grad, pixels, coefficients, sums, places if pool == 3 else None, d_pixels)
    Tiling(pixels, pool, "norm_activation").run(_activate_backward, tensors, slope)
    return d_pixels
