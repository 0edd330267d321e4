"""The max pools as a PyTorch operator that saves one byte for each output, and not its input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gait_kernels.backbone.max_pool.reference import empty_pooled, pooled_size, window_side
from gait_kernels.launch import launch
from gait_kernels.operators import operator


def check_pool(pool: int, shape: Sequence[int]) -> tuple[int, ...]:
    """Check that maps of `shape` can be pooled, and return their shape afterwards."""
    side = window_side(pool)
    if side not in (1, 2, 3) or (side > 1 and len(shape) != 4):
        raise ValueError(f"pool must be 2 or 3, on maps [F, C, H, W]; got {pool} on {list(shape)}")
    if side == 2 and min(shape[2:]) < 2:
        raise ValueError(f"a 2x2 pool needs at least 2 rows and columns, got {list(shape)}")
    return *shape[:2], *pooled_size(shape[2:], side)


@operator("max_pool")
def forward(pixels: Tensor, pool: int) -> tuple[Tensor, Tensor]:
    """pixels [F, H, W, C] -> each window's maximum, and its place in the window."""
    from gait_kernels.backbone.max_pool import kernel

    out, places = launch("max_pool", kernel.forward, pixels, pool)
    return out.to(pixels.dtype), places


@operator("max_pool_backward")
def backward(grad: Tensor, places: Tensor, pool: int, height: int, width: int) -> Tensor:
    from gait_kernels.backbone.max_pool import kernel

    return launch("max_pool_backward", kernel.backward, grad, places, pool, height, width).to(grad.dtype)


@forward.register_fake
def _forward_fake(pixels: Tensor, pool: int) -> tuple[Tensor, Tensor]:
    return empty_pooled(pixels, pool), empty_pooled(pixels, pool, torch.uint8)


@backward.register_fake
def _backward_fake(grad: Tensor, places: Tensor, pool: int, height: int, width: int) -> Tensor:
    return grad.new_empty(grad.shape[0], height, width, grad.shape[3])


def _save(ctx: Any, inputs: tuple[Tensor, int], output: tuple[Tensor, Tensor]) -> None:
    ctx.sizes = inputs[1], *inputs[0].shape[1:3]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1])


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, None]:
    return None if grad is None else backward(grad, *ctx.saved_tensors, *ctx.sizes), None


forward.register_autograd(_differentiate, setup_context=_save)
