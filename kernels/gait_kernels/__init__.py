"""The three operations of GaitFormer's temporal module, on tensors laid out as [N, P, T, C].

Each runs in Triton on a GPU or under TRITON_INTERPRET=1, and as its plain PyTorch reference elsewhere.
`describe_backend` says which.
"""

from gait_kernels.backend import describe_backend, uses_triton
from gait_kernels.cross_attention.op import cross_attend
from gait_kernels.decomposition.op import decompose
from gait_kernels.position_add.op import add_position

__all__ = ["add_position", "cross_attend", "decompose", "describe_backend", "uses_triton"]
