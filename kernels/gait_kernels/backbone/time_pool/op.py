"""The last residual block and the maximum over time as a PyTorch operator."""

from typing import Any

import torch
from torch import Tensor

from gait_kernels.backbone.batch_norm.op import normalization
from gait_kernels.backbone.maps import SLOPE, check_maps, check_steps, to_maps, to_pixels
from gait_kernels.backbone.norm_add.op import check_block
from gait_kernels.backbone.time_pool import reference
from gait_kernels.backend import dispatch
from gait_kernels.launch import launch
from gait_kernels.operators import operator


def norm_add_peak(
    maps: Tensor, steps: int, norm: Any, shortcut: Tensor, shortcut_norm: Any = None, slope: float = SLOPE
) -> Tensor:
    """Take the maximum over each clip's frames of `norm_add_activate`, without storing that one's result.

    Args:
        maps, shortcut: [N T, C, H, W], of one dtype. Channels-last avoids a copy.
        steps: the number of frames in a clip, T.
        norm, shortcut_norm, slope: as for `norm_add_activate`.

    Returns:
        [N, C, H, W].

    Example:
        >>> maps, shortcut = torch.randn(2, 2 * 30, 8, 16, 11)
        >>> norm_add_peak(maps, 30, torch.nn.BatchNorm2d(8), shortcut, slope=0).shape
        torch.Size([2, 8, 16, 11])
    """
    check_maps(maps)
    check_steps(steps, maps)
    check_block(maps, norm, shortcut, shortcut_norm, slope)
    return dispatch(_in_triton, reference.norm_add_peak, maps, steps, norm, shortcut, shortcut_norm, slope)


def _in_triton(
    maps: Tensor, steps: int, norm: Any, shortcut: Tensor, shortcut_norm: Any, slope: float
) -> Tensor:
    inputs = [to_pixels(x).contiguous() for x in (maps, shortcut)]
    norms = [
        normalization(to_maps(x), own) for x, own in zip(inputs, (norm, shortcut_norm), strict=True) if own
    ]
    return to_maps(forward(*inputs, *map(list, zip(*norms, strict=True)), steps, slope)[0])


def _backward(
    grad: Tensor,
    kept: Tensor,
    inputs: tuple[Tensor, ...],
    coefficients: tuple[Tensor, ...],
    synchronized: tuple[bool, ...],
    steps: int,
    slope: float,
) -> tuple[Tensor, ...]:
    from gait_kernels.backbone.batch_norm.kernel import total_sums
    from gait_kernels.backbone.norm_activation.kernel import shortcut_sums
    from gait_kernels.backbone.time_pool import kernel

    d_peak, partials = shortcut_sums(kept[2:].unbind(), coefficients, slope, kept[0], grad)
    own, totals = zip(*map(total_sums, partials, synchronized), strict=True)
    return *kernel.backward(d_peak, inputs, coefficients, totals, kept, steps), *own


@operator("time_pool")
def forward(
    pixels: Tensor,
    shortcut: Tensor,
    coefficients: list[Tensor],
    weights: list[Tensor],
    biases: list[Tensor],
    synchronized: list[bool],
    steps: int,
    slope: float,
) -> tuple[Tensor, Tensor]:
    """Takes the branch and the shortcut as [N T, H, W, C], and the fields of one or two `Normalization`s."""
    from gait_kernels.backbone.time_pool import kernel

    out, kept = launch("time_pool", kernel.forward, pixels, shortcut, coefficients, steps, slope)
    return out.to(pixels.dtype), kept


@operator("time_pool_backward")
def backward(
    grad: Tensor,
    kept: Tensor,
    inputs: list[Tensor],
    coefficients: list[Tensor],
    synchronized: list[bool],
    steps: int,
    slope: float,
) -> list[Tensor]:
    """The gradients of both inputs, and then those of each norm's weight and bias as [2, C]."""
    results = launch(
        "time_pool_backward", _backward, grad, kept, inputs, coefficients, synchronized, steps, slope
    )
    return [*(x.to(grad.dtype) for x in results[:2]), *results[2:]]


@forward.register_fake
def _forward_fake(pixels: Tensor, _: Tensor, norms: list[Tensor], *others: Any) -> tuple[Tensor, Tensor]:
    shape = pixels.shape[0] // others[-2], *pixels.shape[1:]
    return pixels.new_empty(shape), pixels.new_empty((2 + len(norms), *shape), dtype=torch.float32)


@backward.register_fake
def _backward_fake(grad: Tensor, kept: Tensor, inputs: list[Tensor], norms: list[Tensor], *_: Any) -> Any:
    return [*(grad.new_empty(x.shape) for x in inputs), *(kept.new_empty(2, grad.shape[3]) for _ in norms)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    pixels, shortcut, coefficients, _, _, *ctx.options = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], pixels, shortcut, *coefficients)


def _differentiate(ctx: Any, grad: Tensor, _: None) -> tuple[Any, ...]:
    kept, *saved = ctx.saved_tensors
    results = backward(grad, kept, saved[:2], saved[2:], *ctx.options)
    weights, biases = ([sums[row] for sums in results[2:]] for row in range(2))
    return *results[:2], [None] * len(weights), weights, biases, None, None, None


forward.register_autograd(_differentiate, setup_context=_save)
