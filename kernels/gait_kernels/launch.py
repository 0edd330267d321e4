"""The one guard between a registered operator and its kernel: device, strides, dtype and NVTX range."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gait_kernels.backend import interpreting

Result = TypeVar("Result")

_NVTX_INSTALLED = find_spec("nvtx") is not None


def refuse_forward_mode(name: str) -> None:
    if forward_ad._current_level >= 0:  # PyTorch would give the result a tangent of zero
        raise NotImplementedError(
            f"the Triton operator {name} has no forward-mode derivative: "
            "call torch.func.jvp or jacfwd inside `with gait_kernels.without_triton():`"
        )


def launch(name: str, wrapper: Callable[..., Result], first: Tensor, *others: Any) -> Result:
    """Call a kernel's wrapper with dense tensors, on their own GPU, inside the range `gait_kernels:name`."""
    refuse_forward_mode(name)
    elsewhere = first.is_cuda and first.get_device() != torch.cuda.current_device()
    with nvtx_range(name), torch.cuda.device(first.device) if elsewhere else nullcontext():
        return wrapper(*_prepare((first, *others)))


def nvtx_range(name: str, domain: str = "gait_kernels") -> AbstractContextManager[Any]:
    """A profiler's label. A checkout that was never installed may lack nvtx, and runs without labels."""
    if not _NVTX_INSTALLED:
        return nullcontext()
    import nvtx

    return nvtx.annotate(name, domain=domain)


def _prepare(arguments: Sequence[Any]) -> tuple[Any, ...]:
    prepared = []
    for x in arguments:
        if isinstance(x, Tensor):  # the interpreter computes garbage in bf16, without an error
            x = (x.float() if x.dtype == torch.bfloat16 and interpreting() else x).contiguous()
        prepared.append(_prepare(x) if type(x) is list else x)
    return tuple(prepared)


def dot_precision(dtype: torch.dtype) -> str:
    """The `input_precision` of `tl.dot`: fp32 is rounded to TF32 only where PyTorch's matmuls are."""
    allowed = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed and torch.version.hip is None else "ieee"


def exact_dot_precision(dtype: torch.dtype) -> str:
    """For a `tl.dot` of fp32 intermediates that must not be rounded to TF32, on inputs of `dtype`."""
    return "tf32x3" if dtype.itemsize == 2 and torch.version.hip is None else "ieee"


def convolution_precision(dtype: torch.dtype) -> str:
    """The `input_precision` of a convolution's `tl.dot`: fp32 uses tensor cores only where cuDNN's may."""
    cudnn: Any = torch.backends.cudnn
    allowed = dtype == torch.float32 and cudnn.conv.fp32_precision == "tf32"
    return "tf32x3" if allowed and torch.version.hip is None else "ieee"
