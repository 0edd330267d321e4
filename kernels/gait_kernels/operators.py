"""Registers a function as a PyTorch operator, and calls it without the dispatcher where nothing needs that.

A call through `torch.library.custom_op` takes the host about as long as all else that a launch needs. Only
compilers, dispatch modes, tensor subclasses and the profiler must see it as an operator.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def refuse_second_derivative(name: str = "a fused operation") -> None:
    """Call this first in a backward that autograd cannot follow. Else a second derivative lacks terms."""
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise NotImplementedError(f"{name} has no second derivative, so it cannot take create_graph=True")


class Operator:
    """`gait_kernels::name`, with the methods of a `torch.library.custom_op`. It takes no keywords."""

    def __init__(self, name: str, body: Callable[..., Any]) -> None:
        self._registered = torch.library.custom_op(f"gait_kernels::{name}", body, mutates_args=())
        self.register_fake, self._body = self._registered.register_fake, body
        self._direct: Callable[..., Any] = self._without_autograd

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling() or _is_observed(args[0]):
            return self._registered(*args)
        return self._direct(*args)

    def _without_autograd(self, *args: Any) -> Any:
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return self._body(*args)

    def register_autograd(
        self, differentiate: Callable[..., Any], setup_context: Callable[..., None]
    ) -> None:
        def forward(ctx: Any, *args: Any) -> Any:
            setup_context(ctx, args, output := self._without_autograd(*args))
            return output

        def backward(ctx: Any, *grads: Any) -> Any:
            refuse_second_derivative()
            return differentiate(ctx, *grads)

        self._registered.register_autograd(backward, setup_context=setup_context)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(self._registered._name, (torch.autograd.Function,), methods)
        has_lists = list[Tensor] in self._body.__annotations__.values()  # which a Function does not follow
        self._direct = self._registered if has_lists else quick_apply(function)


def quick_apply(function: Any) -> Callable[..., Any]:
    """Return an autograd Function's `apply`, without the steps that only torch.func needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[attr-defined]


def operator(name: str) -> Callable[[Callable[..., Any]], Operator]:
    return partial(Operator, name)


def _is_observed(first: Tensor) -> bool:
    modes = torch._C._len_torch_dispatch_stack() > 0 or torch._C._are_functorch_transforms_active()
    recorded = torch.autograd._profiler_enabled() or torch._C._is_tracing()
    return modes or recorded or type(first) not in (Tensor, nn.Parameter)
