"""Counts multiply-accumulates, which is what the paper calls FLOPs."""

from collections.abc import Callable

from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import gait_kernels.flops  # noqa: F401


def count_macs(work: Callable[[], object]) -> int:
    """The MACs of the convolutions and matrix products that `work` runs."""
    # The counter does not know every fused form of SDPA.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops() // 2
