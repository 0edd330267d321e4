"""GaitFormer's fused operations: on feature maps [F, C, H, W], and on clips of features [N, P, T, C].

Each runs in Triton on a GPU or under TRITON_INTERPRET=1, and in PyTorch operations elsewhere.
`describe_backend` says which.
"""

from gait_kernels.backend import describe_backend, uses_triton, without_triton
from gait_kernels.cross_attention.op import cross_attend
from gait_kernels.decomposition.op import decompose
from gait_kernels.horizontal_pool.op import pool_bands
from gait_kernels.norm_activation.op import norm_activate
from gait_kernels.position_add.op import add_position
from gait_kernels.two_streams.op import open_streams

__all__ = [
    "add_position",
    "cross_attend",
    "decompose",
    "describe_backend",
    "norm_activate",
    "open_streams",
    "pool_bands",
    "uses_triton",
    "without_triton",
]
