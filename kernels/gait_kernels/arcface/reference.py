"""ArcFace in plain PyTorch. It holds the logits [P, N, classes] once, and no copy of the classifier."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gait_kernels.operators import refuse_second_derivative

_CHUNK_ELEMENTS = 2**24  # of the backward's temporaries
MIN_NORM, MIN_SINE_SQUARED = 1e-12, 1e-7


def add_angular_margin(cosines: Tensor, margin: float) -> Tensor:
    """cos(theta + margin). Past theta + margin = pi, where that would rise again, it goes on falling."""
    sines = (1 - cosines**2).clamp(min=MIN_SINE_SQUARED).sqrt()
    shifted = cosines * math.cos(margin) - sines * math.sin(margin)
    return torch.where(cosines > -math.cos(margin), shifted, cosines + math.cos(margin) - 1)


def arcface_loss(
    features: Tensor, classifier: Tensor, labels: Tensor, scale: float, margin: float, smoothing: float
) -> Tensor:
    """Eq. 9, averaged over sequences and parts, for features [N, P, D] and classes [P, classes, D]."""
    directions = F.normalize(features, dim=2, eps=MIN_NORM)
    own, total, others = _Summaries.apply(directions.transpose(0, 1), classifier, labels, scale)
    target = scale * add_angular_margin(own, margin)
    mean_logit = (scale * (total - own) + target) / classifier.shape[1]
    return (torch.logaddexp(target, others) - (1 - smoothing) * target - smoothing * mean_logit).mean()


class _Summaries(torch.autograd.Function):
    """All that the loss needs of the cosines, each as [P, N].

    They are the cosine to the own class, the sum of all, and log sum exp(scale cos) over the other classes.
    """

    @staticmethod
    def forward(ctx: Any, directions: Tensor, classifier: Tensor, labels: Tensor, scale: float) -> Any:
        inverse_norms = classifier.norm(dim=2).clamp(min=MIN_NORM).reciprocal()[:, None]
        cosines = torch.bmm(directions, classifier.mT).mul_(inverse_norms)
        places = labels[None, :, None].expand(len(classifier), -1, 1)
        own, total = cosines.gather(2, places), cosines.sum(dim=2)
        logits = cosines.mul_(scale).scatter_(2, places, torch.finfo(cosines.dtype).min)
        peak = logits.amax(dim=2, keepdim=True)
        weights = logits.sub_(peak).exp_()
        mass = weights.sum(dim=2, keepdim=True)
        ctx.save_for_backward(directions, classifier, inverse_norms, places, weights, scale / mass)
        return own.squeeze(2), total, (peak + mass.log()).squeeze(2)

    @staticmethod
    def backward(ctx: Any, d_own: Tensor, d_total: Tensor, d_others: Tensor) -> Any:
        refuse_second_derivative("ArcFace")
        directions, classifier, inverse_norms, places, weights, factors = ctx.saved_tensors
        d_directions, d_classifier = directions.new_empty(directions.shape), torch.empty_like(classifier)
        d_own, d_total, factors = d_own[..., None], d_total[..., None], factors * d_others[..., None]
        group = max(1, _CHUNK_ELEMENTS // max(weights[0].numel(), classifier[0].numel()))
        for first in range(0, len(classifier), group):
            parts = slice(first, first + group)
            d_cosines = torch.addcmul(d_total[parts], weights[parts], factors[parts])
            d_products = d_cosines.scatter_add_(2, places[parts], d_own[parts]).mul_(inverse_norms[parts])
            torch.bmm(d_products, classifier[parts], out=d_directions[parts])
            d_classes = torch.bmm(d_products.mT, directions[parts], out=d_classifier[parts])
            del d_cosines, d_products
            # A cosine does not change with its class vector's length, so that direction is taken out.
            along = (
                torch.linalg.vecdot(d_classes, classifier[parts])[..., None] * inverse_norms[parts].mT ** 2
            )
            d_classes.addcmul_(classifier[parts], along, value=-1)
        return d_directions, d_classifier, None, None
