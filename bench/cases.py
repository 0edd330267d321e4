"""What is measured. Each case builds the same work, from the same inputs and weights, for any contender."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

import torch

from bench import networks, operations
from bench.work import Contender, Setup, Work

_THREE: tuple[Contender, ...] = ("reference", "compiled", "fused")
_FOUR: tuple[Contender, ...] = ("reference", "compiled", "algebra", "fused")
_MODEL_CLIPS = attrgetter("model_clips")


@dataclass(frozen=True)
class Case:
    title: str
    build: Callable[[Setup, Contender], Work]
    contenders: tuple[Contender, ...] = _THREE
    clips: Callable[[Setup], int] = attrgetter("clips")
    min_error_floor: float = 0.0  # for work that rounding moves more than its precision's floor allows


# The most telling come first, in case a run is cut short.
MODEL_CASES = {
    # Rounding can switch a maximum, a LeakyReLU or a triplet, which moves the backbone's gradient.
    "training_step": Case(
        "Training step", networks.training_step, (*_FOUR, "fused+compile"), _MODEL_CLIPS, 1e-3
    ),
    "tpa": Case("TPA", networks.tpa, _FOUR),
    "embedding": Case("Embedding", networks.embedding, _FOUR, _MODEL_CLIPS),
    "one_clip": Case("Embedding one clip", networks.one_clip, _THREE, lambda _: 1),
}
OPERATION_CASES = {
    "two_streams": Case("Both streams", operations.two_streams, _FOUR),
    "norm_activation": Case("Norm, activation, pool", operations.norm_activation, _THREE, _MODEL_CLIPS),
    "horizontal_pool": Case("Horizontal pooling", operations.horizontal_pool, _THREE, _MODEL_CLIPS),
    "position_add": Case("Position add", operations.position_add),
    "decomposition": Case("Decomposition", operations.decomposition),
    "cross_attention": Case("Cross-attention", operations.cross_attention),
}
CASES = MODEL_CASES | OPERATION_CASES


def build_work(case: Case, setup: Setup, contender: Contender) -> Work:
    torch.manual_seed(0)
    return case.build(setup, contender)
