"""GaitFormer's fused operations: on feature maps [F, C, H, W], and on clips of features [N, P, T, C].

Each runs in Triton on a GPU or under TRITON_INTERPRET=1, and in PyTorch operations elsewhere.
`describe_backend` says which.
"""

from gait_kernels.arcface.op import arcface_loss
from gait_kernels.backbone.convolution import Conv, Fork
from gait_kernels.backbone.horizontal_pool.op import pool_bands
from gait_kernels.backbone.norm_activation.op import norm_activate, norm_activate_both
from gait_kernels.backbone.norm_add.op import norm_add_activate, norm_add_fork
from gait_kernels.backbone.stem.op import is_stem, stem_activate
from gait_kernels.backbone.time_pool.op import norm_add_peak
from gait_kernels.backend import describe_backend, uses_triton, without_triton
from gait_kernels.temporal.cross_attention.op import cross_attend
from gait_kernels.temporal.decomposition.op import decompose
from gait_kernels.temporal.position_add.op import add_position
from gait_kernels.temporal.tokens.op import add_norm, bias_gelu, merge_streams
from gait_kernels.temporal.two_streams.op import open_streams

__all__ = [
    "Conv",
    "Fork",
    "add_norm",
    "add_position",
    "arcface_loss",
    "bias_gelu",
    "cross_attend",
    "decompose",
    "describe_backend",
    "is_stem",
    "merge_streams",
    "norm_activate",
    "norm_activate_both",
    "norm_add_activate",
    "norm_add_fork",
    "norm_add_peak",
    "open_streams",
    "pool_bands",
    "stem_activate",
    "uses_triton",
    "without_triton",
]
