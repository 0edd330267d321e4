"""The steps between a TAM block's matrix products, as PyTorch operators. reference.py has the layout."""

from typing import Any

import torch
from torch import Tensor

from gait_kernels.backend import dispatch, without_autocast
from gait_kernels.clips import check_device, check_like
from gait_kernels.launch import launch
from gait_kernels.operators import operator, quick_apply
from gait_kernels.temporal.tokens import reference


def add_norm(update: Tensor, bias: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Add a layer's output and its bias to the residual tokens, and apply a layer norm without weights.

    Args:
        update, tokens: [S, M, C]. Their dtypes may differ.
        bias: [S, C].

    Returns:
        The sum in the dtype of `tokens`, and its layer norm in the dtype of `update`.
    """
    _check(update, bias, tokens)
    return dispatch(lambda *inputs: _add_norm(*inputs)[:2], reference.add_norm, update, bias, tokens)


def merge_streams(
    update: Tensor, bias: Tensor, tokens: Tensor, trend: Tensor, lateral: Tensor, lateral_bias: Tensor
) -> tuple[Tensor, Tensor]:
    """End a TAM block (Eq. 5): like `add_norm`, but the seasonal stream flows into the full one first.

    With (h, s) = tokens + update + bias, the new tokens are ((h + lateral(trend + s)) / 2, h).

    Args:
        update, bias, tokens: as for `add_norm`, with S = 2.
        trend, lateral: [M, C] and [C, C], in the dtype of `update`.
        lateral_bias: [C], in the dtype of `bias`.
    """
    _check(update, bias, tokens)
    _, count, channels = update.shape
    check_like("update", update, (2, count, channels), update)
    check_like("trend", trend, (count, channels), update)
    check_like("lateral", lateral, (channels, channels), update)
    check_like("lateral_bias", lateral_bias, (channels,), bias)
    inputs = update, bias, tokens, trend, lateral, lateral_bias
    return dispatch(lambda *inputs: _merge(*inputs)[:2], reference.merge_streams, *inputs)


def bias_gelu(hidden: Tensor, bias: Tensor) -> Tensor:
    """GELU(hidden + bias), for hidden [S, M, C] and bias [S, C]."""
    _check(hidden, bias, hidden)
    return dispatch(_bias_gelu, reference.bias_gelu, hidden, bias)


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.bmm`, plus a bias [B, rows, 1] if given. A transposed factor gets a transposed gradient.

    PyTorch's own gradient would be contiguous, and the layer before would have to copy it.
    """
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return dispatch(_Product.apply, reference.product, left, right, bias)
    return _product(left, right, bias)


def _check(update: Tensor, bias: Tensor, tokens: Tensor) -> None:
    if update.ndim != 3 or not update.shape[2] or not update.is_floating_point():
        raise ValueError(f"expected floats [S, M, C] with C >= 1, got {update.dtype} {list(update.shape)}")
    for name, tensor, shape in (("bias", bias, update.shape[::2]), ("tokens", tokens, update.shape)):
        if tensor.shape != shape or not tensor.is_floating_point():
            raise ValueError(f"{name} must be floats {list(shape)}, got {tensor.dtype} {list(tensor.shape)}")
        check_device(name, tensor, update)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.transposed = left.stride(2) != 1, right.stride(2) != 1
        with without_autocast(left):
            return reference.product(left, right, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        left, right = ctx.saved_tensors
        d_left = right.bmm(grad.mT).mT if ctx.transposed[0] else grad.bmm(right.mT)
        d_right = grad.mT.bmm(left).mT if ctx.transposed[1] else left.mT.bmm(grad)
        return d_left, d_right, grad.sum(dim=2, keepdim=True) if ctx.needs_input_grad[2] else None


_product = quick_apply(_Product)


def _cast(tensors: tuple[Tensor, ...], *likes: Tensor) -> Any:
    """Give results their dtypes back, since the interpreter widens bf16."""
    return tuple(
        x if x.dtype == like.dtype else x.to(like.dtype) for x, like in zip(tensors, likes, strict=True)
    )


@operator("add_norm")
def _add_norm(update: Tensor, bias: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The sum, its layer norm, and each row's 1 / std."""
    from gait_kernels.temporal.tokens import kernel

    results = launch("add_norm", kernel.add_norm, update, bias, tokens)
    return _cast(results, tokens, update, results[2])


@operator("add_norm_backward")
def _add_norm_backward(
    normed: Tensor, inverse_stds: Tensor, d_total: Tensor, d_normed: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The gradients of the update and of the tokens."""
    from gait_kernels.temporal.tokens import kernel

    results = launch("add_norm_backward", kernel.add_norm_backward, normed, inverse_stds, d_total, d_normed)
    return _cast(results, normed, d_total)


@operator("merge_streams")
def _merge(
    update: Tensor, bias: Tensor, tokens: Tensor, trend: Tensor, lateral: Tensor, lateral_bias: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The new tokens, their layer norm, each row's 1 / std, and the lateral layer's input."""
    from gait_kernels.temporal.tokens import kernel

    results = launch("merge_streams", kernel.merge, update, bias, tokens, trend, lateral, lateral_bias)
    return _cast(results, tokens, update, results[2], update)


@operator("merge_streams_backward")
def _merge_backward(
    normed: Tensor,
    inverse_stds: Tensor,
    d_total: Tensor,
    d_normed: Tensor | None,
    seasonal: Tensor,
    lateral: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the update and the lateral layer's output as [3, M, C], the tokens, and the weight."""
    from gait_kernels.temporal.tokens import kernel

    inputs = normed, inverse_stds, d_total, d_normed, seasonal, lateral
    return _cast(launch("merge_streams_backward", kernel.merge_backward, *inputs), normed, d_total, normed)


@operator("bias_gelu")
def _bias_gelu(hidden: Tensor, bias: Tensor) -> Tensor:
    from gait_kernels.temporal.tokens import kernel

    return launch("bias_gelu", kernel.bias_gelu, hidden, bias).to(hidden.dtype)


@operator("bias_gelu_backward")
def _bias_gelu_backward(hidden: Tensor, bias: Tensor, grad: Tensor) -> Tensor:
    from gait_kernels.temporal.tokens import kernel

    return launch("bias_gelu_backward", kernel.bias_gelu, hidden, bias, grad).to(hidden.dtype)


def _empty(*likes: Tensor) -> Any:
    return tuple(like.new_empty(like.shape) for like in likes)


@_add_norm.register_fake
def _add_norm_fake(update: Tensor, _: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
    return *_empty(tokens, update), update.new_empty(update.shape[:2], dtype=torch.float32)


@_merge.register_fake
def _merge_fake(
    update: Tensor, bias: Tensor, tokens: Tensor, trend: Tensor, *_: Tensor
) -> tuple[Tensor, ...]:
    return *_add_norm_fake(update, bias, tokens), *_empty(trend)


@_add_norm_backward.register_fake
def _add_norm_backward_fake(normed: Tensor, _: Tensor, d_total: Tensor, __: Any) -> tuple[Tensor, ...]:
    return _empty(normed, d_total)


@_merge_backward.register_fake
def _merge_backward_fake(normed: Tensor, _: Tensor, d_total: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return normed.new_empty(3, *normed.shape[1:]), *_empty(d_total, others[-1])


@_bias_gelu.register_fake
@_bias_gelu_backward.register_fake
def _bias_gelu_fake(hidden: Tensor, *_: Tensor) -> Tensor:
    return hidden.new_empty(hidden.shape)


def _save_norm(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    """Save for the backward of `_add_norm` or of `_merge`, which also keeps its lateral layer."""
    ctx.bias_dtype, ctx.tokens_dtype = inputs[1].dtype, inputs[2].dtype
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:], *inputs[4:5])


def _differentiate_norm(
    ctx: Any, d_total: Tensor | None, d_normed: Tensor | None, *_: None
) -> tuple[Tensor, ...]:
    normed, inverse_stds, *merging = ctx.saved_tensors
    if d_total is None:
        d_total = torch.zeros_like(normed, dtype=ctx.tokens_dtype)
    operator = _merge_backward if merging else _add_norm_backward
    d_outputs, d_tokens, *d_lateral = operator(normed, inverse_stds, d_total, d_normed, *merging)
    d_biases = d_outputs.sum(dim=1, dtype=ctx.bias_dtype)
    if not merging:
        return d_outputs, d_biases, d_tokens
    return d_outputs[:2], d_biases[:2], d_tokens, d_outputs[1], *d_lateral, d_biases[2]


def _save_gelu(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate_gelu(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    hidden, bias = ctx.saved_tensors
    d_hidden = _bias_gelu_backward(hidden, bias, grad)
    return d_hidden, d_hidden.sum(dim=1, dtype=bias.dtype)


_add_norm.register_autograd(_differentiate_norm, setup_context=_save_norm)
_merge.register_autograd(_differentiate_norm, setup_context=_save_norm)
_bias_gelu.register_autograd(_differentiate_gelu, setup_context=_save_gelu)
