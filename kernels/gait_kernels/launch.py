"""The one guard between a registered operator and its kernel: device, strides, dtype and NVTX range."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from gait_kernels.backend import interpreting

Result = TypeVar("Result")


def launch(name: str, wrapper: Callable[..., Result], first: Tensor, *others: Any) -> Result:
    """Call a kernel's wrapper with dense tensors, on their own GPU, inside the range `gait_kernels:name`."""
    import nvtx  # like triton, it is not installed on macOS

    on_device = torch.cuda.device(first.device) if first.is_cuda else nullcontext()
    with nvtx.annotate(name, domain="gait_kernels"), on_device:
        return wrapper(*(_prepare(argument) for argument in (first, *others)))


def _prepare(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    if argument.dtype == torch.bfloat16 and interpreting():
        argument = argument.float()  # the interpreter computes garbage in bf16, without an error
    return argument.contiguous()


def dot_precision(dtype: torch.dtype) -> str:
    """The `input_precision` of `tl.dot`: fp32 is rounded to TF32 only where PyTorch's matmuls are."""
    allowed = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed and torch.version.hip is None else "ieee"
