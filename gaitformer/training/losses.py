"""The temporal triplet loss (Eq. 6 and 7), and its sum with a classification loss (Eq. 8)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gaitformer.config.schema import Config
from gaitformer.models.base import GaitModel
from gaitformer.training.arcface import arcface_loss


def temporal_distances(embeddings: Tensor) -> Tensor:
    """Eq. 7: [N, P, K, D] -> [P, N, N], the mean over K of Euclidean distances. The gradient at 0 is 0."""
    points = embeddings.permute(1, 2, 0, 3)
    points = points - points.mean(dim=2, keepdim=True).detach()  # a shared offset would cost precision
    products = points @ points.mT
    norms = products.diagonal(dim1=2, dim2=3)
    squared = norms[..., :, None] + norms[..., None, :] - 2 * products
    same = squared <= 0
    return squared.masked_fill(same, 1).sqrt().masked_fill(same, 0).mean(dim=1)


def triplet_loss(embeddings: Tensor, labels: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    """Eq. 6 over all triplets of each part, averaged over its non-zero terms and then over parts.

    An anchor counts as its own positive. Also returns the mean number of non-zero terms per part.
    The [P, N, N, N] terms are never built: their sum is each distance times the number of
    non-zero terms that it is in, and sorting gives those numbers.
    """
    distances = temporal_distances(embeddings)
    positive = labels[:, None] == labels
    with torch.no_grad():
        reach = torch.where(positive, distances + margin, -torch.inf)
        negatives = torch.where(positive, torch.inf, distances)
        as_positive = torch.searchsorted(negatives.sort().values, reach)
        as_negative = len(labels) - torch.searchsorted(reach.sort().values, negatives, right=True)
        active = as_positive.sum(dim=(1, 2))
    total = (as_positive * (distances + margin) - as_negative * distances).sum(dim=(1, 2))
    return (total / active.clamp(min=1)).mean(), active.float().mean()


def cross_entropy(features: Tensor, classifier: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """Averaged over sequences and parts, for features [N, P, D] and a linear classifier [P, classes, D]."""
    logits = features.transpose(0, 1) @ classifier.mT
    return F.cross_entropy(logits.flatten(0, 1), labels.repeat(len(classifier)), label_smoothing=smoothing)


def training_losses(
    model: GaitModel, embeddings: Tensor, labels: Tensor, config: Config
) -> dict[str, Tensor]:
    """Eq. 8 as "loss", beside its terms, for the model's output [N, P * K, D]. Call it outside autocast."""
    head, loss = model.head, config.loss
    embeddings = embeddings.to(head.projection.dtype).unflatten(1, (model.config.parts, -1))
    triplet, active = triplet_loss(embeddings, labels, loss.triplet_margin)
    total, terms = loss.triplet_weight * triplet, {"triplet": triplet}
    if name := config.classification:
        features = head.class_features(embeddings)
        if name == "arcface":
            settings = loss.arcface_scale, loss.arcface_margin, loss.label_smoothing
            terms[name] = arcface_loss(F.normalize(features, dim=2), head.classifier, labels, *settings)
        else:
            terms[name] = cross_entropy(features, head.classifier, labels, loss.label_smoothing)
        total = loss.arcface_weight * terms[name] + total
    return {"loss": total, **terms, "active_triplets": active}
