"""Counts parameters and multiply-accumulates, which are what the paper calls FLOPs."""

from collections.abc import Callable

import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import gait_kernels.flops  # noqa: F401
from gait_kernels import without_triton
from gaitformer.config.model import ARCHITECTURES, FRAME_HEIGHT, FRAME_WIDTH, ModelConfig
from gaitformer.models.build import new_model

CLIP_FRAMES = 30


def count_model(config: ModelConfig, fused: bool) -> tuple[int, int]:
    """Parameters, and the MACs of one clip, as the paper counts both: with the classifier.

    The tensors have shapes but no values, so a model of any size is counted at once.
    """
    with FakeTensorMode(), without_triton():
        model = new_model(config, fused).eval()
        macs = count_macs(lambda: model(torch.empty(1, CLIP_FRAMES, FRAME_HEIGHT, FRAME_WIDTH)))
    classifier = model.head.classifier.numel() if ARCHITECTURES[config.architecture].classifier else 0
    return model.count_parameters(), macs + classifier


def count_macs(work: Callable[[], object]) -> int:
    """The MACs of the convolutions and matrix products that `work` runs."""
    # The counter does not know every fused form of SDPA.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops() // 2
