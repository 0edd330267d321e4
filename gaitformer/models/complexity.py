"""Counts multiply-accumulates (MACs), which are what the paper calls FLOPs."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import gait_kernels.flops  # noqa: F401
from gait_kernels import without_triton
from gaitformer.config.model import FRAME_HEIGHT, FRAME_WIDTH
from gaitformer.models.model import GaitModel

CLIP_FRAMES = 30


def count_model(build: Callable[[], GaitModel]) -> tuple[int, int]:
    """Parameters, and the MACs of one clip, as the paper counts both: with the classifier.

    The model is built with tensors that have shapes but no values, so any size is counted at once.
    """
    with FakeTensorMode(), without_triton():
        model = build().eval()
        macs = count_macs(lambda: model(torch.empty(1, CLIP_FRAMES, FRAME_HEIGHT, FRAME_WIDTH)))
    classifier = getattr(model.head, "classifier", None)
    return model.count_parameters(), macs + (classifier.numel() if isinstance(classifier, Tensor) else 0)


def count_macs(work: Callable[[], object]) -> int:
    """The MACs of the convolutions and matrix products that `work` runs."""
    # The counter knows only this form of PyTorch's attention.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops() // 2
