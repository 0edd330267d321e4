"""The maximum over an axis, with a gradient that is right under torch.compile.

The backward of `amax` looks for the inputs that equal its result, and divides by their number. A compiled
backward may compute those inputs again and round them differently. Then none is equal, and the gradient is
0 / 0. So a compiled maximum remembers where it was found, and compares no values.
"""

from typing import Any

import torch
from torch import Tensor


def maximum(x: Tensor, dim: int) -> Tensor:
    """Return `x.amax(dim)`. Equal maxima share the gradient; under torch.compile, the first gets it all."""
    if not (torch.compiler.is_compiling() and torch.is_grad_enabled() and x.requires_grad):
        return x.amax(dim)
    if torch._C._are_functorch_transforms_active():  # compiled, torch.func takes no custom Function
        return x.max(dim).values
    return _FirstMaximum.apply(x, dim % x.ndim)


class _FirstMaximum(torch.autograd.Function):
    """`x.max(dim).values`, whose own backward is a scatter that the compiler cannot fuse."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        values, places = x.max(dim)
        ctx.save_for_backward(places)
        ctx.dim, ctx.size = dim, x.shape[dim]
        return values

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (places,), dim = ctx.saved_tensors, ctx.dim
        along = torch.arange(ctx.size, device=grad.device).view(-1, *[1] * (grad.ndim - dim))
        return torch.where(along == places.unsqueeze(dim), grad.unsqueeze(dim), 0), None
