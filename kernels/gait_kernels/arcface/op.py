"""ArcFace as a PyTorch operator: checks, registration and autograd."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from gait_kernels.arcface import reference
from gait_kernels.backend import dispatch
from gait_kernels.clips import check_device
from gait_kernels.launch import launch
from gait_kernels.operators import operator


def arcface_loss(
    features: Tensor,
    classifier: Tensor,
    labels: Tensor,
    scale: float,
    margin: float,
    smoothing: float,
    half: bool = False,
) -> Tensor:
    """Compute ArcFace (Eq. 9), averaged over sequences and parts.

    Args:
        features: [N, P, D]. Only their directions matter.
        classifier: [P, classes, D], in the dtype of `features`.
        labels: integers [N], from 0 to classes - 1. On the Triton path, any other makes the loss NaN.
        scale, margin, smoothing: the logits' scale, the margin in radians, and the label smoothing.
        half: lets the Triton path round the unit vectors to fp16, so that their products use tensor cores.

    Example:
        >>> arcface_loss(torch.randn(4, 31, 8), torch.randn(31, 10, 8), torch.arange(4), 32, 0.3, 0.1).shape
        torch.Size([])
    """
    if (
        features.ndim != 3
        or classifier.ndim != 3
        or classifier.shape[::2] != features.shape[1:]
        or 0 in classifier.shape
    ):
        raise ValueError(
            "expected features [N, P, D] and a classifier [P, classes, D], "
            f"got {list(features.shape)} and {list(classifier.shape)}"
        )
    if labels.shape != features.shape[:1] or labels.dtype != torch.int64:
        raise ValueError(f"labels must be int64 [{len(features)}], got {labels.dtype} {list(labels.shape)}")
    check_device("the classifier", classifier, features)
    check_device("labels", labels, features)
    arguments = features, classifier, labels, scale, margin, smoothing
    return dispatch(partial(_in_triton, half=half), reference.arcface_loss, *arguments)


def _in_triton(features: Tensor, *others: Any, half: bool) -> Tensor:
    return forward(features.transpose(0, 1).contiguous(), *others, half)[0].to(features.dtype)


def _products(classifier: Tensor, half: bool) -> tuple[torch.dtype, int]:
    """The dtype of the products, and the number of classes with their padding."""
    return torch.float16 if half else torch.float32, (classifier.shape[1] + 15) // 16 * 16


@operator("arcface")
def forward(
    features: Tensor,
    classifier: Tensor,
    labels: Tensor,
    scale: float,
    margin: float,
    smoothing: float,
    half: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """features [P, N, D] -> the loss, and for the backward the slopes, unit features and unit classes."""
    from gait_kernels.arcface import kernel

    settings = scale, margin, smoothing, *_products(classifier, half)
    return launch("arcface", kernel.forward, features, classifier, labels, *settings)


@operator("arcface_backward")
def backward(
    grad: Tensor,
    features: Tensor,
    classifier: Tensor,
    slopes: Tensor,
    directions: Tensor,
    centres: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    from gait_kernels.arcface import kernel

    tensors = grad, features, classifier, slopes, directions, centres
    d_features, d_classifier = launch("arcface_backward", kernel.backward, *tensors, scale)
    return d_features.to(features.dtype), d_classifier.to(classifier.dtype)


@forward.register_fake
def _forward_fake(features: Tensor, classifier: Tensor, *others: Any) -> tuple[Tensor, ...]:
    (parts, clips, width), (dtype, padded) = features.shape, _products(classifier, others[-1])
    shapes = (parts, clips, padded), (parts, clips, width), (parts, padded, width)
    return features.new_empty((), dtype=torch.float32), *(features.new_empty(x, dtype=dtype) for x in shapes)


@backward.register_fake
def _backward_fake(_: Tensor, features: Tensor, classifier: Tensor, *__: Any) -> tuple[Tensor, Tensor]:
    return features.new_empty(features.shape), classifier.new_empty(classifier.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.scale = inputs[3]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:2], *output[1:])


def _differentiate(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    gradients = (None, None) if grad is None else backward(grad, *ctx.saved_tensors, ctx.scale)
    return *gradients, *[None] * 5


forward.register_autograd(_differentiate, setup_context=_save)
