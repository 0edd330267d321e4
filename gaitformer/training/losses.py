"""The losses: the temporal triplet loss (Eq. 6 and 7), classification losses, and their sum (Eq. 8)."""

from collections.abc import Callable
from functools import partial, reduce
from operator import add

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gait_kernels
from gait_kernels.arcface.reference import arcface_loss
from gaitformer.config.limits import require
from gaitformer.config.schema import LossConfig
from gaitformer.errors import InputError, blaming
from gaitformer.models.model import GaitModel
from gaitformer.registry import asked_for, register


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


@register("loss", "triplet")
def triplet(embeddings: Tensor, labels: Tensor, parts: int, margin: float = 0.2) -> dict[str, Tensor]:
    """The triplet loss of each body part, over all triplets in the batch.

    Args:
        margin: Margin of the triplet loss.
    """
    require(locals(), "loss.triplet_", "margin", 0)
    loss, active = triplet_loss(embeddings.unflatten(1, (parts, -1)), labels, margin)
    return {"loss": loss, "active_triplets": active}


@register("loss", "cross-entropy")
class CrossEntropy(nn.Module):
    """Cross-entropy of each body part's linear classifier.

    Args:
        label_smoothing: Label smoothing of the classification loss.
    """

    def __init__(self, label_smoothing: float = 0.1) -> None:
        super().__init__()
        require(locals(), "loss.", "label_smoothing", 0, 1)
        self.smoothing = label_smoothing

    def forward(self, features: Tensor, classifier: Tensor, labels: Tensor) -> Tensor:
        """The mean over sequences and parts, for features [N, P, D] and a classifier [P, classes, D]."""
        logits = (features.transpose(0, 1) @ classifier.mT).flatten(0, 1)
        return F.cross_entropy(logits, labels.repeat(len(classifier)), label_smoothing=self.smoothing)


@register("loss", "arcface")
class ArcFace(CrossEntropy):
    """ArcFace (Eq. 9): cross-entropy of each body part's cosine classifier, with an angular margin.

    Args:
        scale: Scale of ArcFace (s).
        margin: Angular margin of ArcFace (m), in radians.
    """

    def __init__(self, scale: float = 32.0, margin: float = 0.3, label_smoothing: float = 0.1) -> None:
        super().__init__(label_smoothing)
        require(locals(), "loss.arcface_", "scale", 0)
        require(locals(), "loss.arcface_", "margin", 0, 1)
        self.scale, self.margin = scale, margin
        self._loss: Callable[..., Tensor] = arcface_loss

    def fuse(self, dtype: torch.dtype) -> None:
        """Use the kernels, beside a fused network that computes in `dtype`."""
        self._loss = partial(gait_kernels.arcface_loss, half=dtype.itemsize == 2)

    def forward(self, features: Tensor, classifier: Tensor, labels: Tensor) -> Tensor:
        return self._loss(features, classifier, labels, self.scale, self.margin, self.smoothing)


class Objective(nn.Module):
    """The weighted sum of a config's losses (Eq. 8). Its own parameters are those that the losses have."""

    def __init__(self, config: LossConfig, model: GaitModel) -> None:
        super().__init__()
        sizes = {"parts": model.parts, "dim": model.embedding_shape[1], "classes": model.config.classes}
        self.terms = {x.name: (config.weights[slot], x.build(**sizes)) for slot, x in config.parts.items()}
        self._asked = {}
        for name, (_, term) in self.terms.items():
            with blaming(f"the loss {name}"):
                self._asked[name] = asked_for(term, "embeddings labels features classifier")
        self.learned = nn.ModuleList(term for _, term in self.terms.values() if isinstance(term, nn.Module))
        self.classifies = any({"features", "classifier"} & set(asked) for asked in self._asked.values())
        for name, asked in self._asked.items():
            if "classifier" in asked and not hasattr(model.head, "classifier"):
                raise InputError(f"the loss {name} needs a classifier, and this model's head has none")

    def forward(self, model: GaitModel, embeddings: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """The sum as "loss", beside its terms, for embeddings [N, P * K, D]. Call it outside autocast."""
        embeddings = embeddings.to(torch.promote_types(embeddings.dtype, next(model.parameters()).dtype))
        offered = {
            "embeddings": embeddings[..., : model.embedding_shape[1]],  # any more is for `class_features`
            "labels": labels,
            "classifier": getattr(model.head, "classifier", None),
        }
        if any("features" in asked for asked in self._asked.values()):
            offered["features"] = model.head.class_features(embeddings.unflatten(1, (model.parts, -1)))
        terms: dict[str, Tensor] = {}
        for name, (_, term) in self.terms.items():
            result = term(**{key: x for key, x in offered.items() if key in self._asked[name]})
            result = result if isinstance(result, dict) else {"loss": result}
            if not isinstance(result.get("loss"), Tensor) or result["loss"].ndim:
                raise InputError(f"the loss {name} must return a tensor with no axes, such as a mean")
            terms |= {name if key == "loss" else key: x for key, x in result.items()}
        return {
            "loss": reduce(add, (weight * terms[name] for name, (weight, _) in self.terms.items())),
            **terms,
        }
