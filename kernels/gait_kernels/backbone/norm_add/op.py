"""The end of a residual block as a PyTorch operator. Its kernels are those of norm_activation/.

The backward's first pass writes the gradient of the sum. That is the shortcut's gradient, and what is left
for each norm is linear. An identity shortcut is not saved: the activation's signs then come from the output,
which the next block saves anyway.
"""

from typing import Any

import torch
from torch import Tensor

from gait_kernels.backbone.batch_norm.op import Normalization, norm_gradients, normalization
from gait_kernels.backbone.convolution import Fork, one_or_two, span_fake, span_forward, span_results
from gait_kernels.backbone.maps import SLOPE, check_maps, check_slope, to_maps, to_pixels
from gait_kernels.backbone.norm_add import reference
from gait_kernels.backend import dispatch
from gait_kernels.clips import check_like
from gait_kernels.launch import launch
from gait_kernels.operators import operator


def norm_add_activate(
    maps: Tensor, norm: Any, shortcut: Tensor, shortcut_norm: Any = None, slope: float = SLOPE
) -> Tensor:
    """Compute LeakyReLU(norm(maps) + shortcut), or LeakyReLU(norm(maps) + shortcut_norm(shortcut)).

    Args:
        maps, shortcut: of one shape and dtype, [F, C, H, W] or [N, C, T, H, W]. Channels-last avoids a copy.
        norm, shortcut_norm: batch norms, as for `norm_activate`.
        slope: LeakyReLU's slope. 0 is ReLU, and 1 is no activation.

    Example:
        >>> maps, shortcut = torch.randn(2, 4, 8, 16, 12)
        >>> norm_add_activate(maps, torch.nn.BatchNorm2d(8), shortcut, slope=0).shape
        torch.Size([4, 8, 16, 12])
    """
    check_block(maps, norm, shortcut, shortcut_norm, slope)
    return dispatch(_in_triton, reference.norm_add_activate, maps, norm, shortcut, shortcut_norm, slope)


def norm_add_fork(
    maps: Tensor, norm: Any, shortcut: Tensor, shortcut_norm: Any = None, slope: float = SLOPE
) -> tuple[Tensor, Tensor]:
    """Return the result of `norm_add_activate` twice, for the next block's two readers. See `Fork`."""
    check_block(maps, norm, shortcut, shortcut_norm, slope)
    return dispatch(_forked_in_triton, reference.norm_add_fork, maps, norm, shortcut, shortcut_norm, slope)


def check_block(maps: Tensor, norm: Any, shortcut: Tensor, shortcut_norm: Any, slope: float) -> None:
    check_maps(maps, norm, allow_3d=True)
    check_like("shortcut", shortcut, maps.shape, maps)
    check_maps(shortcut, shortcut_norm, allow_3d=True)
    check_slope(slope)


def _outputs(
    maps: Tensor, norm: Any, shortcut: Tensor, shortcut_norm: Any, slope: float
) -> tuple[Tensor, Tensor]:
    pixels, others = to_pixels(maps).contiguous(), to_pixels(shortcut).contiguous()
    first = normalization(to_maps(pixels), norm)
    second = Normalization() if shortcut_norm is None else normalization(to_maps(others), shortcut_norm)
    return forward(pixels, *first, others, *second, slope)


def _in_triton(*block: Any) -> Tensor:
    return to_maps(_outputs(*block)[0])


def _forked_in_triton(*block: Any) -> tuple[Tensor, Tensor]:
    return span_results(Fork(), *_outputs(*block))


def _backward(
    grad: Tensor,
    other_grad: Tensor | None,
    out: Tensor | None,
    slope: float,
    pixels: list[Tensor],
    coefficients: list[Tensor],
    synchronized: list[bool],
) -> list[Tensor]:
    from gait_kernels.backbone.batch_norm.kernel import total_sums
    from gait_kernels.backbone.norm_activation import kernel

    d_sum, partials = kernel.shortcut_sums(pixels, coefficients, slope, out, grad, other_grad)
    results = []
    for source, norm, shared, sums in zip(pixels, coefficients, synchronized, partials, strict=True):
        own, total = total_sums(sums, shared)
        results += [kernel.backward(d_sum, source, norm, total, 1.0), own]
    return results if len(pixels) > 1 else [*results, d_sum]


@operator("norm_add")
def forward(
    pixels: Tensor,
    coefficients: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    synchronized: bool,
    shortcut: Tensor,
    shortcut_coefficients: Tensor | None,
    shortcut_weight: Tensor | None,
    shortcut_bias: Tensor | None,
    shortcut_synchronized: bool,
    slope: float,
) -> tuple[Tensor, Tensor]:
    """Takes pixels [F, ..., C] with their `Normalization`, and the shortcut with its own or an empty one."""
    from gait_kernels.backbone.norm_activation import kernel

    out = launch("norm_add", kernel.forward, pixels, coefficients, slope, 1, shortcut, shortcut_coefficients)
    return span_forward(out, pixels.dtype, None, [])


@operator("norm_add_backward")
def backward(
    grad: Tensor,
    other_grad: Tensor | None,
    out: Tensor | None,
    slope: float,
    pixels: list[Tensor],
    coefficients: list[Tensor],
    synchronized: list[bool],
) -> list[Tensor]:
    """Each list has an entry for each norm. Returns the gradients of the first norm's input, of its weight
    and bias as [2, C], and of the shortcut; and those of the second norm's weight and bias, if there is one.
    """
    results = launch(
        "norm_add_backward", _backward, grad, other_grad, out, slope, pixels, coefficients, synchronized
    )
    return [x if index % 2 else x.to(grad.dtype) for index, x in enumerate(results)]


@forward.register_fake
def _forward_fake(pixels: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return span_fake(pixels.new_empty(pixels.shape), None, [])


@backward.register_fake
def _backward_fake(grad: Tensor, *others: Any) -> list[Tensor]:
    layouts = [(grad.shape, grad.dtype), ((2, grad.shape[-1]), torch.float32)] * 2
    return [grad.new_empty(shape, dtype=dtype) for shape, dtype in layouts[: 2 + len(others[-1])]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    norms = [inputs[:5]] if inputs[6] is None else [inputs[:5], inputs[5:10]]
    pixels, coefficients, _, _, ctx.synchronized = zip(*norms, strict=True)
    ctx.slope = inputs[-1]
    needs_signs = len(norms) == 1 and ctx.slope != 1
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[0] if needs_signs else None, *pixels, *coefficients)


def _differentiate(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    if all(grad is None for grad in grads):
        return (None,) * 11
    (out, *saved), norms = ctx.saved_tensors, len(ctx.synchronized)
    own = out, ctx.slope, saved[:norms], saved[norms:], list(ctx.synchronized)
    d_pixels, sums, d_shortcut, *own_sums = backward(*one_or_two(*grads), *own)
    own_norm = norm_gradients(ctx, own_sums[0], 6) if own_sums else [None] * 4
    return d_pixels, *norm_gradients(ctx, sums), d_shortcut, *own_norm, None


forward.register_autograd(_differentiate, setup_context=_save)
